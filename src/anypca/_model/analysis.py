"""The mathematics of reading a model: loadings, contributions, correlations and rotation."""

import math
from collections.abc import Callable
from typing import Any

from anypca._at_zero import safe_inverse, safe_root
from anypca._backends import Array, backend_of
from anypca._data.opened import widened
from anypca._model.arrays import ModelArrays
from anypca._model.projection import Projection


def refuse_stack(model: ModelArrays, feature: str) -> None:
    if model.components.ndim > 2:
        raise ValueError(f"{feature} describes one model, not a stack. Fit that matrix by itself.")


def by_variable(model: ModelArrays, table: Callable[[ModelArrays], Array], fill: float) -> Array:
    """Return a (d, k) `table`, with `fill` for the columns that were left out."""
    with model._guard():
        return widened(table(model._reduced()).mT, model.layout, fill).mT


def loadings(model: ModelArrays) -> Array:
    return (model.components * model.deviations[..., None]).mT


def variable_contributions(model: ModelArrays) -> Array:
    return 100 * model.components.mT**2


def correlations(model: ModelArrays) -> Array:
    """Return each variable's correlation with each component (its cosine, if not centred)."""
    xp, sizes = model._xp, model.column_std
    if not model.centered:
        # The mean counts with the sum of the weights over their divisor.
        rows = model.effective_rows or model.n_samples
        dof = max(model.divisor or 0.0, rows - 1)
        sizes = xp.hypot(sizes, model.column_mean * math.sqrt(1 + 1 / dof))
    table, sizes = loadings(model), sizes / model._scale
    if model.missing == "em":  # The estimated cells can vary more than the observed ones.
        sizes = xp.maximum(sizes, xp.linalg.vector_norm(table, axis=-1))
    return table * safe_inverse(xp, sizes)[..., None]


def standard_scores(projection: Projection, data: Any, first: int, bulk: bool) -> Array:
    scores, _ = projection.scores(data, first, projection.plain, bulk)
    return scores * projection.inverse(projection.deviations)


def row_contributions(
    divisor: float, projection: Projection, data: Any, first: int, bulk: bool
) -> Array:
    return standard_scores(projection, data, first, bulk) ** 2 * (100 / divisor)


def row_cos2(projection: Projection, data: Any, first: int, bulk: bool) -> Array:
    xp, size = projection.backend.xp, projection.model._size
    scores, across = projection.split(data, first, size)
    squares = (scores * safe_inverse(xp, projection.as_row(size[..., None], projection.dtype))) ** 2
    return squares * safe_inverse(xp, xp.sum(squares, axis=-1) + across)[..., None]


def drawn_scores(projection: Projection, data: Any, first: int, bulk: bool) -> Array:
    """Return the scores of `transform`, without the turn of ZCA."""
    return projection.scores(data, first, projection.weights, bulk)[0]


def cross_correlations(others: Array, scores: Array, weights: Array | None) -> Array:
    """Return each column of `others` against each of `scores`, over the rows that it has."""
    backend = backend_of(scores)
    xp, others, scores = (
        backend.xp,
        backend.cast(others, backend.wide),
        backend.cast(scores, backend.wide),
    )
    counts = ~xp.isnan(others) if weights is None else ~xp.isnan(others) & (weights[:, None] > 0)
    shares = backend.cast(counts, backend.wide) * (1.0 if weights is None else weights[:, None])
    shares = shares * safe_inverse(xp, xp.sum(shares, axis=0))
    # Measured from one of its own cells, a constant column is exactly 0.
    others = xp.where(counts, others - xp.max(xp.where(counts, others, -xp.inf), axis=0), 0.0)
    others = others * safe_inverse(xp, backend.detach(xp.max(xp.abs(others), axis=0)))
    others = others - xp.sum(shares * others, axis=0)
    scores = scores - xp.mean(scores, axis=0)
    spreads = shares.T @ (scores * scores) - (shares.T @ scores) ** 2
    spreads = spreads * xp.sum(shares * others * others, axis=0)[:, None]
    return (shares * others).T @ scores * safe_inverse(xp, safe_root(xp, spreads))


def varimax_rotation(model: ModelArrays, normalize: bool) -> Array:
    """Return the k x k rotation of Kaiser (1958), ordered by variance and with positive sums."""
    refuse_stack(model, "varimax")
    backend, xp, count = backend_of(model.components), model._xp, model.n_components
    table = backend.cast(backend.detach(loadings(model)), backend.wide) * safe_inverse(
        xp, backend.detach(model._size)
    )
    rotation = backend.eye(count, backend.wide)
    if count < 2:
        return backend.cast(rotation, model.components.dtype)
    lengths = xp.linalg.vector_norm(table, axis=1, keepdims=True)
    # A constant variable has loadings of rounding error, which must not be blown up.
    lengths = xp.where(backend.detach(model.column_std)[:, None] > 0, lengths, 0.0)
    rows, criterion = table * safe_inverse(xp, lengths) if normalize else table, 0.0
    for _ in range(1000):
        rotated = rows @ rotation
        squares = rotated * rotated
        left, sizes, right = xp.linalg.svd(
            rows.T @ (rotated * (squares - xp.mean(squares, axis=0)))
        )
        rotation, previous, criterion = left @ right, criterion, float(xp.sum(sizes))
        if criterion <= previous * (1 + 1e3 * backend.precision(backend.wide).eps):
            break
    rotated = table @ rotation
    rotation = xp.where(xp.sum(rotated, axis=0) < 0, -rotation, rotation)
    order = xp.argsort(-xp.sum(rotated * rotated, axis=0))
    return backend.cast(xp.take(rotation, order, axis=1), model.components.dtype)
