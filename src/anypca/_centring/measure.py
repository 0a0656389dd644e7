"""The one way to find means and sums of squares, usually in one pass and with one read.

Every block is shifted by one origin, guessed from a few rows. The sums tell afterwards whether
that origin was near enough, whether a cell was NaN and whether squares left the range. Traced code
cannot look at them, so it takes the precautions first.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from anypca._accuracy import RUN
from anypca._backends import Array, DType, as_row
from anypca._centring.statistics import Statistics, move
from anypca._data.base import ROWS, Block, Source, Walk, accumulate
from anypca._data.cells import cast, filled, mapped, shifted, weighted
from anypca._data.faults import magnitudes, power_of_two
from anypca._data.memory import Resident
from anypca._data.sums import add_cross, column_squares, column_sums

#: Each new origin gains about as many digits as the products have, so few are ever needed.
_MAX_SWEEPS = 8
#: Squares alone, summed in a wider float than the data's, can spare three digits for the offset.
_FAR_ORIGIN = 1e3
#: The share of its spread by which a column's origin is moved: far above an ulp of any run's sum.
_JITTER = 0.03


class Request(NamedTuple):
    """Which statistics are wanted."""

    dtype: DType
    scatter: bool
    gaps: bool
    #: Whether a column that is tiny beside the others still needs all its digits.
    each_column: bool
    #: Whether the rows cannot be read again to correct the sums.
    final: bool = False


def measure(source: Source, request: Request) -> Statistics:
    """Return the statistics of each piece of a source, merged."""

    def work(piece: Resident) -> Statistics | None:
        if not piece.count.rows:
            return None
        sparse = piece.nonzeros is not None  # Its sums start from 0, and are long.
        return _of_piece(piece, request._replace(dtype=piece.backend.wide) if sparse else request)

    statistics: Statistics = source.fold_pieces(work, ROWS)
    return statistics


def _of_piece(source: Resident, request: Request) -> Statistics:
    backend, xp, limits = source.backend, source.backend.xp, source.backend.precision(request.dtype)
    roomy = request.dtype != source.dtype  # Squares of float32 numbers all fit in float64.
    smallest, reach = 0.0 if roomy else limits.smallest_square, 1.0
    if roomy and not request.scatter:
        reach = _FAR_ORIGIN
    unit, surveyed = None, False
    if source.traced and not roomy:
        unit = power_of_two(backend, magnitudes(source, request.gaps), limits.max_exponent)
    origin = _guess_origin(source, unit, request)
    for _ in range(_MAX_SWEEPS):
        statistics = _sweep(source, origin, unit, request)
        if source.traced:
            break
        offset, squares = statistics.offset, statistics.squares
        near = source.count.weight * offset * offset <= reach * squares
        level = squares if request.each_column else xp.max(squares, axis=-1, keepdims=True)
        in_range = (level >= smallest) & (level <= limits.largest_square)  # False for NaN.
        if backend.all(near if surveyed else near & in_range):
            break
        if not (surveyed or backend.all(in_range)):
            surveyed, sizes = True, magnitudes(source, request.gaps)
            unsafe = ~(squares <= limits.largest_square) | ((squares < smallest) & (sizes > 0))
            ordinary = (sizes > smallest**0.1) & (sizes < limits.largest_square**0.3)
            if bool(xp.any(unsafe & ~ordinary)):
                unit = power_of_two(backend, sizes, limits.max_exponent)
                origin = _guess_origin(source, unit, request)
                continue
            if backend.all(near):
                break
        origin = xp.where(near, origin, backend.cast(statistics.origin + offset, origin.dtype))
    return statistics


def _guess_origin(source: Resident, unit: Array | None, request: Request) -> Array:
    """Return the mean of a sample of rows, exactly the value itself for a constant column."""
    backend, xp, dtype, (rows, width) = (
        source.backend,
        source.backend.xp,
        request.dtype,
        source.shape,
    )
    if source.nonzeros is not None:
        return backend.full((width,), 0.0, dtype)
    step = 1
    if not source.traced:
        # With 2√n rows in the sample, one outlier cannot pull the origin too far.
        size = min(max(32, 2 * math.isqrt(rows)), max(4, backend.block_budget // (16 * width)))
        step = max(1, rows // size)
    sample = backend.cast(source.data[..., ::step, :], dtype)
    if unit is not None:
        sample = sample / as_row(backend.cast(unit, dtype))
    # Unequal weights can put the mean far from a plain sample's, which costs another sweep.
    all_count = source.weights is None or (not source.traced and source.count.rows == rows)
    even = backend.full((sample.shape[-2],), 1 / sample.shape[-2], dtype)
    if request.gaps or not all_count:
        counted = xp.isfinite(sample)
        shares = backend.cast(counted, backend.wide)
        if source.weights is not None:
            shares = shares * source.weights[::step, None]
            counted = shares > 0
        anchor = xp.max(xp.where(counted, sample, -xp.inf), axis=-2)
        anchor = xp.where(anchor > -xp.inf, anchor, 0.0)
        steps, weight = xp.where(counted, sample - as_row(anchor), 0.0), xp.sum(shares, axis=-2)
        mean = backend.cast(
            xp.sum(shares * steps, axis=-2) / xp.where(weight > 0, weight, 1.0), dtype
        )
    else:
        anchor = sample[..., 0, :]
        steps = sample - as_row(anchor)
        mean = even @ steps
    if request.scatter and rows > RUN:
        # Equal columns would round alike, and a contrast of many would add their errors up.
        spread = even @ xp.abs(steps - as_row(mean))
        mean = mean + _JITTER * xp.sin(backend.cast(backend.arange(width), dtype)) * spread
    return anchor + mean


def _sweep(source: Resident, origin: Array, unit: Array | None, request: Request) -> Statistics:
    backend, xp, dtype, count = source.backend, source.backend.xp, request.dtype, source.count
    width, linked = source.shape[1], request.gaps and request.scatter
    exact = source.dtype != xp.float32  # Sums of float32 cells have digits to spare as they are.

    def visit(blocks: Iterable[Block]) -> Any:
        totals, cross = None, backend.cross_sum()
        for block in blocks:
            data, weights = (
                shifted(backend, block.data, origin, unit),
                block.row_weights(backend, dtype),
            )
            terms: tuple[Array, ...] = ()
            if request.gaps:
                gaps = cast(backend, mapped(backend, data, xp.isnan), dtype)
                data = filled(backend, data, xp.zeros_like(origin))
                terms = (column_sums(backend, weights, gaps),)
                if linked:
                    seen = (1 - gaps) * weights[:, None]
                    terms += (data.T @ seen, (1 - gaps).T @ seen)
            if request.scatter:
                add_cross(cross, weighted(backend, data, block.weights), request.final)
            else:
                terms += (column_squares(backend, weighted(backend, data, block.weights)),)
            totals = accumulate(
                backend, totals, (column_sums(backend, weights, data, exact), *terms)
            )
        return totals, cross.total()

    walk = Walk(dtype, width * (width if request.scatter else 2), dense=linked)
    (sums, *others), scatter = source.fold(visit, walk)
    present, links = None, None
    if request.gaps and (source.traced or bool(xp.any(others[0] > 0))):
        present = count.weight - others[0]
        present = xp.where(present > 16 * backend.precision(dtype).eps * count.weight, present, 0.0)
        offset = sums / xp.where(present > 0, present, 1.0)
    else:
        offset = sums / count.weight
    if scatter is None:
        squares = others[-1] - sums * offset
    else:
        if present is None:
            scatter = backend.add_outer(scatter, -sums, offset)
        else:
            scatter, moved, pairs = move(scatter, others[1], others[2], -offset)
            links = (moved, pairs)
        squares = backend.diagonal(scatter)
    origin = backend.cast(origin, backend.wide)
    return Statistics(count, origin, offset, squares, scatter, unit, present, links)
