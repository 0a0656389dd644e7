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
from anypca._centring.statistics import Statistics, move, plus_outer
from anypca._data.base import ROWS, Block, Source, Walk, accumulate
from anypca._data.cells import cast, mapped, shifted, weighted
from anypca._data.faults import magnitudes, power_of_two
from anypca._data.memory import Resident
from anypca._data.sums import add_cross, column_squares, column_sums
from anypca._ledger import beside, fetched, holder_for, on, same_float

#: Each new origin gains about as many digits as the products have, so few are ever needed.
_MAX_SWEEPS = 8
#: Squares alone, summed in a wider float than the data's, can spare three digits for the offset.
_FAR_ORIGIN = 1e3
#: The first rows of sparse data, which show the columns that are mostly filled.
_SPARSE_SAMPLE = 256
#: The product of the primes that usual periods are made of.
_PERIODS = 2 * 3 * 5 * 7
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
    backend, ledger, xp = source.backend, source.ledger, source.ledger.xp
    limits = backend.precision(request.dtype)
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
        if ledger.all(near if surveyed else near & in_range):
            break
        if not (surveyed or ledger.all(in_range)):
            surveyed, sizes = True, on(ledger, magnitudes(source, request.gaps))
            unsafe = ~(squares <= limits.largest_square) | ((squares < smallest) & (sizes > 0))
            ordinary = (sizes > smallest**0.1) & (sizes < limits.largest_square**0.3)
            if bool(xp.any(unsafe & ~ordinary)):
                unit = on(backend, power_of_two(ledger, sizes, limits.max_exponent))
                origin = _guess_origin(source, unit, request)
                continue
            if ledger.all(near):
                break
        nearer = statistics.origin + xp.where(near, 0.0, offset)
        origin = backend.cast(on(backend, nearer), origin.dtype)
    return statistics


def _guess_origin(source: Resident, unit: Array | None, request: Request) -> Array:
    """Return the mean of a sample of rows, exactly the value itself for a constant column."""
    backend = source.backend
    xp = source.backend.xp
    dtype = request.dtype
    (rows, width) = source.shape
    if source.nonzeros is not None:
        origin = backend.full((width,), 0.0, dtype)
        if not request.scatter or unit is not None or rows <= 8 * _SPARSE_SAMPLE:
            return origin
        # A column whose mean exceeds its spread would cost a second product.
        sample = cast(backend, source.data.rows(0, _SPARSE_SAMPLE), dtype)
        sums = column_sums(backend, backend.full((_SPARSE_SAMPLE,), 1.0, dtype), sample)
        mean = sums / _SPARSE_SAMPLE
        return xp.where(3 * sums * mean > column_squares(backend, sample), mean, origin)
    step = 1
    if not source.traced:
        # With 2√n rows in the sample, one outlier cannot pull the origin too far.
        size = min(max(32, 2 * math.isqrt(rows)), max(4, backend.block_budget // (16 * width)))
        step = max(1, rows // size)
        # Periodic rows must not all be sampled in one phase, where a second sweep would be dear.
        while step > 10 and math.gcd(step, _PERIODS) > 1:
            step += 1
    sample = source.data[..., ::step, :]
    if unit is not None:
        sample = backend.cast(sample, unit.dtype) / as_row(unit)
    sample = backend.cast(sample, dtype)
    # Unequal weights can put the mean far from a plain sample's, which costs another sweep.
    all_count = source.weights is None or (not source.traced and source.count.rows == rows)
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
        mean = backend.column_means(steps)
    if request.scatter and rows > RUN:
        # Equal columns would round alike, and a contrast of many would add their errors up.
        ledger, spread = source.ledger, backend.column_means(xp.abs(steps - as_row(mean)))
        places = ledger.cast(ledger.arange(width), same_float(ledger, backend, dtype))
        mean = mean + on(backend, _JITTER * ledger.xp.sin(places)) * spread
    return anchor + mean


def _sweep(source: Resident, origin: Array, unit: Array | None, request: Request) -> Statistics:
    backend, xp, dtype = source.backend, source.backend.xp, request.dtype
    width, linked = source.shape[1], request.gaps and request.scatter
    exact = source.dtype != xp.float32  # Sums of float32 cells have digits to spare as they are.

    def visit(blocks: Iterable[Block]) -> Any:
        totals, cross = None, backend.cross_sum()
        for block in blocks:
            data = shifted(backend, block.data, origin, unit)
            weights = block.row_weights(backend, dtype)
            terms: tuple[Array, ...] = ()
            if request.gaps:
                gaps = cast(backend, mapped(data, xp.isnan), dtype)
                data = mapped(data, backend.without_nan)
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
    return _about_the_mean(source, request, origin, unit, sums, others, scatter)


def _about_the_mean(
    source: Resident,
    request: Request,
    origin: Array,
    unit: Array | None,
    sums: Array,
    others: list[Array],
    scatter: Any,
) -> Statistics:
    """Fetch the sums about the origin, which is a sweep's one wait, and move them to the mean."""
    backend, ledger, xp, count = source.backend, source.ledger, source.ledger.xp, source.count
    absent, squares = others[0] if request.gaps else None, others[-1] if scatter is None else None
    if ledger is not backend:
        small = scatter is not None and holder_for(backend, scatter.shape) is ledger
        if scatter is not None:
            squares = scatter if small else backend.xp.linalg.diagonal(scatter)
        origin, unit, sums, absent, squares = fetched(
            ledger, backend.cast(origin, backend.wide), unit, sums, absent, squares
        )
        scatter, squares = (squares, None) if small else (scatter, squares)
    present, links = None, None
    if absent is not None and (source.traced or bool(xp.any(absent > 0))):
        eps = backend.precision(request.dtype).eps
        present = xp.where(
            count.weight - absent > 16 * eps * count.weight, count.weight - absent, 0.0
        )
        offset = sums / xp.where(present > 0, present, 1.0)
    else:
        offset = sums / count.weight
    if scatter is not None and present is not None:
        cross, pairs = (beside(scatter, x) for x in others[1:])
        scatter, cross, pairs = move(scatter, cross, pairs, -offset)
        links = (cross, pairs)
    elif scatter is not None:
        scatter = plus_outer(scatter, -sums, offset)
    squares = ledger.diagonal(scatter) if squares is None else squares - sums * offset
    origin = ledger.cast(origin, ledger.wide)
    return Statistics(count, origin, offset, squares, scatter, unit, present, links)
