"""NumPy, with SciPy's BLAS and LAPACK where they measure faster."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from anypca._backends.base import MB, Array, Backend, CrossSum, DType, R, T
from anypca._backends.cpu.lapack import leading_eigh
from anypca._backends.cpu.subspace import leading_of_stack
from anypca._backends.cpu.threads import CORES
from anypca._backends.cpu.tiles import MAX_THIN, UNPACKED_KERNELS, UNPACKED_WORK, tiled_product
from anypca._accuracy import RUN

#: Below this, BLAS wakes no threads, so the thread limit need not be taken.
_THREADED_CELLS = 2**10
#: From this many cells on, a shortcut gains more than it costs to set up.
_MANY_CELLS = 2**14
#: From this width on, LAPACK gains from threads, and a temporary square matrix is worth avoiding.
_LARGE_WIDTH = 700
_PANEL = 256
#: The rows in one cross product. BLAS cuts them into runs of a few hundred itself.
_BLAS_RUN = 2**16
#: The cells in one call on a whole array, as Ctrl-C waits for its end.
_SLAB = 2**24
#: Multiplications that make a thread worth waking for one product.
_WORK_PER_SHARE = 5 * 10**6


class InPlaceCrossSum(CrossSum):
    """Sums one triangle in place. SciPy's syrk holds the GIL, so pool threads use NumPy's."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.triangle: Array = None
        self.rows = 0

    def add(self, block: Array) -> None:
        if CORES.sharing or block.shape[1] < _LARGE_WIDTH:
            return self.add_product(block.T @ block)
        syrk = scipy.linalg.get_blas_funcs("syrk", (block,))
        operand, trans = (block, 1) if block.flags.f_contiguous else (block.T, 0)
        into = {} if self.triangle is None else {"c": self.triangle, "beta": 1, "overwrite_c": 1}
        with self.backend.all_cores():
            self.triangle = syrk(1.0, operand, trans=trans, **into)
        self.rows += block.shape[0]
        if self.rows >= _BLAS_RUN and block.dtype == np.float32:
            self._flush()
        return None

    def _flush(self) -> None:
        lower, self.triangle, self.rows = self.triangle.T, None, 0
        for start in range(0, lower.shape[0], _PANEL):
            panel = slice(start, start + _PANEL)
            lower[:start, panel] = lower[panel, :start].T
            lower[panel, panel] += np.tril(lower[panel, panel], -1).T
        self.add_product(lower)

    def total(self) -> Array:
        if self.triangle is not None:
            self._flush()
        return self.sum


def _split(rows: Array, parts: int) -> list[Array]:
    length = max(1, rows.shape[0])
    step = -(-length // parts)
    return [rows[start : start + step] for start in range(0, length, step)]


def _in_slabs(write: Callable[[Array, Array], Any], x: Array, dtype: DType) -> Array:
    """Return a new array like `x`, filled by ``write(out, rows)`` for some rows at a time."""
    result, step = np.empty_like(x, dtype), max(1, _SLAB * x.shape[-2] // x.size)
    for start in range(0, x.shape[-2], step):
        CORES.stop_if_abandoned()
        write(result[..., start : start + step, :], x[..., start : start + step, :])
    return result


def _column_products(left: Array, right: Array) -> Array:
    return np.einsum("...ij,...ij->...j", left, right)[..., None, :]


@contextmanager
def _quiet_and_limited() -> Iterator[None]:
    with np.errstate(all="ignore"), CORES.claimed(holders=1):
        yield


class NumPyBackend(Backend):
    """NumPy arrays, and the host memory of other libraries."""

    best_block = 1 * MB
    is_plain = is_frozen = True

    def __init__(self) -> None:
        super().__init__("numpy", np, "cpu", has_float64=True)

    def is_floating(self, dtype: DType) -> bool:
        return np.dtype(dtype).kind == "f"

    def is_real(self, dtype: DType) -> bool:
        return dtype.kind in "fiub"

    def working_dtype(self, dtype: DType) -> DType:
        return np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64

    def cast(self, x: Array, dtype: DType) -> Array:
        if x.dtype == dtype or x.size <= _SLAB or x.ndim < 2:
            return x.astype(dtype, copy=False)
        return _in_slabs(functools.partial(np.copyto, casting="unsafe"), x, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array:
        result = np.empty(shape, dtype)
        result.fill(value)
        return result

    def from_numpy(self, x: Array) -> Array:
        return x

    def to_numpy(self, x: Array) -> Array:
        return x

    def freeze(self, x: Array) -> Array:
        # Unlike a flag, a buffer of bytes cannot be made writable again, nor be another's memory.
        x = np.asarray(x)
        if type(x.base) is bytes:
            return x
        return np.ndarray(x.shape, x.dtype, x.tobytes())

    def written(self, x: Array, index: Any, values: Array) -> Array:
        x[index] = values
        return x

    def guard(self, cells: int = 0) -> AbstractContextManager[Any]:
        return _quiet_and_limited() if cells > _THREADED_CELLS else np.errstate(all="ignore")

    def all_cores(self) -> AbstractContextManager[Any]:
        return nullcontext() if CORES.sharing else CORES.claimed(lifters=1)

    def one_core(self) -> AbstractContextManager[Any]:
        return CORES.as_one_share()

    def workers(self) -> int:
        return CORES.workers()

    def map(self, function: Callable[[T], R], shares: Sequence[T]) -> list[R]:
        return CORES.map(function, shares)

    def stop_if_abandoned(self) -> None:
        CORES.stop_if_abandoned()

    def shifted(self, block: Array, origin: Array) -> Array:
        if block.size > _SLAB and block.shape[:-2] == origin.shape[:-2] and block.ndim > 1:
            return _in_slabs(lambda out, rows: np.subtract(rows, origin, out), block, origin.dtype)
        if block.ndim == 2 and block.size > _MANY_CELLS and block.flags.c_contiguous:
            # NumPy's inner loop runs along a row, so short rows are laid end to end.
            repeats = math.gcd(block.shape[0], 64)
            if block.shape[1] < 512 and repeats > 1:
                joined = block.reshape(-1, repeats * block.shape[1])
                flat = np.subtract(joined, np.tile(origin, repeats), dtype=origin.dtype)
                return flat.reshape(block.shape)
        return np.subtract(block, origin, dtype=origin.dtype)

    # NumPy's wrappers of the next three take longer than the work does on small data.

    def all(self, flags: Array) -> bool:
        return bool(np.count_nonzero(flags) == flags.size)

    def take_along_rows(self, x: Array, indices: Array) -> Array:
        if x.ndim > 2:
            return super().take_along_rows(x, indices)
        return x[np.arange(len(x))[:, None], indices]

    def take_rows(self, x: Array, indices: Array) -> Array:
        return x[indices]  # `take` would first copy all of a strided array.

    def total(self, x: Array) -> float:
        return float(np.add.reduce(x, axis=None))

    def cross_sum(self) -> CrossSum:
        return InPlaceCrossSum(self)

    def add_outer(self, matrix: Array, left: Array, right: Array) -> Array:
        if matrix.size < _MANY_CELLS or not matrix.flags.c_contiguous:
            return super().add_outer(matrix, left, right)
        ger = scipy.linalg.get_blas_funcs("ger", (matrix,))
        return ger(1.0, right, left, a=matrix.T, overwrite_a=1).T

    def _cores_for(self, matrix: Array) -> AbstractContextManager[Any]:
        return self.all_cores() if min(matrix.shape[-2:]) >= _LARGE_WIDTH else nullcontext()

    def product(self, left: Array, right: Array) -> Array:
        dense = type(left) is type(right) is np.ndarray and left.ndim == right.ndim == 2
        if not dense or left.size * right.shape[1] <= UNPACKED_WORK:
            return left @ right
        thin = min(left.shape[0], right.shape[1])
        tiled = 1 < thin <= MAX_THIN and left.dtype == right.dtype
        multiply = tiled_product if tiled and CORES.kernels in UNPACKED_KERNELS else np.matmul
        workers = min(self.workers(), left.size * right.shape[1] // _WORK_PER_SHARE)
        if workers < 2:
            return multiply(left, right)
        # The longest side is shared out.
        if left.shape[0] >= max(right.shape):
            return np.vstack(self.map(lambda part: multiply(part, right), _split(left, workers)))
        if right.shape[1] >= right.shape[0]:
            parts = _split(right.T, workers)
            return np.hstack(self.map(lambda part: multiply(left, part.T), parts))
        pairs = list(zip(_split(left.T, workers), _split(right, workers), strict=True))
        return sum(self.map(lambda pair: multiply(pair[0].T, pair[1]), pairs))

    def column_sums(self, weights: Array, x: Array) -> Array:
        if CORES.sharing or x.shape[-1] < _LARGE_WIDTH:
            return super().column_sums(weights, x)
        # Threads woken for this would spin on while SciPy's multiply the next block.
        return self.in_runs(_column_products, weights[:, None], x)

    def column_squares(self, x: Array) -> Array:
        return self.in_runs(lambda rows: _column_products(rows, rows), x)

    def row_squares(self, x: Array) -> Array:
        return np.einsum("...j,...j->...", x, x)

    def cross(self, x: Array, other: Array | None = None) -> Array:
        if other is not None:
            return super().cross(x, other)
        step = min(_BLAS_RUN, max(8 * RUN, _SLAB // x.shape[-1]))
        if x.shape[-2] > step:
            parts = (self.cross(x[..., at : at + step, :]) for at in range(0, x.shape[-2], step))
            return functools.reduce(self.accumulate, parts, None)
        workers = min(self.workers(), x.size * x.shape[-1] // (2 * _WORK_PER_SHARE))
        if x.ndim > 2 or workers < 2 or x.shape[1] >= _LARGE_WIDTH:
            with self._cores_for(x):
                return x.mT @ x
        return sum(self.map(lambda part: part.T @ part, _split(x, workers)))

    def _over_stack(self, decompose: Callable[[Array], Any], stack: Array) -> tuple[Array, Array]:
        flat = stack.reshape(-1, *stack.shape[-2:])
        parts = self.map(decompose, _split(flat, self.workers()))
        values, vectors = (np.concatenate(column) for column in zip(*parts, strict=True))
        leading = stack.shape[:-2]
        return values.reshape(leading + values.shape[1:]), vectors.reshape(
            leading + vectors.shape[1:]
        )

    def top_eigh(self, matrix: Array, count: int) -> tuple[Array, Array]:
        if matrix.ndim > 2:
            precision = self.precision(matrix.dtype)
            return self._over_stack(lambda part: leading_of_stack(part, count, precision), matrix)
        with self._cores_for(matrix):
            values, vectors = leading_eigh(matrix, count)
        return values[..., ::-1], vectors.mT[..., ::-1, :].copy()

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        if matrix.ndim > 2:
            return self._over_stack(super().svd, matrix)
        with self._cores_for(matrix):
            return super().svd(matrix)

    def triangle(self, matrix: Array) -> Array:
        with self._cores_for(matrix):
            return np.linalg.qr(matrix, mode="r")

    def inverse_stack(self, stack: Array) -> Array:
        if stack.shape[-1] > 12:
            return super().inverse_stack(stack)
        # Gauss-Jordan on the whole stack at once: LAPACK's cost per call dwarfs such matrices.
        work = np.moveaxis(stack, 0, -1).copy()
        for pivot in range(work.shape[0]):
            column = work[:, pivot].copy()
            work[:, pivot], work[pivot, pivot] = 0, 1
            row = work[pivot] / column[pivot]
            work -= column[:, None] * row
            work[pivot] = row
        return np.moveaxis(work, -1, 0)

    def inverse_cholesky(self, matrix: Array) -> Array | None:
        potrf, trtri = scipy.linalg.get_lapack_funcs(("potrf", "trtri"), (matrix,))
        lower, failed = potrf(matrix, lower=1)
        return None if failed else trtri(lower, lower=1)[0]

    def csr(self, values: Array, columns: Array, starts: Array, width: int) -> Any:
        empty = scipy.sparse.csr_array((starts.shape[0] - 1, width), dtype=values.dtype)
        return _holding(empty, values, columns, starts.astype(columns.dtype))

    def sparse_transpose(self, matrix: Any) -> Any:
        empty = scipy.sparse.csc_array(matrix.shape[::-1], dtype=matrix.dtype)
        return _holding(empty, matrix.data, matrix.indices, matrix.indptr)


def _holding(matrix: Any, values: Array, indices: Array, starts: Array) -> Any:
    # SciPy's constructors would copy arrays that are slices of larger ones.
    matrix.data, matrix.indices, matrix.indptr = values, indices, starts
    return matrix


HOST = NumPyBackend()
