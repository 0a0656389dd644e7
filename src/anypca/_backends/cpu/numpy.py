"""NumPy, with SciPy's BLAS and LAPACK where they measure faster."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from anypca._backends.base import Backend
from anypca._backends.costs import LARGE_WIDTH, MB
from anypca._backends.cpu.lapack import leading_eigh
from anypca._backends.cpu.lean import LEAN_NUMPY
from anypca._backends.cpu.threads import CORES
from anypca._backends.cpu.tiles import MAX_THIN, UNPACKED_KERNELS, UNPACKED_WORK, tiled_product
from anypca._backends.cross_sum import CrossSum
from anypca._backends.place import as_row
from anypca._backends.sparse import SparseFormat
from anypca._backends.types import DType, Native

#: Below this, BLAS wakes no threads, so the thread limit need not be taken.
_THREADED_CELLS = 2**10
#: From this many cells on, a shortcut gains more than it costs to set up.
_MANY_CELLS = 2**14
#: The same for an outer product that BLAS adds in place.
_GER_CELLS = 2**11
#: The columns of a triangle that are mirrored at once, so that they stay in the cache.
_PANEL = 256
_AS_IT_IS = nullcontext()
#: The rows in one cross product. BLAS cuts them into runs of a few hundred itself.
_BLAS_RUN = 2**16
#: Multiplications that make a thread worth waking for one product.
_WORK_PER_SHARE = 5 * 10**6


class InPlaceCrossSum(CrossSum):
    """Sums one triangle in place. SciPy's syrk holds the GIL, so pool threads use NumPy's."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.triangle: Native = None
        self.rows = 0

    def add(self, block: Native) -> None:
        if CORES.sharing or block.ndim > 2 or block.shape[1] < LARGE_WIDTH:
            return self.add_product(block.mT @ block)
        syrk = scipy.linalg.get_blas_funcs("syrk", (block,))
        operand, trans = (block, 1) if block.flags.f_contiguous else (block.T, 0)
        into = {} if self.triangle is None else {"c": self.triangle, "beta": 1, "overwrite_c": 1}
        with CORES.all_cores():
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

    def total(self) -> Native:
        if self.triangle is not None:
            self._flush()
        return self.sum


@functools.cache
def _halves() -> Native:
    """Return every float16 as a float32, in the order of their bits."""
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _split(rows: Native, parts: int) -> list[Native]:
    length = max(1, rows.shape[0])
    step = -(-length // parts)
    return [rows[start : start + step] for start in range(0, length, step)]


@functools.lru_cache(maxsize=64)
def _blank(kind: Any, shape: tuple[int, int]) -> Any:
    """Return a matrix without arrays. Making one takes longer than a small product."""
    matrix = kind(shape)
    matrix.indptr = None
    return matrix


class SciPyFormat(SparseFormat):
    """SciPy's constructors would copy arrays that are slices of larger ones, so they get none."""

    def matrix(self, values: Native, columns: Native, starts: Native, width: int) -> Any:
        empty = copy.copy(_blank(scipy.sparse.csr_array, (starts.shape[0] - 1, width)))
        empty.data, empty.indices, empty.indptr = values, columns, starts.astype(columns.dtype)
        return empty

    def transpose(self, matrix: Any) -> Any:
        empty = copy.copy(_blank(scipy.sparse.csc_array, matrix.shape[::-1]))
        empty.data, empty.indices, empty.indptr = matrix.data, matrix.indices, matrix.indptr
        return empty


@contextmanager
def _quiet_and_limited(cap: int | None) -> Iterator[None]:
    with np.errstate(all="ignore"), CORES.claimed(cap):
        yield


class NumPyBackend(Backend):
    """NumPy arrays, and the host memory of other libraries."""

    best_block = 1 * MB
    threads, sparse = CORES, SciPyFormat()
    is_plain = is_frozen = True

    def __init__(self) -> None:
        super().__init__("numpy", LEAN_NUMPY, "cpu", has_float64=True)
        self.grain = functools.cache(self.grain)  # type: ignore[method-assign]

    def is_floating(self, dtype: DType) -> bool:
        return bool(dtype.kind == "f")

    def is_real(self, dtype: DType) -> bool:
        return dtype.kind in "fiub"

    def working_dtype(self, dtype: DType) -> DType:
        return self.xp.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else self.wide

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Native:
        result = np.empty(shape, dtype)
        result.fill(value)
        return result

    def from_numpy(self, x: Native) -> Native:
        return x

    def to_numpy(self, x: Native) -> Native:
        return x

    def copy(self, x: Native, into: Native) -> None:
        """Copy a large array on all cores: one alone cannot feed a GPU's link."""
        pairs = list(zip(_split(into, CORES.workers()), _split(x, CORES.workers()), strict=True))
        CORES.map(lambda pair: np.copyto(*pair), pairs)

    def freeze(self, x: Native) -> Native:
        # Unlike a flag, a buffer of bytes cannot be made writable again, nor be another's memory.
        x = np.asarray(x)
        return x if type(x.base) is bytes else np.ndarray(x.shape, x.dtype, x.tobytes())

    def guard(self, cells: int = 0, caller: Backend | None = None) -> AbstractContextManager[Any]:
        if cells <= _THREADED_CELLS:
            return np.errstate(all="ignore")
        return _quiet_and_limited(caller.thread_cap() if caller else None)

    def shifted(self, block: Native, origin: Native) -> Native:
        if block.dtype == np.float16:
            block = self.cast(block, self.xp.float32)
        if (
            block.ndim == origin.ndim + 1 == 2
            and block.size > _MANY_CELLS
            and block.flags.c_contiguous
        ):
            # NumPy's inner loop runs along a row, so short rows are laid end to end.
            repeats = math.gcd(block.shape[0], 64)
            if block.shape[1] < 512 and repeats > 1:
                joined = block.reshape(-1, repeats * block.shape[1])
                flat = np.subtract(joined, np.tile(origin, repeats), dtype=origin.dtype)
                return flat.reshape(block.shape)
        return self.xp.subtract(block, as_row(origin), dtype=origin.dtype)

    def without_nan(self, x: Native) -> Native:
        above = np.fmax(x, 0)  # A choice for each cell would be four times slower.
        above += np.fmin(x, 0)
        return above

    def cast(self, x: Native, dtype: DType) -> Native:
        if x.dtype == dtype:
            return x
        if x.size > _MANY_CELLS and (x.dtype, dtype) == (np.float16, np.float32):
            return _halves().take(x.view(np.uint16), mode="wrap")  # Twice as fast as converting.
        return x.astype(dtype)

    def dots(self, left: Native, right: Native, axis: int) -> Native:
        return np.einsum("...j,...j->..." if axis == -1 else "...ij,...ij->...j", left, right)

    def column_means(self, x: Native) -> Native:
        return self.full(x.shape[-2:-1], 1 / x.shape[-2], x.dtype) @ x

    def weighted_sums(self, weights: Native, x: Native) -> Native:
        # Threads woken for a product would spin on while SciPy's multiply the next block.
        by_blas = CORES.sharing or x.shape[-1] < LARGE_WIDTH
        return super().weighted_sums(weights, x) if by_blas else self.dots(weights, x, -2)

    def cross_sum(self) -> CrossSum:
        return InPlaceCrossSum(self)

    def add_outer(self, matrix: Native, left: Native, right: Native) -> Native:
        if matrix.size < _GER_CELLS or matrix.ndim > 2 or not matrix.flags.forc:
            return super().add_outer(matrix, left, right)
        if not matrix.flags.f_contiguous:
            return self.add_outer(matrix.T, right, left).T
        ger = scipy.linalg.get_blas_funcs("ger", (matrix,))
        return ger(1.0, left, right, a=matrix, overwrite_a=1)

    def _cores_for(self, matrix: Native) -> AbstractContextManager[Any]:
        return CORES.all_cores() if min(matrix.shape[-2:]) >= LARGE_WIDTH else _AS_IT_IS

    def product(self, left: Native, right: Native) -> Native:
        dense = type(left) is type(right) is np.ndarray and left.ndim == right.ndim == 2
        if not dense or left.size * right.shape[1] <= UNPACKED_WORK:
            return left @ right
        thin = min(left.shape[0], right.shape[1])
        tiled = 1 < thin <= MAX_THIN and left.dtype == right.dtype
        multiply = tiled_product if tiled and CORES.kernels in UNPACKED_KERNELS else np.matmul
        workers = min(CORES.workers(), left.size * right.shape[1] // _WORK_PER_SHARE)
        if workers < 2:
            return multiply(left, right)
        # The longest side is shared out.
        if left.shape[0] >= max(right.shape):
            return np.vstack(CORES.map(lambda part: multiply(part, right), _split(left, workers)))
        if right.shape[1] >= right.shape[0]:
            parts = _split(right.T, workers)
            return np.hstack(CORES.map(lambda part: multiply(left, part.T), parts))
        pairs = list(zip(_split(left.T, workers), _split(right, workers), strict=True))
        return sum(CORES.map(lambda pair: multiply(pair[0].T, pair[1]), pairs))

    def _over_stack(
        self, decompose: Callable[[Native], Any], stack: Native
    ) -> tuple[Native, Native]:
        flat = stack.reshape(-1, *stack.shape[-2:])
        parts = CORES.map(decompose, _split(flat, CORES.workers()))
        values, vectors = (np.concatenate(column) for column in zip(*parts, strict=True))
        leading = stack.shape[:-2]
        return values.reshape(leading + values.shape[1:]), vectors.reshape(
            leading + vectors.shape[1:]
        )

    def top_eigh(self, matrix: Native, count: int) -> tuple[Native, Native]:
        if matrix.ndim > 2:
            return self._descending(*self._over_stack(np.linalg.eigh, matrix))
        with self._cores_for(matrix):
            values, vectors = leading_eigh(matrix, count)
        return values[::-1], vectors.T[::-1].copy()

    def svd(self, matrix: Native) -> tuple[Native, Native]:
        if matrix.ndim > 2:
            return self._over_stack(super().svd, matrix)
        with self._cores_for(matrix):
            return super().svd(matrix)

    def qr(self, matrix: Native, triangle: bool = False) -> Native:
        with self._cores_for(matrix):
            return np.linalg.qr(matrix, mode="r") if triangle else np.linalg.qr(matrix)[0]

    def _descending(self, values: Native, columns: Native) -> tuple[Native, Native]:
        return values[..., ::-1], np.ascontiguousarray(columns.mT[..., ::-1, :])

    def inverse_stack(self, stack: Native) -> Native:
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

    def is_definite(self, matrix: Native) -> bool:
        return not scipy.linalg.get_lapack_funcs("potrf", (matrix,))(matrix.T, clean=0)[1]

    def inverse_cholesky(self, matrix: Native) -> Native | None:
        potrf, trtri = scipy.linalg.get_lapack_funcs(("potrf", "trtri"), (matrix,))
        lower, failed = potrf(matrix, lower=1)
        return None if failed else trtri(lower, lower=1)[0]


HOST = NumPyBackend()
