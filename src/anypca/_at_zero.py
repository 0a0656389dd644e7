"""A root and an inverse that are finite at 0, as are their gradients."""

from typing import Any

from anypca._backends import Array


def safe_root(xp: Any, square: Array) -> Array:
    """Return the square root, with a gradient of 0 at 0."""
    return xp.where(square > 0, xp.sqrt(xp.where(square > 0, square, 1.0)), 0.0)


def safe_inverse(xp: Any, value: Array) -> Array:
    """Return 1 / value, and 0 for 0."""
    return xp.where(value != 0, 1 / xp.where(value != 0, value, 1.0), 0.0)
