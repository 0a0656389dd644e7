"""Fit the handwritten digits that scikit-learn bundles, print the variances and plot the scores."""

from sklearn.datasets import load_digits

import anypca

X, digit = load_digits(return_X_y=True)
model = anypca.fit(X, 10)
print(model.summary())

anypca.plot.scores(model, X, digit).figure.savefig("scores.png", dpi=120)
print("Saved scores.png")
