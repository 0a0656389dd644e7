"""Axes proposed from a float16 cross product, on tensor cores, and judged in full precision.

One Rayleigh-Ritz pass over the data gives the values. With residuals R, and all variance outside
the span under β, each true eigenvalue lies between that of Θ and that of ``Θ + R Rᵀ / (θₖ - β)``.
"""

import numpy as np

from anypca._backends import HOST
from anypca._data.base import COLUMNS, ROWS
from anypca._ledger import fetched, on
from anypca._solvers.costs import proposed_count
from anypca._solvers.cross_product import as_axes, decomposed
from anypca._solvers.eigenpairs import Eigenpairs, Failure, Task, Wanted, of_iteration
from anypca._solvers.orthogonal import orthonormal
from anypca._solvers.products import Products

#: How far rounding to float16 moves a singular value, over the largest: twice its unit roundoff.
_HALF_ERROR = 2.0**-10
#: Under this share of the largest variance, the float32 pass could not certify a component.
_STEEPEST = 4e-3
#: The promise allows a residual ten times a value's error. Half of that is used.
_RESIDUAL_RATIO = 5


def covariance(task: Task) -> Eigenpairs | Failure:
    return _proposed(task, ROWS)


def gram(task: Task) -> Eigenpairs | Failure:
    return _proposed(task, COLUMNS)


def _proposed(task: Task, axis: int) -> Eigenpairs | Failure:
    centred, backend, count = task.centred, task.centred.backend, task.wanted.at_most
    wider = task._replace(wanted=Wanted(proposed_count(count)))
    rough = decomposed(wider, centred.rough_cross(axis), axis, 0.0)
    guessed, squares = fetched(HOST, rough.values, rough.leftover_squares)
    outside = (abs(guessed[-1]) ** 0.5 + _HALF_ERROR * abs(guessed[0]) ** 0.5) ** 2
    if not guessed[count - 1] > max(outside, _STEEPEST * guessed[0]):
        return Failure("")
    axes = rough.vectors if axis == ROWS else as_axes(wider, rough).vectors
    products = Products(centred)
    values, axes, residuals = products.within(orthonormal(backend, on(backend, axes)))
    values, overlap = fetched(HOST, values, backend.product(residuals, residuals.T))
    if not values[count - 1] > outside:
        return Failure("")
    highest = np.linalg.eigvalsh(np.diag(values) + overlap / (values[count - 1] - outside))[::-1]
    norms, top = np.sqrt(overlap.diagonal()[:count]), values[:count]
    short = np.maximum((highest - values)[:count], norms / _RESIDUAL_RATIO)
    judged = products.judged(top)
    judged["error"] = judged["error"] + on(centred.ledger, short)
    judged["leftover_error"] += float(np.sum((highest - values)[:count]))
    leftover = (1 - float(top.sum()), float(squares[0] + values[count:] @ values[count:]))
    residual = float(np.max(norms / top))
    return of_iteration(centred, top, axes[:count, :], leftover, residual=residual, **judged)
