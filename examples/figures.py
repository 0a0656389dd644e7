"""Draw the pictures of docs/analysis.md, on data that ships with scikit-learn."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits, load_wine

import anypca
from anypca import plot

wine = load_wine(as_frame=True)
cultivar = wine.target.map({0: "A", 1: "B", 2: "C"}).rename("Cultivar")
model = anypca.fit(wine.data, "parallel", scale=True)
print(f"Parallel analysis keeps {model.n_components} components of the wines.")

figure, axes = plt.subplots(3, 2, figsize=(11, 13), layout="constrained")
plot.scree(anypca.fit(wine.data, scale=True), ax=axes[0, 0])
plot.scores(model, wine.data, cultivar, ellipses=True, ax=axes[0, 1])
plot.correlation_circle(model, top=13, ax=axes[1, 0])
plot.loadings(model, ax=axes[1, 1])
for ax in axes[2]:
    ax.remove()
plot.outliers(model, wine.data, row=121, ax=figure.add_subplot(axes[0, 0].get_gridspec()[2, :]))
figure.savefig("wine.png", dpi=80)

images = load_digits().images
model = anypca.fit(images, 12, feature_axes=(1, 2))
figure, (left, right) = plt.subplots(
    1, 2, figsize=(11, 3), layout="constrained", width_ratios=(1, 2)
)
plot.loadings(model, ax=left)
plot.reconstruction(model, images, ax=right)
figure.savefig("digits.png", dpi=80)
