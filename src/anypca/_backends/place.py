"""An array library on a device: its dtypes, and short ways to make and read arrays there."""

from typing import Any

import array_api_extra as xpx

from anypca._accuracy import DOUBLE, SINGLE, Precision
from anypca._backends.types import Array, DType, Namespace


class Place:
    """Each method is a spelling of standard calls. `Backend` adds the primitives."""

    #: Whether arrays are bare host memory with no graph: free to read, and fit for tables.
    is_plain = False
    is_mutable = True

    def __init__(self, name: str, xp: Any, device: Any, has_float64: bool) -> None:
        self.name = name
        self.xp: Namespace = xp
        self.device = device
        self.wide: DType = xp.float64 if has_float64 else xp.float32

    def __str__(self) -> str:
        return f"{self.name} on {self.device}"

    def same_place(self, other: "Place") -> bool:
        """Tell whether arrays of the two can meet. A traced array has no device yet."""
        unplaced = self.device is None or other.device is None
        return self.name == other.name and (unplaced or bool(self.device == other.device))

    def precision(self, dtype: DType) -> Precision:
        return SINGLE if dtype == self.xp.float32 else DOUBLE

    def float_of(self, narrow: bool) -> DType:
        return self.xp.float32 if narrow else self.wide

    def is_floating(self, dtype: DType) -> bool:
        return bool(self.xp.isdtype(dtype, "real floating"))

    def is_real(self, dtype: DType) -> bool:
        return self.is_floating(dtype) or bool(self.xp.isdtype(dtype, ("integral", "bool")))

    def finfo(self, dtype: DType) -> Any:
        return self.xp.finfo(dtype)

    def working_dtype(self, dtype: DType) -> DType:
        """Return the dtype of a model fitted on data of `dtype`."""
        narrow = self.is_floating(dtype) and self.finfo(dtype).bits <= 32
        return self.float_of(narrow)

    def gives_float32(self, dtype: DType) -> bool:
        """Tell whether data of `dtype` gives a float32 model."""
        return bool(self.working_dtype(dtype) == self.xp.float32)

    def grain(self, dtype: DType) -> float:
        """Return the spread, beside its mean, up to which a column of `dtype` is only rounding."""
        if not self.is_floating(dtype):
            return 0.0
        # Half precision has so few digits that a few units in the last place can be data.
        eps = float(self.finfo(dtype).eps)
        return eps if eps > SINGLE.eps else 3 * max(eps, self.precision(self.wide).eps)

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self.device)

    def written(self, x: Array, index: Any, values: Array) -> Array:
        """Return `x` with ``x[index] = values``, in place where arrays are mutable."""
        if not self.is_mutable:
            x = xpx.at(x, index).set(values, xp=self.xp)
        else:
            x[index] = values
        return x

    def accumulate(self, total: Array | None, term: Array) -> Array:
        """Add a freshly made `term` to a running sum, in place and in the widest float."""
        if total is None:
            return self.cast(term, self.wide)
        total += term
        return total

    def diagonal(self, matrix: Array) -> Array:
        """Return a copy of the diagonal."""
        return self.xp.linalg.diagonal(matrix) * 1

    def total(self, x: Array) -> float:
        return float(self.xp.sum(x))

    def all(self, flags: Array) -> bool:
        return bool(self.xp.all(flags))


def as_row(vector: Array) -> Array:
    """Shape one vector for each matrix so that it broadcasts over that matrix's rows."""
    return vector if vector.ndim == 1 else vector[..., None, :]
