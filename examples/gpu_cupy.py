"""Fit a CuPy array on its GPU, then move the model to the host. This needs a GPU."""

import cupy
from sklearn.datasets import load_digits

import anypca

host = load_digits().data.astype("float32")
X = cupy.asarray(host)

model = anypca.fit(X, 0.9)
print(model.summary())
print("Scores are on", model.transform(X).device)
print("On the host:", model.to(host).transform(host[:1]).round(1))
