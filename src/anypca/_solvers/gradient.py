"""The one derivative rule: first-order perturbation of the leading eigenpairs.

The decomposition is made on constants. What is added to it here is exactly 0 in value but has the
right first derivative, so it serves any autodiff, and its vectorising and compiling too.
"""

from anypca._backends import Array, Backend
from anypca._solvers.solution import Solution, padded
from anypca._sources.whole import Whole, safe_inverse


def attached(
    found: Solution, whole: Whole, values: Array, vectors: Array, home: Backend, x: Array
) -> Solution:
    """Return the solution in the backend of `x`, with the derivatives with respect to `x`.

    `values` are all singular values of Z, null ones at 0, and `vectors` its right vectors as rows.
    """
    be, xp = whole.be, home.xp
    change, mean, spread = whole.variations(home, x)
    count, (rows, width) = min(found.deviations.shape[-1], values.shape[-1]), change.shape[-2:]

    def here(constant: Array) -> Array:
        return home.cast(home.adopt(constant, be), change.dtype)

    z, others, kept = here(whole.z), here(vectors), values[..., :count]
    axes = others[..., :count, :]
    moved = home.first_order_only((axes @ change.mT) @ z + (axes @ z.mT) @ change)
    along = moved @ others.mT
    turn = (along * here(_inverse_gaps(whole, values, count))) @ others
    if rows < width:  # The directions that `vectors` do not span have eigenvalue 0.
        turn = turn + (moved - along @ others) * here(safe_inverse(be.xp, kept * kept)[..., None])
    growth = xp.sum(moved * axes, axis=-1)
    cells = (*change.shape[:-2], rows * width)
    total = 2 * xp.vecdot(xp.reshape(z, cells), xp.reshape(change, cells))
    leftover = home.first_order_only(total) - xp.sum(growth, axis=-1)

    def from_square(root: Array, square: Array) -> Array:
        gain = whole.gain[..., 0, :] if root.ndim == values.ndim else whole.gain[..., 0, 0]
        return 0.5 * square * here(safe_inverse(be.xp, root / gain) * gain)

    def with_nulls(part: Array, axis: int) -> Array:
        return padded(home, part, found.deviations.shape[-1], axis)

    changes = {
        "components": with_nulls(turn, -2),
        "deviations": from_square(found.deviations, with_nulls(growth, -1)),
        "leftover": from_square(found.leftover, leftover),
        "column_mean": mean[..., 0, :],
        "column_std": home.first_order_only(spread[..., 0, :]) * here(found.column_std),
    }
    return found._replace(
        leftover_dof=here(found.leftover_dof),
        **{name: here(getattr(found, name)) + change for name, change in changes.items()},
    )


def _inverse_gaps(whole: Whole, values: Array, count: int) -> Array:
    """Return 1 over the gap from each kept eigenvalue to every other; no other gap is divided by.

    Two values that agree within the promise count as tied, and their vectors do not turn towards
    each other. Null vectors do not turn at all.
    """
    xp, promise = whole.be.xp, whole.be.precision(whole.dtype)
    kept, others = values[..., :count, None], values[..., None, :]
    apart = xp.abs(kept - others) > promise.slack(kept, values[..., :1, None])
    return safe_inverse(xp, xp.where(apart & (kept > 0), (kept - others) * (kept + others), 0.0))
