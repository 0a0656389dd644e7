"""The direct solver for stacks, gradients and traced code: one call, whatever the leading axes."""

import math
from typing import Any, NamedTuple

from anypca._at_zero import safe_inverse, safe_root
from anypca._backends import Array, Backend
from anypca._options import Options
from anypca._accuracy import RUN
from anypca._solvers.cross_product import agree
from anypca._solvers.gradient import attached
from anypca._solvers.orthogonal import null_directions, shortened
from anypca._solvers.solution import ARRAYS, Report, Solution, count_to_find, is_above_floor
from anypca._solvers.eigenpairs import Wanted
from anypca._data.whole import Stack, Whole

_REASON = "stacks, gradients and traced code hold the centred matrix whole"


class _Decomposed(NamedTuple):
    """Leading singular values, null ones at 0, and right vectors as rows."""

    solver: str
    values: Array
    vectors: Array
    #: The sums of the eigenvalues beyond these, and of their squares.
    beyond: tuple[Any, Any] = (0.0, 0.0)


def solve(home: Backend, x: Array, weights: Any, options: Options) -> tuple[Solution, Backend]:
    """Return the solution, and the backend that its arrays are on."""
    if options.missing == "em":
        raise ValueError(
            "missing='em' works on one matrix, without gradients or tracing. Detach the input, "
            "fit a stack one matrix at a time, or use missing='mean'."
        )
    stack = Stack.of(home, x, weights)
    if not options.fixed_count and (stack.traced or x.ndim > 2):
        raise ValueError(
            f"n_components={options.n_components!r} depends on the data, but a stack or a traced "
            "function needs one fixed count. Pass a whole number."
        )
    be, asked = stack.be, count_to_find(options, stack.size, x.shape[-1])

    def in_pieces(part: Stack) -> Solution:
        pieces, axis = part.pieces()
        if len(pieces) == 1:
            whole = Whole(part, options)
            return _solution(whole, _decompose(whole, asked, complete=False), asked)
        found = be.map(in_pieces, pieces)
        joined = {name: [getattr(each, name) for each in found] for name in ARRAYS}
        return found[0]._replace(**{name: be.xp.concat(joined[name], axis=axis) for name in ARRAYS})

    with be.guard(stack.cells):
        if home.tracks_gradient(x):
            whole = Whole(stack, options, for_gradient=True)
            found = _decompose(whole, asked, complete=True)
            return attached(_solution(whole, found, asked), whole, *found[1:3], home, x), home
        return in_pieces(stack), be


def _solution(whole: Whole, found: _Decomposed, asked: int) -> Solution:
    be, xp, promise = whole.be, whole.be.xp, whole.be.precision(whole.dtype)
    squares, (rows, width) = found.values * found.values, whole.z.shape[-2:]
    count = min(asked, rows)
    if whole.options.fraction is not None:
        shares = squares * safe_inverse(xp, xp.sum(squares))
        asked = count = Wanted(count, promise.beyond(whole.options.fraction)).among(xp, shares)
    others = squares[..., count:]
    leftover = xp.sum(others, axis=-1) + found.beyond[0]
    leftover_squares = xp.sum(others * others, axis=-1) + found.beyond[1]
    dof = xp.where(leftover > 0, leftover * leftover * safe_inverse(xp, leftover_squares), 1.0)
    real = is_above_floor(leftover, squares[..., 0], promise.floor, min(rows, width) - count)
    kept = _padded(be, found.values[..., :count], asked, -1)
    axes = _padded(be, found.vectors[..., :count, :], asked, -2)
    if whole.stack.traced or not be.all(kept > 0):
        nulls = null_directions(be, 0, asked, width, axes.dtype)
        axes = _orthonormal(be, xp.where(kept[..., None] > 0, axes, nulls))
    elif found.solver == "gram":  # Rounding leaks large components into small ones.
        axes = _orthonormal(be, axes)
    return Solution(
        axes + be.cast(0 * whole.gain, axes.dtype) if whole.stack.traced else axes,
        kept * whole.gain[..., 0, :],
        xp.sqrt(xp.where(real, leftover, 0.0)) * whole.gain[..., 0, 0],
        dof,
        (whole.mean * whole.unit)[..., 0, :],
        (whole.std * whole.unit)[..., 0, :],
        whole.stack.size.n_samples,
        whole.stack.size.dof,
        Report(found.solver, _REASON, 1),
    )


def _decompose(whole: Whole, count: int, complete: bool) -> _Decomposed:
    """Take the cheapest of float32 products, float64 products and an SVD that is accurate."""
    be, options = whole.be, whole.options
    size = min(whole.z.shape[-2:])
    narrow = whole.z.dtype != be.wide and count < size
    for dtype in (whole.z.dtype, be.wide) if narrow else (be.wide,):
        safe = dtype != whole.dtype
        if options.solver == "svd" or (whole.stack.traced and not safe):
            break
        partial = not (complete or safe) and options.fixed_count
        found = _through_product(whole, whole.z_as(dtype), min(count, size), partial, safe)
        if found is not None:
            return found
    values, vectors = be.svd(shortened(be, whole.z_as(be.wide)))
    return _Decomposed("svd", _above_floor(whole, values), vectors)


def _through_product(
    whole: Whole, z: Array, count: int, partial: bool, safe: bool
) -> _Decomposed | None:
    """Decompose the smaller cross product; None if its eigenvalues show that it lost too much."""
    be, xp, promise = whole.be, whole.be.xp, whole.be.precision(whole.dtype)
    tall, size = z.shape[-2] >= z.shape[-1], min(z.shape[-2:])
    rank = min(whole.stack.size.rows - bool(whole.options.center), z.shape[-1])
    matrix = be.cast(be.cross(z if tall else z.mT), z.dtype)
    squares, vectors = be.top_eigh(matrix, max(1, count) if partial and count < rank else size)
    beyond: tuple[Any, Any] = (0.0, 0.0)
    if squares.shape[-1] < size:
        rest = matrix - (vectors.mT * squares[..., None, :]) @ vectors
        parts = (xp.linalg.trace(rest), xp.sum(be.column_squares(rest), axis=(-2, -1)))
        beyond = (be.cast(parts[0], be.wide), be.cast(parts[1], be.wide))
    squares, doubtful, kept = be.cast(squares, be.wide), False, min(count, rank)
    if not safe:
        squares = xp.where(be.arange(squares.shape[-1]) < rank, squares, 0.0)
        last, largest = squares[..., max(0, kept - 1)], squares[..., 0]
        slack = promise.square_slack(last, largest)
        sure = 2 * promise.sum_error(0) * largest <= slack
        if count < rank:
            leftover = xp.sum(squares[..., count:], axis=-1) + beyond[0]
            total = leftover + xp.sum(squares[..., :count], axis=-1)
            sure = sure & promise.trusts_leftover(leftover * safe_inverse(xp, total), promise.eps)
        # Only equal terms reach the worst error, so a near miss is checked against the data.
        near_miss = promise.sum_error(min(max(z.shape[-2:]), RUN)) * largest > slack
        trouble = be.total(xp.where(sure | (largest == 0), be.cast(near_miss, be.wide), math.inf))
        if trouble == math.inf:
            return None
        doubtful = trouble > 0
    values = _above_floor(whole, safe_root(xp, squares))
    if tall and not doubtful:
        return _Decomposed("covariance", values, vectors, beyond)
    mix = vectors * be.cast(safe_inverse(xp, values), z.dtype)[..., None]
    images = be.product(mix[..., :kept, :], z.mT) if tall else be.product(mix, z)
    if doubtful and not agree(be, promise, squares[..., :kept], images[..., :kept, :]):
        return None
    return _Decomposed(
        "covariance" if tall else "gram", values, vectors if tall else images, beyond
    )


def _above_floor(whole: Whole, values: Array) -> Array:
    floor = whole.be.precision(whole.dtype).floor
    return whole.be.xp.where(values > floor * values[..., :1], values, 0.0)


def _orthonormal(be: Backend, axes: Array) -> Array:
    xp, q = be.xp, be.qr(axes.mT)[0].mT
    return xp.where(xp.sum(q * axes, axis=-1, keepdims=True) < 0, -q, q)


def _padded(be: Backend, part: Array, count: int, axis: int) -> Array:
    """Add null components, of which whole weights can ask for more than there are rows."""
    if part.shape[axis] == count:
        return part
    shape = list(part.shape)
    shape[axis] = count - shape[axis]
    return be.xp.concat([part, be.full(tuple(shape), 0.0, part.dtype)], axis=axis)
