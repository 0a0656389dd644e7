"""The direct solver for stacks, gradients and traced code: one call, whatever the leading axes."""

from anypca._backends import Array
from anypca._options import Options
from anypca._solvers.gradient import perturbations
from anypca._solvers.orthogonal import null_directions
from anypca._solvers.solution import Report, Solution, count_to_find, is_above_floor
from anypca._solvers.spectrum import Wanted
from anypca._sources.whole import Whole, safe_inverse, safe_root


def solve(whole: Whole, options: Options) -> Solution:
    be, xp, promise = whole.be, whole.be.xp, whole.be.precision(whole.dtype)
    z = be.detach(whole.z)
    rows, width = z.shape[-2:]
    if not options.fixed_count and (whole.traced or z.ndim > 2):
        raise ValueError(
            f"n_components={options.n_components!r} depends on the data, but a stack or a traced "
            "function needs one fixed count. Pass a whole number."
        )
    asked = count_to_find(options, whole.count, width)
    count = min(asked, rows)
    solver, values, vectors = _decompose(whole, be.cast(z, be.wide), count, options)
    values = xp.where(values > promise.floor * values[..., :1], values, 0.0)
    squares = values * values
    if options.fraction is not None:
        shares = squares * safe_inverse(xp, xp.sum(squares))
        asked = count = Wanted(count, options.fraction).among(xp, shares)
    kept, others = values[..., :count], squares[..., count:]
    leftover, leftover_squares = xp.sum(others, axis=-1), xp.sum(others * others, axis=-1)
    dof = xp.where(leftover > 0, leftover * leftover * safe_inverse(xp, leftover_squares), 1.0)
    real = is_above_floor(leftover, squares[..., 0], promise.floor, others.shape[-1])
    leftover = xp.where(real, leftover, 0.0)

    axes, turn = vectors[..., :count, :], None
    if whole.differentiable:
        growth, turn = perturbations(be, whole.z, values, vectors, count, promise)
        kept = kept + 0.5 * growth * safe_inverse(xp, kept)
        total = xp.sum(whole.z * whole.z, axis=(-2, -1))
        change = be.first_order_only(total - be.detach(total)) - xp.sum(growth, axis=-1)
        leftover = xp.where(leftover > 0, leftover + change, 0.0)
    kept, axes, turn = (
        _padded(whole, part, asked, axis) for part, axis in ((kept, -1), (axes, -2), (turn, -2))
    )
    axes = _completed(whole, axes, be.detach(kept) > 0)
    reason = "stacks, gradients and traced code take a complete decomposition"
    return Solution(
        axes if turn is None else axes + turn,
        kept * whole.gain,
        safe_root(xp, leftover) * whole.gain[..., 0],
        dof,
        whole.mean,
        whole.std,
        whole.count.n_samples,
        Report(solver, reason, 1),
    )


def _decompose(whole: Whole, z: Array, count: int, options: Options) -> tuple[str, Array, Array]:
    """Return all singular values and right vectors, through a cross product where that is safe."""
    be, xp, promise = whole.be, whole.be.xp, whole.be.precision(whole.dtype)
    rows, width = z.shape[-2:]
    safe = whole.dtype != be.wide
    if options.solver != "svd" and (safe or not whole.traced):
        tall = rows >= width
        squares, vectors = be.top_eigh(z.mT @ z if tall else z @ z.mT, min(rows, width))
        if not safe:
            rank = min(whole.count.rows - bool(whole.center), width)
            # The first discarded value stands for the noise variance.
            last, largest = squares[..., max(0, min(count + 1, rank) - 1)], squares[..., 0]
            error = 4 * promise.product_error * largest
            safe = bool(xp.all(error <= promise.square_slack(last, largest)))
            squares = xp.where(be.arange(squares.shape[-1]) < rank, squares, 0.0)
        if safe:
            values = safe_root(xp, squares)
            if tall:
                return "covariance", values, vectors
            real = xp.where(values > promise.floor * values[..., :1], values, 0.0)
            return "gram", values, (vectors * safe_inverse(xp, real)[..., None]) @ z
    return "svd", *be.svd(z)


def _padded(whole: Whole, part: Array | None, count: int, axis: int) -> Array:
    """Add null components, of which whole weights can ask for more than there are rows."""
    if part is None or part.shape[axis] == count:
        return part
    shape = list(part.shape)
    shape[axis] = count - shape[axis]
    return whole.be.xp.concat([part, whole.be.full(tuple(shape), 0.0, part.dtype)], axis=axis)


def _completed(whole: Whole, axes: Array, real: Array) -> Array:
    """Give null components their fixed directions, and make all orthonormal."""
    be, xp = whole.be, whole.be.xp
    nulls = null_directions(be, 0, axes.shape[-2], axes.shape[-1], axes.dtype)
    axes = xp.where(real[..., None], axes, nulls)
    q = be.qr(axes.mT)[0].mT
    return xp.where(xp.sum(q * axes, axis=-1, keepdims=True) < 0, -q, q)
