"""Exact, fast principal component analysis for any array.

Examples
--------
>>> import anypca
>>> model = anypca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1)
>>> model.inverse_transform(model.transform([[3.0, 4.0]]))
array([[3., 4.]])
"""

import importlib
from typing import TYPE_CHECKING, Any

from anypca import _backends, _pickles
from anypca._centring.moments import Moments
from anypca._fit import fit, fit_batches
from anypca._model import PCAModel, load
from anypca._model.outliers import Outliers
from anypca._model.summary import Summary
from anypca._solvers.solution import Report

if TYPE_CHECKING:
    from anypca import nn as nn
    from anypca import onnx as onnx
    from anypca import plot as plot
    from anypca._estimator import PCA

__all__ = [
    "PCA",
    "Moments",
    "Outliers",
    "PCAModel",
    "Report",
    "Summary",
    "fit",
    "fit_batches",
    "load",
]
__version__ = "0.2.0"

# Pickles name a class by its module, which must be one that stays.
Summary.__module__ = __name__
_pickles.register(Moments)
_backends.allow_in_torch_files(PCAModel, Moments)


def __getattr__(name: str) -> Any:
    # These load scikit-learn, torch, skl2onnx and matplotlib, so they wait until they are used.
    if name == "PCA":
        value = globals()[name] = importlib.import_module("anypca._estimator").PCA
        return value
    if name in ("nn", "onnx", "plot"):
        return importlib.import_module(f"anypca.{name}")
    raise AttributeError(f"module 'anypca' has no attribute {name!r}")
