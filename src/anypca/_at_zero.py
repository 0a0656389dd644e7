"""A root and an inverse that are finite at 0, as are their gradients."""

from anypca._backends.types import Array, Namespace


def safe_root(xp: Namespace, square: Array) -> Array:
    """Return the square root, with a gradient of 0 at 0."""
    return xp.where(square > 0, xp.sqrt(xp.where(square > 0, square, 1.0)), 0.0)


def safe_inverse(xp: Namespace, value: Array) -> Array:
    """Return 1 / value, and 0 for 0."""
    return xp.where(value != 0, 1 / xp.where(value != 0, value, 1.0), 0.0)
