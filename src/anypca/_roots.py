"""Derivatives of a matrix root and of its inverse, at a point where the matrix is diagonal."""

from anypca._at_zero import safe_inverse
from anypca._backends import Array, Backend, as_row
from anypca._backends.types import Namespace


def root_change(backend: Backend, sizes: Array, change: Array, order: int) -> Array:
    """Return how the root of ``diag(sizes²)`` moves with this change, whose value is 0.

    Sums of sizes are all that this divides by, so ties do no harm.
    """
    per_sum = safe_inverse(backend.xp, sizes[..., None] + sizes[..., None, :])
    first = change * per_sum
    return first if order == 1 else first - (first @ first) * per_sum


def inverse_root_change(backend: Backend, sizes: Array, change: Array, order: int) -> Array:
    """Return how the inverse of that root moves, on its support."""
    inverse = safe_inverse(backend.xp, sizes)
    step = _inverse_step(root_change(backend, sizes, change, order) * inverse[..., None], order)
    return (step + spoilt_third(backend.xp, change) if order > 1 else step) * as_row(inverse)


def _inverse_step(relative: Array, order: int) -> Array:
    """Return the inverse of ``I + relative`` less I, as a series up to this order."""
    return -relative if order == 1 else relative @ relative - relative


def spoilt_third(xp: Namespace, change: Array) -> Array:
    """Return 0 with a third derivative of NaN, as the true one is not known."""
    return xp.sum(xp.abs(change) ** 2.5, axis=(-2, -1), keepdims=True)


def relative_change(backend: Backend, root: Array) -> tuple[Array, Array]:
    """Return 1 over the deviations, and G with ``root = diag(deviations) @ (I + G)``; G is 0."""
    fixed = backend.detach(root)
    inverse = safe_inverse(backend.xp, backend.xp.linalg.diagonal(fixed))
    return inverse, inverse[..., None] * (root - fixed)


def inverse_root(backend: Backend, root: Array) -> Array:
    """Return the inverse of a model's `root` on its support, with two orders of derivatives."""
    inverse, change = relative_change(backend, root)
    return (backend.eye(root.shape[-1], root.dtype) + _inverse_step(change, 2)) * as_row(inverse)


def bordered(backend: Backend, matrix: Array, corner: Array) -> Array:
    """Return the block diagonal of a matrix and a 1 x 1 one."""
    xp, edge = backend.xp, backend.full((*matrix.shape[:-1], 1), 0.0, matrix.dtype)
    rows = [xp.concat([matrix, edge], axis=-1), xp.concat([edge.mT, corner], axis=-1)]
    return xp.concat(rows, axis=-2)
