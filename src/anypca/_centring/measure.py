"""Statistics of data in memory, usually in one pass.

Every block is shifted by one origin, guessed from a few rows. The sums tell afterwards whether
that origin was near enough, whether a cell was NaN and whether squares left the range.
"""

from collections.abc import Iterable
from typing import Any

from anypca._backends import Array, Backend
from anypca._accuracy import RUN
from anypca._data.base import Block, Request, Source, Walk, accumulate
from anypca._data.cells import (
    Sparse,
    add_cross,
    cast,
    column_sums,
    filled,
    mapped,
    shifted,
    weighted,
)
from anypca._data.faults import magnitudes, power_of_two
from anypca._centring.statistics import Count, Statistics, move

#: Each new origin gains about as many digits as the products have, so few are ever needed.
_MAX_SWEEPS = 8
_FAR_ORIGIN = 1e3


def measure(source: Source, sample: Array | None, count: Count, request: Request) -> Statistics:
    """Return the statistics of a source. Sparse data has no `sample`, and starts at origin 0."""
    be, xp = source.be, source.be.xp
    limits = be.precision(request.dtype)
    # Squares of float32 numbers cannot underflow in float64.
    smallest = limits.smallest_square if request.dtype == source.dtype else 0.0
    # Squares alone, summed in a wider float than the data's, have digits to spare for the offset.
    reach = 1.0 if request.scatter or request.dtype == source.dtype else _FAR_ORIGIN
    origin, unit, surveyed = _guess_origin(source, sample, None, request), None, False
    for _ in range(_MAX_SWEEPS):
        found = _sweep(source, origin, unit, count, request)
        squares = found.squares
        near = count.weight * found.offset * found.offset <= reach * squares
        largest = float(xp.max(squares))  # NaN, if there is one.
        least = float(xp.min(squares)) if request.each_column and smallest else largest
        if not surveyed and not (smallest <= least and largest <= limits.largest_square):
            surveyed, sizes = True, magnitudes(source, request.gaps)
            unsafe = ~(squares <= limits.largest_square) | ((squares < smallest) & (sizes > 0))
            ordinary = (sizes > smallest**0.1) & (sizes < limits.largest_square**0.3)
            if bool(xp.any(unsafe & ~ordinary)):
                unit = power_of_two(be, sizes, limits.max_exponent)
                origin = _guess_origin(source, sample, unit, request)
                continue
        if be.all(near):
            break
        origin = xp.where(near, origin, be.cast(found.origin + found.offset, origin.dtype))
    return found


def _guess_origin(
    source: Source, sample: Array | None, unit: Array | None, request: Request
) -> Array:
    """Return the mean of the sample, exactly the value itself for a constant column."""
    be, xp = source.be, source.be.xp
    if sample is None:
        return be.full((source.shape[1],), 0.0, request.dtype)
    sample = be.cast(sample, request.dtype)
    if unit is not None:
        sample = sample / be.cast(unit, request.dtype)
    if request.gaps:
        seen = xp.isfinite(sample)
        anchor = xp.where(
            xp.any(seen, axis=0), xp.max(xp.where(seen, sample, -xp.inf), axis=0), 0.0
        )
        tally = xp.sum(be.cast(seen, request.dtype), axis=0)
        steps = xp.where(seen, sample - anchor, 0.0)
        origin = anchor + xp.sum(steps, axis=0) / xp.where(tally > 0, tally, 1.0)
    else:
        anchor, rows = sample[0, :], sample.shape[0]
        origin = anchor + be.full((rows,), 1 / rows, request.dtype) @ (sample - anchor)
    return _unlike(be, origin, sample) if request.scatter and source.shape[0] > RUN else origin


def _unlike(be: Backend, origin: Array, sample: Array) -> Array:
    """Move each origin by a different few percent of its column's spread.

    Otherwise equal columns would round alike, and a contrast of many would add their errors up.
    """
    xp, turns = be.xp, be.cast(be.arange(origin.shape[0]), origin.dtype)
    steps = xp.abs(sample - origin)
    spread = xp.mean(xp.where(xp.isfinite(steps), steps, 0.0), axis=0)
    return origin + 0.03 * xp.sin(turns) * spread


def _column_squares(be: Backend, data: Any) -> Array:
    if isinstance(data, Sparse):
        return be.full((data.shape[0],), 1.0, data.dtype) @ mapped(be, data, be.xp.square)
    return be.column_squares(data)[0, :]


def _sweep(
    source: Source, origin: Array, unit: Array | None, count: Count, request: Request
) -> Statistics:
    be, xp, dtype = source.be, source.be.xp, request.dtype
    width, linked = source.shape[1], request.gaps and request.scatter
    exact = source.dtype != xp.float32  # Sums of float32 cells have digits to spare as they are.

    def visit(blocks: Iterable[Block]) -> Any:
        totals, cross = None, be.cross_sum()
        for block in blocks:
            data, weights = shifted(be, block.data, origin, unit), block.row_weights(be, dtype)
            terms: tuple[Array, ...] = ()
            if request.gaps:
                gaps = cast(be, mapped(be, data, xp.isnan), dtype)
                data = filled(be, data, xp.zeros_like(origin))
                terms = (column_sums(be, weights, gaps),)
                if linked:
                    seen = (1 - gaps) * weights[:, None]
                    terms += (data.T @ seen, (1 - gaps).T @ seen)
            if request.scatter:
                add_cross(cross, weighted(be, data, block.weights), request.final)
            else:
                terms += (_column_squares(be, weighted(be, data, block.weights)),)
            totals = accumulate(be, totals, (column_sums(be, weights, data, exact), *terms))
        return totals, cross.total()

    walk = Walk(dtype, width * (width if request.scatter else 2), dense=linked)
    (sums, *others), scatter = source.fold(visit, walk)
    present, links = None, None
    if request.gaps and bool(xp.any(others[0] > 0)):
        present = count.weight - others[0]
        present = xp.where(present > 16 * be.precision(dtype).eps * count.weight, present, 0.0)
        offset = sums / xp.where(present > 0, present, 1.0)
    else:
        offset = sums / count.weight
    if scatter is None:
        squares = others[-1] - sums * offset
    else:
        if present is None:
            scatter = be.add_outer(scatter, -sums, offset)
        else:
            scatter, moved, pairs = move(scatter, others[1], others[2], -offset)
            links = (moved, pairs)
        squares = be.diagonal(scatter)
    return Statistics(
        count, be.cast(origin, be.wide), offset, squares, scatter, unit, present, links
    )
