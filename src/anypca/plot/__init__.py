"""Plots of a model or a fitted estimator, with matplotlib.

Each draws on `ax`, or on a new figure, and returns the axes. One of several panels divides the
place of `ax` among them, and returns the main one. Components are counted from 0, as in
``model.components``; the axis labels say PC1, PC2 and so on.
"""

from anypca.plot._outliers import outliers
from anypca.plot._reconstruction import reconstruction
from anypca.plot._rows import biplot, scores
from anypca.plot._scree import scree
from anypca.plot._variables import correlation_circle, loadings

__all__ = [
    "biplot",
    "correlation_circle",
    "loadings",
    "outliers",
    "reconstruction",
    "scores",
    "scree",
]
