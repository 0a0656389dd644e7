"""The centred matrix held whole, for stacks, gradients and traced code."""

import math
from typing import Any, NamedTuple

from anypca._at_zero import safe_inverse
from anypca._backends import HOST, Array, Backend
from anypca._options import Options
from anypca._accuracy import FARTHEST_GRAINS
from anypca._data.faults import power_of_two, refuse_bad_cells, refuse_empty_columns
from anypca._data.inputs import refuse_non_matrix
from anypca._data.weights import checked_weights, count_of, refuse_too_few
from anypca._centring.statistics import Count


class Stack(NamedTuple):
    """Constant matrices of shape (..., n, d), where it is fastest to compute on them."""

    be: Backend
    data: Array
    #: Each row's share of the weight, shape (n, 1).
    shares: Array | None
    size: Count
    traced: bool
    grain: float
    #: The place of the first matrix in a larger stack.
    first: int = 0

    @classmethod
    def of(cls, home: Backend, x: Array, weights: Any) -> "Stack":
        refuse_non_matrix(x.shape[-2:])
        traced, grain, be, x = home.is_traced(x), home.grain(x.dtype), home, home.detach(x)
        if not home.is_plain:  # NumPy cannot view bfloat16, so the cast comes first.
            x = home.cast(x, home.working_dtype(x.dtype))
            view = home.host_view(x)
            be, x = (home, x) if view is None else (HOST, view)
        owner = HOST if traced else be  # Under a trace, weights are host constants.
        weights = checked_weights(owner, weights, x.shape[-2])
        size = count_of(owner, weights, x.shape[-2])
        refuse_too_few(size)
        shares = None if weights is None else be.adopt(weights / size.weight, owner)[:, None]
        return cls(be, x, shares, size, traced, grain)

    @property
    def cells(self) -> int:
        return math.prod(self.data.shape)

    def pieces(self) -> tuple[list["Stack"], int]:
        """Split along one axis, for the threads and to bound the memory of the copies."""
        be, shape = self.be, self.data.shape
        threads = be.workers() if self.cells * min(shape[-2:]) > 20 * be.costs.call else 1
        parts = threads * math.ceil(16 * self.cells / be.block_budget)
        axis = next((axis for axis, size in enumerate(shape[:-2]) if size > 1), None)
        if axis is None or parts < 2:
            return [self], 0
        step, inner = -(-shape[axis] // parts), math.prod(shape[axis + 1 : -2])

        def piece(start: int) -> Stack:
            place = (*[slice(None)] * axis, slice(start, min(start + step, shape[axis])), ...)
            return self._replace(data=self.data[place], first=self.first + start * inner)

        return [piece(start) for start in range(0, shape[axis], step)], axis


class Whole:
    """Z of shape (..., n, d), whose singular values times `gain` are standard deviations."""

    centred: Array
    mean: Array
    std: Array

    def __init__(self, stack: Stack, options: Options, for_gradient: bool = False) -> None:
        be, xp = stack.be, stack.be.xp
        self.be, self.stack, self.options, self.for_gradient = be, stack, options, for_gradient
        self.dtype = be.working_dtype(stack.data.dtype)
        # Traced code may be out of the reach of `guard`, but nothing lowers float64.
        x = be.cast(stack.data, be.wide if stack.traced or not be.float32_is_exact else self.dtype)
        self.seen = None if options.missing == "raise" else ~xp.isnan(x)
        if stack.shares is not None:
            counted = xp.broadcast_to(stack.shares > 0, x.shape)
            self.seen = counted if self.seen is None else self.seen & counted
        self.present: Any = 1.0
        if self.seen is None and not stack.traced and self._centred_quickly(x):
            unit = xp.ones_like(self.std)
        else:
            if not stack.traced:
                self._refuse_bad_cells(x if stack.shares is None else xp.where(counted, x, 0.0))
            unit = self._centre_carefully(x)
        if options.scale:
            self._drop_rounding()
        self._normalise(unit)

    def _drop_rounding(self) -> None:
        """Make the columns constant that vary by a few units in their last place."""
        be, xp, reach = self.be, self.be.xp, self.stack.grain * self.be.xp.abs(self.mean)
        constant = (self.std > 0) & (self.std <= reach)
        if self.stack.traced or not be.all(~constant):
            farthest = xp.max(xp.abs(self.centred), axis=-2, keepdims=True)
            constant = constant & (farthest <= FARTHEST_GRAINS * reach)
            self.std = xp.where(constant, 0.0, self.std)
            self.centred = xp.where(constant, 0.0, self.centred)

    def _average(self, cells: Array) -> Array:
        be, shares = self.be, self.stack.shares

        def total(rows: Array) -> Array:
            return be.xp.sum(rows, axis=-2, keepdims=True, dtype=be.wide)

        if shares is None:
            return be.in_runs(total, cells) / cells.shape[-2]
        return be.in_runs(total, cells * shares)

    def _centred_quickly(self, x: Array) -> bool:
        """Centre in few passes. Tell whether the sums show that no care was needed."""
        be, xp, rows = self.be, self.be.xp, x.shape[-2]
        # Starting from a row makes a constant column exactly 0.
        anchor, sample = x[..., :1, :], x[..., :: max(1, rows // 16), :]
        origin = anchor + xp.mean(sample - anchor, axis=-2, keepdims=True)
        self.centred = be.shifted(x, origin)
        offset = be.column_sums(be.full((rows,), 1 / rows, x.dtype), self.centred)
        self.centred -= be.cast(offset, x.dtype)
        squares, limits = be.column_squares(self.centred), be.precision(x.dtype)
        self.mean = be.cast(origin, be.wide) + offset
        self.std = xp.sqrt(squares / self.stack.size.dof)
        # A column far under the largest matters only if it is scaled up.
        level = squares if self.options.scale else xp.max(squares, axis=-1, keepdims=True)
        near = rows * offset * offset <= 4 * squares + limits.smallest_square
        safe = (squares <= limits.largest_square) & (level >= limits.smallest_square) & near
        return be.all(safe)

    def _centre_carefully(self, x: Array) -> Array:
        """Centre at any magnitude, with no step that depends on a value. Return the units."""
        be, xp, seen, size = self.be, self.be.xp, self.seen, self.stack.size

        def observed(cells: Array, otherwise: float = 0.0) -> Array:
            return cells if seen is None else xp.where(seen, cells, otherwise)

        low = xp.min(observed(x, math.inf), axis=-2, keepdims=True)
        high = xp.max(observed(x, -math.inf), axis=-2, keepdims=True)
        unit = power_of_two(be, xp.maximum(-low, high), be.precision(x.dtype).max_exponent)
        z = observed(x) / unit
        if seen is not None:
            self.present = self._average(be.cast(seen, x.dtype))
        # Kept within the column's range, the origin of a constant column is exactly its value.
        origin = be.cast(self._average(z) / self.present, x.dtype)
        origin = xp.minimum(xp.maximum(origin, low / unit), high / unit)
        z = observed(z - origin)
        offset = self._average(z) / self.present
        self.centred = z = observed(z - be.cast(offset, x.dtype))
        self.mean = origin + offset
        self.std = xp.sqrt(self._average(z * z) * (size.weight / size.dof))
        return be.cast(unit, be.wide)

    def _normalise(self, unit: Array) -> None:
        be, xp, options, (_, _, shares, size, *_) = self.be, self.be.xp, self.options, self.stack
        z, sizes, factor = self.centred, self.std, unit
        if not options.center:
            z, sizes = z + be.cast(self.mean, z.dtype), sizes + xp.abs(self.mean)
        if options.scale:
            factor = xp.where(self.std > 0, safe_inverse(xp, self.std), unit)
        gain = xp.max(sizes * factor, axis=-1, keepdims=True)
        self.gain, self.unit = xp.where(gain > 0, gain, 1.0), unit
        self.factor = (
            factor / self.gain * math.sqrt((1 if shares is None else size.weight) / size.dof)
        )
        if self.for_gradient:
            self.z = z * capped(be, self.factor, z.dtype)
        else:  # Only the derivative rule reads `centred` again.
            z *= capped(be, self.factor, z.dtype)
            self.z = z
        if shares is not None:
            self.z *= be.cast(xp.sqrt(shares), z.dtype)
        if self.stack.traced:  # A bad cell cannot be refused, so its NaN goes around the solver.
            bad = ~xp.all(xp.isfinite(self.std), axis=-1, keepdims=True)
            self.z, self.gain = xp.where(bad, 0.0, self.z), xp.where(bad, math.nan, self.gain)

    def z_as(self, dtype: Any) -> Array:
        z = self.be.cast(self.z, dtype)
        if dtype != self.z.dtype and self.seen is None and self.options.center:
            z -= self._average(z)  # What a float32 mean left over would look like a component.
        return z

    def _refuse_bad_cells(self, x: Array) -> None:
        be, xp, gaps = self.be, self.be.xp, self.options.missing != "raise"
        stack = xp.reshape(x, (-1, *x.shape[-2:]))
        bad = xp.any(xp.isinf(stack) if gaps else ~xp.isfinite(stack), axis=1)
        if self.seen is not None:
            bad = bad | xp.reshape(~xp.any(self.seen, axis=-2), bad.shape)
        if not bool(xp.any(bad)):
            return
        index = int(xp.nonzero(xp.any(bad, axis=1))[0][0])
        try:
            refuse_bad_cells(be, stack[index, ...], gaps)
            refuse_empty_columns(be, bad[index, ...], None)
        except ValueError as error:
            place = f"In matrix {self.stack.first + index} of the stack: " if x.ndim > 2 else ""
            raise ValueError(f"{place}{error}") from None


def capped(be: Backend, factor: Array, dtype: Any) -> Array:
    """Cap a factor that is out of range, which it can be where it has only zeros to multiply."""
    largest = float(be.xp.finfo(dtype).max)
    return be.cast(be.xp.where(factor < largest, factor, largest), dtype)
