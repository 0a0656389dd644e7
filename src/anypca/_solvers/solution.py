"""A finished decomposition in the data's own units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anypca._backends import Array, Backend, DType, backend_of
from anypca._centring.operator import Centred
from anypca._centring.statistics import Statistics
from anypca._ledger import beside, on
from anypca._solvers.certificate import is_live
from anypca._solvers.complement import Complement
from anypca._solvers.eigenpairs import Eigenpairs
from anypca._solvers.orthogonal import completed
from anypca._solvers.plan import Plan

ARRAYS = ("components", "deviations", "leftover", "leftover_dof", "column_mean", "column_std")


@dataclass(frozen=True)
class Report:
    """How a model was computed.

    Attributes
    ----------
    solver : str
    reason : str
        Why that solver was used.
    passes : int
        How many times the data was read.
    residual : float or None
        The largest relative residual of an iteration; None for a direct or randomized solver.
    converged : bool
        False only if ``missing="em"`` ran out of iterations.
    """

    __module__ = "anypca"

    solver: str
    reason: str
    passes: int
    residual: float | None = None
    converged: bool = True


class Solution(NamedTuple):
    """The `ARRAYS` of a model, and what their derivatives need."""

    arrays: dict[str, Array]
    report: Report
    full_rank: bool
    #: The other deviations and axes or, for each matrix, the means to do without them.
    others: tuple[Array, Array] | list[Complement] | None
    #: The precision that the decomposition needed.
    dtype: DType = None
    statistics: Statistics | None = None


def in_data_units(
    centred: Centred, pairs: Eigenpairs, plan: Plan, mean: Array, report: Report, full_rank: bool
) -> Solution:
    """Set null components to 0, give them axes, and undo the normalisation."""
    backend, xp, source, rank = centred.ledger, centred.ledger.xp, centred.source, centred.rank
    values, axes, leftover, squares = pairs[:4]
    count, largest = plan.n_components, values[..., :1]
    if count is None:
        count = min(values.shape[-1], max(1, int(backend.total(rank))))
    if not count:  # One component was found all the same, to know the spread of the rest.
        leftover, squares = xp.where(rank > 1, leftover, 0.0) + largest, squares + largest**2
    full_rank = full_rank and count <= values.shape[-1]
    values, axes = _sized(values, count, -1), _sized(axes, count, -2)
    others = rank - count
    real = (leftover > source.promise.floor**2 * others * largest) & (others > 0)
    live = None if full_rank else is_live(centred, values)
    if live is not None:
        values = xp.where(live, values, 0.0)
        real = real & xp.all(live, axis=-1, keepdims=True)
    if live is not None or not pairs.is_orthonormal:
        axes = completed(backend_of(axes), axes, beside(axes, live), pairs.is_orthonormal)
    leftover = xp.where(real, leftover, 0.0)
    spread = xp.minimum(leftover * leftover / squares, others)
    arrays = {
        # The NaN of a bad cell, which traced code cannot refuse, comes back in through `gain`.
        "components": axes + backend.cast(0 * centred.gain, axes.dtype)[..., None]
        if source.traced
        else axes,
        "deviations": xp.sqrt(values) * centred.gain,
        "leftover": (xp.sqrt(leftover) * centred.gain)[..., 0],
        "leftover_dof": xp.where(spread > 1, spread, 1.0)[..., 0],
        "column_mean": mean,
        "column_std": centred.std,
    }
    rest: Any = None
    if pairs.others is not None:
        size = min(source.shape) - min(count or 1, *source.shape)
        rest_values = xp.sqrt(xp.abs(_sized(pairs.others[0], size, -1))) * centred.gain
        rest = (rest_values, _sized(pairs.others[1], size, -2))
    elif plan.differentiated:
        values, axes = on(centred.backend, values), on(centred.backend, axes)
        rest = [
            Complement(centred, values, centred.backend.xp.where(values[:, None] > 0, axes, 0.0))
        ]
    return Solution(arrays, report, full_rank, rest)


def with_fixed_signs(backend: Backend, axes: Array, tie: float) -> Array:
    """Make each axis's largest entry positive; of those within `tie` of it, the first decides."""
    xp, sizes = backend.xp, backend.xp.abs(axes)
    level = (1 - tie) * xp.max(sizes, axis=-1, keepdims=True)
    first = xp.argmax(xp.minimum(sizes, level), axis=-1, keepdims=True)
    lead = xp.take_along_axis(axes, first, axis=-1)
    return axes * (lead / xp.abs(lead))


def pointing_as(backend: Backend, axes: Array, others: Array) -> Array:
    """Give each axis the sign that points it the way of its counterpart."""
    return backend.xp.where(backend.dots(axes, others, -1)[..., None] < 0, -axes, axes)


def _sized(x: Array, size: int, axis: int) -> Array:
    """Cut an axis to this size, or pad it with zeros: there may be more components than rows."""
    if x.shape[axis] == size:
        return x
    if x.shape[axis] > size:
        return x[..., :size] if axis == -1 else x[..., :size, :]
    backend, shape = backend_of(x), list(x.shape)
    shape[axis] = size - shape[axis]
    return backend.xp.concat([x, backend.full(tuple(shape), 0.0, x.dtype)], axis=axis)


def joined(backend: Backend, parts: Sequence[Solution], stack: tuple[int, ...]) -> Solution:
    """Return the solution of a stack from those of its pieces, each a matrix or several."""
    first = parts[0]

    def stacked(arrays: list[Array]) -> Array:
        arrays, xp = [beside(arrays[0], x) for x in arrays], backend_of(arrays[0]).xp
        pairs = zip(arrays, parts, strict=True)
        arrays = [
            x if part.arrays["leftover"].ndim else xp.expand_dims(x, axis=0) for x, part in pairs
        ]
        whole = xp.concat(arrays) if len(arrays) > 1 else arrays[0]
        return xp.reshape(whole, (*stack, *whole.shape[1:]))

    every: list[Any] = [part.others for part in parts]
    others: Any = None
    if isinstance(first.others, tuple):
        others = tuple(stacked(list(column)) for column in zip(*every, strict=True))
    elif first.others is not None:
        others = [complement for (complement,) in every]
    # The report is that of the piece that took most, with the largest residual of all.
    hardest = max(parts, key=lambda part: part.report.passes)
    residuals = [part.report.residual for part in parts if part.report.residual is not None]
    return Solution(
        {name: stacked([part.arrays[name] for part in parts]) for name in ARRAYS},
        replace(hardest.report, residual=max(residuals, default=None)),
        all(part.full_rank for part in parts),
        others,
        backend.wide if any(part.dtype == backend.wide for part in parts) else first.dtype,
    )
