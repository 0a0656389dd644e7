"""Use the package as installed, with no extras. The `bare` session of nox runs this."""

import importlib.resources
import importlib.util
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris

import anypca

assert Path(anypca.__file__).resolve().is_relative_to(Path(sys.prefix).resolve())
assert importlib.resources.files("anypca").joinpath("py.typed").is_file()
assert not any(map(importlib.util.find_spec, ["torch", "jax", "dask", "matplotlib", "pandas"]))

X = load_iris().data
anypca.fit(X, 2).save("model.npz")
model = anypca.load("model.npz")
np.testing.assert_allclose(model.explained_variance, np.linalg.eigvalsh(np.cov(X.T))[:1:-1])
np.testing.assert_allclose(anypca.PCA(2).fit_transform(X), model.transform(X))
print(model.summary())
