"""The mathematics of reading a model: loadings, contributions, rotation and control limits."""

import math
from typing import Any, NamedTuple

import numpy as np

from anypca._at_zero import safe_inverse
from anypca._backends import Array, backend_of
from anypca._data.cells import cast, mapped
from anypca._model import limits
from anypca._model.arrays import ModelArrays
from anypca._model.projection import Projection


class Outliers(NamedTuple):
    """Each row's distance within the components and from them, with control limits.

    Attributes
    ----------
    t2, q : array or series of shape (n,)
        Hotelling's T², and the squared residual in scaled units.
    t2_limit, q_limit : float
        Each is exceeded by about `alpha` of the rows like those of the fit.
    flagged : array or series of shape (n,)
        Whether the row is above either limit.
    """

    t2: Any
    q: Any
    t2_limit: float
    q_limit: float
    flagged: Any


def refuse_stack(model: ModelArrays, feature: str) -> None:
    if model.components.ndim > 2:
        raise ValueError(f"{feature} describes one model, not a stack. Fit that matrix by itself.")


def loadings(model: ModelArrays) -> Array:
    return (model.components * model.deviations[..., None]).mT


def variable_contributions(model: ModelArrays) -> Array:
    return 100 * model.components.mT**2


def correlations(model: ModelArrays) -> Array:
    """Return each variable's correlation with each component (its cosine, if not centred)."""
    xp, sizes = model._xp, model.column_std
    if not model.centered:
        sizes = xp.hypot(
            sizes, model.column_mean * math.sqrt(model.n_samples / (model.n_samples - 1))
        )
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


def t2_and_q(directions: float, projection: Projection, data: Any, first: int, bulk: bool) -> Array:
    xp, model = projection.backend.xp, projection.model
    scores, q = projection.split(data, first, xp.ones_like(model.leftover))
    if model.missing == "em":
        q = _as_if_complete(projection, data, q, directions)
    return xp.stack([projection.mahalanobis(scores), q], axis=-1)


def _as_if_complete(projection: Projection, data: Any, q: Array, directions: float) -> Array:
    """Return the Q that is as rare in a complete row. An estimated cell adds nothing by itself.

    The cube root of a chi-square over its mean is nearly normal (Wilson and Hilferty, 1931).
    """
    backend, xp, model, dtype = (
        projection.backend,
        projection.backend.xp,
        projection.model,
        projection.dtype,
    )
    gaps = cast(backend, mapped(backend, cast(backend, data, dtype), xp.isnan), dtype)
    gaps = gaps @ backend.full((model.n_features,), 1.0, dtype)
    share = 1 - gaps / max(1, model.n_features - model.n_components)
    informative, usual = (gaps > 0) & (share > 0), backend.cast(model.leftover, dtype) ** 2
    share, variance = xp.where(informative, share, 1.0), 2 / (9 * directions)
    root = (q * safe_inverse(xp, share * usual)) ** (1 / 3)
    root = 1 - variance + (root - 1 + variance / share) * xp.sqrt(share)
    return xp.where(informative & (usual > 0), usual * xp.where(root > 0, root, 0.0) ** 3, q)


def control_limits(model: ModelArrays, alpha: float) -> tuple[float, float, float]:
    """Return the limits of T² and Q for new rows, and the degrees of freedom of Q."""
    if not 0 < alpha < 1:
        raise ValueError(
            f"alpha is the share of clean rows to flag, between 0 and 1; got {alpha!r}."
        )
    backend, xp = backend_of(model.components), model._xp
    n = max(2, round(min(model.effective_rows or model.n_samples, model.n_samples)))
    kept = backend.to_numpy(model.deviations).astype(np.float64)
    kept, leftover = kept[kept > 0], float(backend.detach(model.leftover))
    t2, q, directions = limits.t2_limit(len(kept), n, alpha), 0.0, 1.0
    if leftover:
        shares, spread = (kept / leftover) ** 2, float(backend.detach(model.leftover_dof))
        sizes = (n, model.n_features, model.centered, model.scaled)
        fit = limits.Fit(tuple(shares.tolist()), spread, *sizes)
        q, directions = leftover * leftover * limits.q_limit(fit, alpha), fit.directions
    # With nothing left out, Q is rounding error, which must not be flagged.
    reach = xp.max(xp.abs(model._mean / model._scale)) + 10 * model._size
    rounding = 4 * backend.precision(model.components.dtype).eps * float(backend.detach(reach))
    return t2, max(q, model.n_features * rounding * rounding), directions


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
