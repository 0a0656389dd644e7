"""What `partial_fit` needs of the rows of a `fit` that formed no scatter matrix.

Summing them at once could cost many times the fit, for a call that seldom comes. So small data is
copied, and large data is found again if its owner still has it. It is never kept alive for this.
"""

import math
from typing import Any, NoReturn

from anypca._backends import HOST, MB, backend_of
from anypca._centring.moments import Moments, moments_of
from anypca._data.opened import Input
from anypca._data.recall import recaller
from anypca._data.weights import checked_weights
from anypca._ledger import beside, on
from anypca._model import PCAModel
from anypca._options import MAX_SQUARE

MAX_COPIED = 32 * MB
_WAY_OUT = "Pass the first rows to partial_fit as well, on a new estimator."


class FittedRows:
    """The rows behind a model, for as long as they can be had."""

    def __init__(self, X: Any, opened: Input, weights: Any, model: PCAModel) -> None:
        self.model = model
        self.recall, self.is_copy = recaller(X, opened, MAX_COPIED)
        self.weights = checked_weights(HOST, opened.per_row(weights), opened.shape[0])

    @classmethod
    def of(cls, X: Any, opened: Input, weights: Any, model: PCAModel) -> "FittedRows | None":
        usable = model.n_features <= MAX_SQUARE and not opened.destination.is_traced(
            model.components
        )
        return cls(X, opened, weights, model) if usable else None

    def __deepcopy__(self, memo: Any) -> "FittedRows":
        return self

    def moments(self) -> Moments:
        rows = self.recall()
        if rows is None:
            refuse_to_add("are too large for it to copy, and have since been deleted")
        try:
            model = self.model
            moments = moments_of(
                rows, self.weights, model.missing, None, False, model.layout, False
            )
        except (OSError, RuntimeError, ValueError) as error:
            refuse_to_add(f"can no longer be read ({error})")
        if not (self.is_copy or _describes(self.model, moments)):
            refuse_to_add("are too large for it to copy, and have since been changed")
        return moments


def refuse_to_add(cause: str) -> NoReturn:
    raise ValueError(f"Rows cannot be added exactly, as those given to fit {cause}. {_WAY_OUT}")


def _describes(model: PCAModel, moments: Moments) -> bool:
    """Tell whether a model has the means and the variances that these moments give."""
    statistics = moments._statistics
    if statistics is None or moments.n_features != model.n_features:
        return False
    model = model._reduced()
    backend, xp, owner = statistics.backend, statistics.backend.xp, backend_of(model.components)
    with moments._backend.guard(model.n_features**2):
        names = ("components", "deviations", "column_mean", "column_std", "scale")
        axes, deviations, mean, std, scale = (
            backend.cast(backend.adopt(owner.detach(getattr(model, name)), owner), backend.wide)
            for name in names
        )
        unit = 1.0 if statistics.unit is None else statistics.unit
        axes = axes * (unit / scale)
        tol = 4 * backend.precision(backend.wide).relative + 2e-4 * moments._is_float32
        squares = xp.sum(
            on(backend, beside(statistics.matrix, axes) @ statistics.matrix) * axes, axis=1
        )
        if not model.centered:
            squares = squares + statistics.count.weight * (axes @ statistics.mean) ** 2
        spread = xp.sqrt(xp.abs(squares) / statistics.count.dof)
        same_mean = xp.abs(statistics.mean * unit - mean) <= tol * (std + xp.abs(mean))
        std_now = xp.sqrt(xp.abs(statistics.squares) / statistics.count.dof) * unit
        same_mean = same_mean & (
            xp.abs(std_now - std) <= tol * (std + xp.where(std > 0, 0.0, xp.abs(mean)))
        )
        floor = math.sqrt(tol) * 1e-2 * xp.max(deviations) if model.n_components else 0.0
        return backend.all(same_mean) and backend.all(
            xp.abs(spread - deviations) <= tol * spread + floor
        )
