"""The centred matrix held whole, for stacks, gradients and traced code.

It is built from differentiable operations, and no step depends on a value.
"""

import math
from typing import Any

from anypca._backends import HOST, Array
from anypca._options import Options
from anypca._sources.faults import power_of_two, refuse_bad_cells, refuse_empty_columns
from anypca._sources.inputs import Input, refuse_non_matrix
from anypca._sources.weights import checked_weights, count_of, refuse_too_few


def safe_root(xp: Any, square: Array) -> Array:
    """Return the square root, with a gradient of 0 at 0."""
    return xp.where(square > 0, xp.sqrt(xp.where(square > 0, square, 1.0)), 0.0)


def safe_inverse(xp: Any, value: Array) -> Array:
    """Return 1 / value, and 0 for 0."""
    return xp.where(value != 0, 1 / xp.where(value != 0, value, 1.0), 0.0)


class Whole:
    """Z of shape (..., n, d), whose singular values times `gain` are standard deviations."""

    def __init__(self, given: Input, weights: Any, options: Options) -> None:
        x, be, xp = given.data, given.be, given.be.xp
        refuse_non_matrix(x.shape[-2:])
        if options.missing == "em":
            raise ValueError(
                "missing='em' works on one matrix, without gradients or tracing. Detach the input, "
                "fit a stack one matrix at a time, or use missing='mean'."
            )
        self.be, self.dtype, self.traced = be, be.working_dtype(x.dtype), be.is_traced(x)
        self.differentiable, self.center = be.tracks_gradient(x), options.center
        owner = HOST if self.traced else be  # Under a trace, weights are host constants.
        weights = checked_weights(owner, weights, x.shape[-2])
        self.count = count_of(owner, weights, x.shape[-2])
        refuse_too_few(self.count)
        if weights is not None:
            weights = be.adopt(weights / self.count.weight, owner)[:, None]
        # Traced code may be out of the reach of `guard`, but nothing lowers float64.
        x = be.cast(x, be.wide if self.traced or not be.float32_is_exact else self.dtype)
        seen = None if options.missing == "raise" else ~xp.isnan(x)
        if not self.traced:
            self._refuse_bad_cells(be.detach(x), seen)
        if weights is not None:
            seen = xp.broadcast_to(weights > 0, x.shape) if seen is None else seen & (weights > 0)
        self._standardise(x, weights, seen, options)

    def _refuse_bad_cells(self, x: Array, seen: Array | None) -> None:
        be, xp = self.be, self.be.xp
        if seen is None and math.isfinite(float(xp.sum(x))):
            return
        stack = xp.reshape(x, (-1, *x.shape[-2:]))
        bad = (
            ~xp.isfinite(stack)
            if seen is None
            else xp.isinf(stack) | xp.all(xp.isnan(stack), axis=1)[:, None, :]
        )
        if not bool(xp.any(bad)):
            return
        index = int(xp.nonzero(xp.any(bad, axis=(1, 2)))[0][0])
        try:
            refuse_bad_cells(be, stack[index, ...], gaps=seen is not None)
            refuse_empty_columns(be, xp.any(bad[index, ...], axis=0), None)
        except ValueError as error:
            place = f"In matrix {index} of the stack: " if x.ndim > 2 else ""
            raise ValueError(f"{place}{error}") from None

    def _standardise(self, x: Array, weights: Array, seen: Array, options: Options) -> None:
        be, xp, fixed = self.be, self.be.xp, self.be.detach(x)
        rows = {"axis": -2, "keepdims": True}

        def average(cells: Array) -> Array:
            if weights is None:
                return xp.sum(cells, dtype=be.wide, **rows) / cells.shape[-2]
            return xp.sum(cells * weights, **rows)

        low = xp.min(fixed if seen is None else xp.where(seen, fixed, xp.inf), **rows)
        high = xp.max(fixed if seen is None else xp.where(seen, fixed, -xp.inf), **rows)
        unit = power_of_two(be, xp.maximum(-low, high), be.precision(x.dtype).max_exponent)
        z = (x if seen is None else xp.where(seen, x, low)) / unit
        # Kept within the column's range, the origin of a constant column is exactly its value.
        present = 1.0 if seen is None else average(be.cast(seen, x.dtype))
        observed = be.detach(z) if seen is None else xp.where(seen, be.detach(z), 0.0)
        origin = be.cast(average(observed) / present, x.dtype)
        origin = xp.minimum(xp.maximum(origin, low / unit), high / unit)
        z = z - origin if seen is None else xp.where(seen, z - origin, 0.0)
        offset = average(z) / present
        z = z - be.cast(offset, x.dtype)
        z = z if seen is None else xp.where(seen, z, 0.0)
        correction = self.count.weight / self.count.dof
        mean, std = origin + offset, safe_root(xp, average(z * z) * correction)

        sizes, factor = be.detach(std), be.cast(unit, be.wide)
        self.mean, self.std = (mean * factor)[..., 0, :], (std * factor)[..., 0, :]
        if not options.center:
            z, sizes = z + be.cast(mean, x.dtype), sizes + xp.abs(be.detach(mean))
        if options.scale:
            factor = xp.where(std > 0, safe_inverse(xp, std), factor)
        gain = xp.max(be.detach(sizes * factor), axis=-1, keepdims=True)
        gain = xp.where(gain > 0, gain, 1.0)
        # A constant column's factor could overflow, and has only zeros to multiply.
        largest = be.precision(x.dtype).largest_square
        factor = factor / gain * math.sqrt(correction / (x.shape[-2] if weights is None else 1))
        z = z * be.cast(xp.where(factor < largest, factor, largest), x.dtype)
        self.z = z if weights is None else z * be.cast(xp.sqrt(weights), x.dtype)
        self.gain = gain[..., 0, :]
