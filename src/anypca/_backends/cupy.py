"""CuPy: the device context, solver status checks, transfers and sparse matrices."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat.cupy
import cupy
import cupyx
import cupyx.scipy.linalg
import cupyx.scipy.sparse
import numpy as np

from anypca._backends import cupy_kernels
from anypca._backends.base import Backend
from anypca._backends.costs import Card
from anypca._backends.cpu.numpy import HOST
from anypca._backends.gpu import helpful_when_out_of
from anypca._backends.place import as_row
from anypca._backends.sparse import SparseFormat
from anypca._backends.types import DType, HostArray, Native


class CuPyFormat(SparseFormat):
    """The sparse matrices of `cupyx`."""

    dense_product_fill = 0.0  # cuSPARSE's product of large matrices can fail silently.

    def parts(self, matrix: Any) -> tuple[Native, Native, Native]:
        with cupy.cuda.Device(matrix.data.device.id):
            return super().parts(matrix)

    def matrix(self, values: Native, columns: Native, starts: Native, width: int) -> Any:
        shape = (starts.shape[0] - 1, width)
        matrix = cupyx.scipy.sparse.csr_matrix((values, columns, starts), shape=shape)
        matrix.has_canonical_format = True  # Spares each product a check and a synchronisation.
        return matrix


class CuPyBackend(Backend):
    """CuPy arrays on one GPU."""

    sparse = CuPyFormat()
    flushes_subnormals = True

    def __init__(self, number: int) -> None:
        super().__init__("cupy", array_api_compat.cupy, cupy.cuda.Device(number), has_float64=True)
        facts, is_amd = cupy.cuda.runtime.getDeviceProperties(number), cupy.cuda.runtime.is_hip
        self.tune_for(Card.of(facts["totalGlobalMem"], (facts["major"], facts["minor"]), is_amd))
        # CuPy reads this once and has no public way to undo it.
        self.float32_is_exact = int(os.environ.get("CUPY_TF32", "0")) == 0

    def is_floating(self, dtype: DType) -> bool:
        return np.dtype(dtype).kind == "f" or np.dtype(dtype).name == "bfloat16"

    def is_real(self, dtype: DType) -> bool:
        return dtype.kind in "iub" or self.is_floating(dtype)

    def finfo(self, dtype: DType) -> Any:
        if np.dtype(dtype).kind == "f":
            return np.finfo(dtype)
        import ml_dtypes  # CuPy's bfloat16 is this library's.

        return ml_dtypes.finfo(dtype)

    @contextmanager
    def guard(self, cells: int = 0, caller: Backend | None = None) -> Iterator[None]:
        # CuPy works on the current device, and by default ignores a solver's failure.
        with (
            cupy.cuda.Device(self.device.id),
            cupyx.errstate(linalg="raise"),
            helpful_when_out_of(cupy.cuda.memory.OutOfMemoryError),
        ):
            yield

    def from_numpy(self, x: Native) -> Native:
        with cupy.cuda.Device(self.device.id):
            return cupy.asarray(x.astype(x.dtype.newbyteorder("="), copy=False))

    def to_numpy(self, x: Native) -> Native:
        x = cupy.asnumpy(x)
        return x.astype(np.float32) if x.dtype.name == "bfloat16" else x

    def move(self, x: Native) -> Native:
        with cupy.cuda.Device(self.device.id):
            return x.copy()

    @functools.cached_property
    def _link(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    def upload(self, x: HostArray) -> Callable[[], Native]:
        pinned = cupyx.empty_pinned(x.shape, x.dtype.newbyteorder("="))
        HOST.copy(x, pinned)
        sent = cupy.empty(pinned.shape, pinned.dtype)
        self._link.wait_event(cupy.cuda.get_current_stream().record())  # Its memory may be in use.
        sent.set(pinned, self._link)
        done = self._link.record()
        return lambda: (done.synchronize(), pinned, sent)[-1]

    def cast(self, x: Native, dtype: DType) -> Native:
        widened = x.dtype == np.float32 and dtype == np.float64
        return cupy_kernels.widened_less(x, 0.0) if widened else super().cast(x, dtype)

    def shifted(self, block: Native, origin: Native) -> Native:
        if block.dtype == np.float32 and origin.dtype == np.float64:
            return cupy_kernels.widened_less(block, as_row(origin))
        if block.dtype == np.float16:
            return block - as_row(origin)  # One pass, which widens as it reads.
        return super().shifted(block, origin)

    def halved(self, block: Native, origin: Native, factor: Native) -> Native:
        fused = block.dtype in (np.float16, np.float32)
        return (cupy_kernels.halved if fused else super().halved)(block, origin, factor)

    def matmul(self, left: Native, right: Native) -> Native:
        return cupy_kernels.strided_product(left, right)

    def top_eigh(self, matrix: Native, count: int) -> tuple[Native, Native]:
        # A stack takes a Jacobi driver, whose float32 vectors may not be orthonormal enough.
        values, rows = super().top_eigh(
            self.cast(matrix, self.wide) if matrix.ndim > 2 else matrix, count
        )
        return self.cast(values, matrix.dtype), self.cast(rows, matrix.dtype)

    def over_cholesky(self, overlap: Native, rows: Native) -> Native:
        with cupyx.errstate(linalg="ignore"):
            lower = cupy.linalg.cholesky(overlap)
        return cupyx.scipy.linalg.solve_triangular(lower, rows, lower=True)


on_device = functools.cache(CuPyBackend)
