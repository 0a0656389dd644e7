"""The standard version of every primitive, written on the array API."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias, TypeVar

import array_api_compat
import array_api_extra as xpx
import numpy as np

from anypca._accuracy import DOUBLE, RUN, SINGLE, Precision

Array: TypeAlias = Any
DType: TypeAlias = Any
Pullback: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], Array]
T = TypeVar("T")
R = TypeVar("R")

MB = 2**20
#: A library's own product is trusted with sums this long. Solvers measure what that costs.
_LONGEST_PRODUCT = 8 * RUN


class Costs(NamedTuple):
    """A device's overheads, in the operations that a large product does in the same time."""

    call: float  #: one small array operation
    stream: float  #: reading one cell from memory
    eigen: float  #: per entry of a matrix, on top of the cubic work of its decomposition


CPU_COSTS = Costs(call=2e5, stream=60, eigen=4000)
GPU_COSTS = Costs(call=5e8, stream=80, eigen=1e6)


class CrossSum:
    """A running sum of ``block.T @ block``, kept in the widest float."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self.sum: Array = None

    def add(self, block: Array) -> None:
        self.add_product(self.backend.cross(block))

    def add_product(self, product: Array) -> None:
        self.sum = self.backend.accumulate(self.sum, product)

    def add_panel(self, rows: slice, product: Array) -> None:
        if self.sum is None:
            self.sum = self.backend.full((product.shape[1],) * 2, 0.0, self.backend.wide)
        self.sum[rows, :] += product

    def total(self) -> Array:
        return self.sum


class Backend:
    """One array library on one device."""

    #: Memory for the blocks in flight, and the size at which a block is cheapest to work on.
    block_budget = 32 * MB
    best_block = 32 * MB
    costs = CPU_COSTS
    #: False where float32 products are rounded to fewer bits and `guard` cannot stop it.
    float32_is_exact = True
    #: From this share of filled cells on, a sparse cross product is formed from dense runs.
    dense_product_fill = 0.025
    #: Whether arrays are bare host memory with no graph, which can be put in tables.
    is_plain = False
    #: Whether `freeze` holds, so that what is derived from its results may be kept.
    is_frozen = False

    def __init__(self, name: str, xp: Any, device: Any, has_float64: bool) -> None:
        self.name = name
        self.xp = xp
        self.device = device
        self.wide: DType = xp.float64 if has_float64 else xp.float32

    def __reduce__(self) -> tuple[Any, ...]:
        # A namespace cannot be pickled, but an array names its backend.
        from anypca._backends import backend_of

        return backend_of, (self.full((0,), 0.0, self.xp.float32),)

    def __str__(self) -> str:
        return f"{self.name} on {self.device}"

    def same_place(self, other: "Backend") -> bool:
        """Tell whether arrays of the two can meet. A traced array has no device yet."""
        unplaced = self.device is None or other.device is None
        return self.name == other.name and (unplaced or bool(self.device == other.device))

    def use_gpu_tuning(self) -> None:
        self.block_budget = self.best_block = 256 * MB
        self.dense_product_fill = 0.0  # cuSPARSE's product of large matrices can fail silently.
        self.costs = GPU_COSTS

    # Types

    def precision(self, dtype: DType) -> Precision:
        return SINGLE if dtype == self.xp.float32 else DOUBLE

    def is_floating(self, dtype: DType) -> bool:
        return bool(self.xp.isdtype(dtype, "real floating"))

    def is_real(self, dtype: DType) -> bool:
        return self.is_floating(dtype) or bool(self.xp.isdtype(dtype, ("integral", "bool")))

    def working_dtype(self, dtype: DType) -> DType:
        """Return the dtype of a model fitted on data of `dtype`."""
        narrow = self.is_floating(dtype) and self.xp.finfo(dtype).bits <= 32
        return self.xp.float32 if narrow else self.wide

    def is_single(self, dtype: DType) -> bool:
        """Tell whether data of `dtype` gives a float32 model."""
        return bool(self.working_dtype(dtype) == self.xp.float32)

    def grain(self, dtype: DType) -> float:
        """Return the spread, beside its mean, up to which a column of `dtype` is only rounding."""
        if not self.is_floating(dtype):
            return 0.0
        # Half precision has so few digits that a few units in the last place can be data.
        eps = float(self.xp.finfo(dtype).eps)
        return eps if eps > SINGLE.eps else 3 * max(eps, self.precision(self.wide).eps)

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    # Making and moving arrays

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self.device)

    def random(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
        """Draw on the host, so that a seed means the same in every library."""
        return self.cast(self.from_numpy(rng.standard_normal(shape, dtype=np.float32)), dtype)

    def from_numpy(self, x: Array) -> Array:
        narrow = self.wide == self.xp.float32 and x.dtype == np.float64
        return self.xp.asarray(x.astype(np.float32) if narrow else x, device=self.device)

    def to_numpy(self, x: Array) -> Array:
        return np.from_dlpack(x, device="cpu")

    def adopt(self, x: Array, owner: "Backend") -> Array:
        """Bring an array of any library and device here."""
        if owner.name != self.name:
            return self.from_numpy(owner.to_numpy(x))
        if self.same_place(owner):
            return x
        narrow = self.wide == self.xp.float32 and x.dtype == owner.wide
        return self.move(owner.cast(x, self.wide) if narrow else x)

    def move(self, x: Array) -> Array:
        return array_api_compat.to_device(x, self.device)

    def host_view(self, x: Array) -> Array | None:
        """Return the same memory as NumPy sees it, where NumPy's BLAS is the faster one."""
        return None

    def freeze(self, x: Array) -> Array:
        """Return an array that nothing can change, where the library has such."""
        return x

    def writable(self, shape: tuple[int, ...], dtype: DType) -> Array | None:
        """Return an empty array, or None where arrays cannot be written to."""
        return self.xp.empty(shape, dtype=dtype, device=self.device)

    def written(self, x: Array, index: Any, values: Array) -> Array:
        """Return `x` with ``x[index] = values``, in place where arrays are mutable."""
        return xpx.at(x, index).set(values, copy=None, xp=self.xp)

    # Running

    def guard(self, cells: int = 0) -> AbstractContextManager[Any]:
        """Select the device and full precision for work on about this many cells."""
        return np.errstate(all="ignore")  # Overflow and NaN are found afterwards, in the sums.

    def all_cores(self) -> AbstractContextManager[Any]:
        """Let one large call inside `guard` use every core."""
        return nullcontext()

    def one_core(self) -> AbstractContextManager[Any]:
        """Start no threads, because the caller is one task among many."""
        return nullcontext()

    def workers(self) -> int:
        return 1

    def map(self, function: Callable[[T], R], shares: Sequence[T]) -> list[R]:
        return [function(share) for share in shares]

    def stop_if_abandoned(self) -> None:
        """Raise in a share of `map` whose result is no longer wanted."""

    # Tracing and gradients

    def is_traced(self, x: Array) -> bool:
        """Tell whether the values of `x` cannot be read."""
        return False

    def tracks_gradient(self, x: Array) -> bool:
        return False

    def has_graph(self, x: Array) -> bool:
        """Tell whether `x` came from a computation with gradients, even if those are off now."""
        return False

    def detach(self, x: Array) -> Array:
        return x

    def with_gradient(
        self, arrays: Sequence[Array], x: Array, pullback: Pullback, constants: Sequence[Array]
    ) -> Sequence[Array]:
        """Return `arrays` as functions of `x`, which has ``pullback(constants, their gradients)``.

        A second derivative through them raises.
        """
        return arrays

    def register_container(self, cls: type, arrays: Sequence[str], facts: Sequence[str]) -> None:
        """Let a dataclass pass through the library's function transforms."""

    # Arithmetic

    def accumulate(self, total: Array | None, term: Array) -> Array:
        """Add a freshly made `term` to a running sum, in place and in the widest float."""
        if total is None:
            return self.cast(term, self.wide)
        total += term
        return total

    def shifted(self, block: Array, origin: Array) -> Array:
        """Return ``block - origin`` as a new array of the dtype of `origin`."""
        return self.cast(block, origin.dtype) - origin

    def product(self, left: Array, right: Array) -> Array:
        """Return ``left @ right``, for operands that may be large and a result that is thin."""
        dense = type(left) is type(right) and left.ndim == right.ndim == 2
        if not dense or left.shape[1] <= _LONGEST_PRODUCT:
            return left @ right
        return self.cast(self.cross(left.T, right), right.dtype)

    def in_runs(self, reduce: Callable[..., Array], *arrays: Array) -> Array:
        """Apply a sum over rows to `RUN` of them at a time, and add up in the widest float.

        The arrays have shape (..., n, any), and `reduce` must leave (..., 1, any).
        """
        xp, rows = self.xp, arrays[0].shape[-2]
        if rows <= RUN:
            return self.cast(reduce(*arrays), self.wide)
        whole = rows - rows % RUN
        runs = (
            xp.reshape(x[..., :whole, :], (*x.shape[:-2], whole // RUN, RUN, x.shape[-1]))
            for x in arrays
        )
        total = xp.sum(reduce(*runs), axis=-3, dtype=self.wide)
        return total if whole == rows else total + reduce(*(x[..., whole:, :] for x in arrays))

    def column_sums(self, weights: Array, x: Array) -> Array:
        """Return the sums over the rows, each times its weight, of shape (..., 1, d)."""
        return self.in_runs(lambda shares, rows: shares.mT @ rows, weights[:, None], x)

    def column_squares(self, x: Array) -> Array:
        """Return the sums of squares over the rows, of shape (..., 1, d)."""
        return self.in_runs(lambda rows: self.xp.sum(rows * rows, axis=-2, keepdims=True), x)

    def row_squares(self, x: Array) -> Array:
        return self.xp.sum(x * x, axis=-1)

    def cross(self, x: Array, other: Array | None = None) -> Array:
        """Return ``x.mT @ x``, or ``x.mT @ other``. Long sums come in the widest float."""
        xp, y, (*leading, rows, _) = self.xp, x if other is None else other, x.shape
        width = min(x.shape[-1], y.shape[-1])
        if rows <= RUN:
            return x.mT @ y
        # Short runs are multiplied as stacks, whose products are no larger than `x`.
        run, total = min(max(width, RUN // 4), RUN), None
        whole, step = rows - rows % run, run * max(1, rows // width)
        for start in range(0, whole, step):
            stop = min(start + step, whole)
            left, right = (
                xp.reshape(
                    z[..., start:stop, :], (*leading, (stop - start) // run, run, z.shape[-1])
                )
                for z in (x, y)
            )
            total = self.accumulate(total, xp.sum(left.mT @ right, axis=-3, dtype=self.wide))
        if whole == rows:
            return total
        return self.accumulate(total, x[..., whole:, :].mT @ y[..., whole:, :])

    def total(self, x: Array) -> float:
        return float(self.xp.sum(self.detach(x)))

    def all(self, flags: Array) -> bool:
        return bool(self.xp.all(flags))

    def take_along_rows(self, x: Array, indices: Array) -> Array:
        """Return one entry of each row, given `indices` of shape (..., 1)."""
        return self.xp.take_along_axis(x, indices, axis=-1)

    def take_rows(self, x: Array, indices: Array) -> Array:
        return self.xp.take(x, indices, axis=0)

    def diagonal(self, matrix: Array) -> Array:
        """Return a copy of the diagonal."""
        return self.xp.linalg.diagonal(matrix) * 1

    def cross_sum(self) -> CrossSum:
        return CrossSum(self)

    def add_outer(self, matrix: Array, left: Array, right: Array) -> Array:
        matrix += left[:, None] * right
        return matrix

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        """Return ascending eigenvalues and eigenvectors as columns."""
        values, vectors = self.xp.linalg.eigh(matrix)
        return values, vectors

    def top_eigh(self, matrix: Array, count: int) -> tuple[Array, Array]:
        """Return at least `count` top eigenvalues, descending, and their vectors as rows."""
        values, vectors = self.eigh(matrix)
        return self.xp.flip(values, axis=-1), self.xp.flip(vectors.mT, axis=-2)

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        """Return the singular values and the right singular vectors as rows."""
        _, values, rows = self.xp.linalg.svd(matrix, full_matrices=False)
        return values, rows

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        q, r = self.xp.linalg.qr(matrix)
        return q, r

    def triangle(self, matrix: Array) -> Array:
        """Return R of the QR factorisation."""
        return self.qr(matrix)[1]

    def inverse_stack(self, stack: Array) -> Array:
        """Invert many small positive definite matrices."""
        return self.xp.linalg.inv(stack)

    def inverse_cholesky(self, matrix: Array) -> Array | None:
        """Return the inverse of the lower Cholesky factor; None or NaN if there is none."""
        try:
            return self.xp.linalg.inv(self.xp.linalg.cholesky(matrix))
        except np.linalg.LinAlgError:
            return None

    # Sparse matrices, as SciPy and CuPy spell them

    def csr_parts(self, matrix: Any) -> tuple[Array, Array, Array]:
        """Return values, columns and row starts, without duplicates or a change to `matrix`."""
        matrix = matrix.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix.data, matrix.indices, matrix.indptr

    def csr(self, values: Array, columns: Array, starts: Array, width: int) -> Any:
        raise TypeError(f"{self.name} has no sparse matrices; use SciPy, torch or CuPy ones.")

    def sparse_transpose(self, matrix: Any) -> Any:
        return matrix.T

    def densify(self, matrix: Any) -> Array:
        return matrix.toarray()
