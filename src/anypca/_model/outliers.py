"""Each row's distances within the components and from them, and the variables behind those."""

import functools
from typing import Any, NamedTuple

import numpy as np

from anypca._at_zero import safe_inverse
from anypca._backends import Array, backend_of
from anypca._data.cells import Sparse, cast, mapped
from anypca._model import limits
from anypca._model.arrays import ModelArrays
from anypca._model.projection import Projection
from anypca._model.rows import over_rows


class _Distances(NamedTuple):
    t2: Any
    q: Any
    t2_limit: float
    q_limit: float
    flagged: Any


class Outliers(_Distances):
    """Each row's distance within the components and from them, with control limits.

    It is a named tuple of the first five attributes. The other two are computed when first read,
    from the rows as they are then; it refers to those rows, and a pickle of it does not.

    Attributes
    ----------
    t2, q : array or series of shape (n,)
        Hotelling's T², and the squared residual in scaled units.
    t2_limit, q_limit : float
        Each is exceeded by about `alpha` of the rows like those of the fit.
    flagged : array or series of shape (n,)
        Whether the row is above either limit.
    t2_contributions, q_contributions : array or table of shape (n, d)
        Each variable's part of `t2`, which can be negative, and of `q`.

    Examples
    --------
    >>> import anypca
    >>> model = anypca.fit([[-3.0, 1.0], [0.0, -2.0], [3.0, 1.0]], 1)
    >>> model.outliers([[3.0, 5.0]]).q_contributions.round(6)
    array([[ 0., 25.]])
    """

    __module__ = "anypca"

    _given: tuple[ModelArrays, Any, float] | None = None

    @functools.cached_property
    def t2_contributions(self) -> Any:
        """Each cell's part of its row's `t2`."""
        return self._contributions(_t2_parts)

    @functools.cached_property
    def q_contributions(self) -> Any:
        """Each cell's part of its row's `q`."""
        return self._contributions(_q_parts)

    def _contributions(self, parts: Any) -> Any:
        if self._given is None:
            raise ValueError("These outliers have lost their rows; call model.outliers(X) again.")
        model, X, directions = self._given
        function = functools.partial(_densely, parts, directions)
        return over_rows(model, function, X, None, narrow=False, invariant=True)

    def __getstate__(self) -> None:
        return None


def outliers_of(model: ModelArrays, X: Any, alpha: float) -> Outliers:
    with backend_of(model.components).guard():
        t2_limit, q_limit, directions = _control_limits(model._reduced(), alpha)

    def judged(both: Array) -> dict[str, Array]:
        t2, q = both[..., 0], both[..., 1]
        return {"t2": t2, "q": q, "flagged": (t2 > t2_limit) | (q > q_limit)}

    distances = functools.partial(_t2_and_q, directions)
    t2, q, flagged = over_rows(model, distances, X, judged, narrow=False, invariant=True)
    found = Outliers(t2, q, t2_limit, q_limit, flagged)
    found._given = (model, X, directions)
    return found


def _densely(
    parts: Any, directions: float, projection: Projection, data: Any, first: int, _: bool
) -> Array:
    runs = data.dense_runs() if isinstance(data, Sparse) else [(slice(0, None), data)]
    found = [parts(directions, projection, run, first + span.start) for span, run in runs]
    return found[0] if len(found) == 1 else projection.backend.xp.concat(found)


def _t2_parts(_: float, projection: Projection, data: Any, first: int) -> Array:
    """Return z * (C⁻¹ z), which is largest for the variable at fault if only one is."""
    scores, data = projection.scores(data, first, projection.plain)
    return projection.standardised(data) * (
        projection.whitened(projection.whitened(scores)) @ projection.axes
    )


def _q_parts(directions: float, projection: Projection, data: Any, first: int) -> Array:
    xp, (scores, filled) = projection.backend.xp, projection.scores(data, first, projection.plain)
    squares = (projection.standardised(filled) - scores @ projection.axes) ** 2
    if projection.model.missing != "em":
        return squares
    q = xp.sum(squares, axis=-1)
    return (
        squares
        * (_as_if_complete(projection, data, q, directions) * safe_inverse(xp, q))[..., None]
    )


def _t2_and_q(
    directions: float, projection: Projection, data: Any, first: int, bulk: bool
) -> Array:
    xp, model = projection.backend.xp, projection.model
    scores, q = projection.split(data, first, xp.ones_like(model.leftover))
    if model.missing == "em":
        q = _as_if_complete(projection, data, q, directions)
    return xp.stack([projection.mahalanobis(scores), q], axis=-1)


def _as_if_complete(projection: Projection, data: Any, q: Array, directions: float) -> Array:
    """Return the Q that is as rare in a complete row. An estimated cell adds nothing by itself.

    The cube root of a chi-square over its mean is nearly normal (Wilson and Hilferty, 1931).
    """
    backend = projection.backend
    xp = projection.backend.xp
    model = projection.model
    dtype = projection.dtype
    gaps = cast(backend, mapped(cast(backend, data, dtype), xp.isnan), dtype)
    gaps = gaps @ backend.full((model.n_features,), 1.0, dtype)
    share = 1 - gaps / max(1, model.n_features - model.n_components)
    informative, usual = (gaps > 0) & (share > 0), backend.cast(model.leftover, dtype) ** 2
    share, variance = xp.where(informative, share, 1.0), 2 / (9 * directions)
    root = (q * safe_inverse(xp, share * usual)) ** (1 / 3)
    root = 1 - variance + (root - 1 + variance / share) * xp.sqrt(share)
    return xp.where(informative & (usual > 0), usual * xp.where(root > 0, root, 0.0) ** 3, q)


def _control_limits(model: ModelArrays, alpha: float) -> tuple[float, float, float]:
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
