"""CuPy: the device context, solver status checks and sparse matrices."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat.cupy
import cupy
import cupyx
import cupyx.scipy.sparse

from anypca._backends.base import Backend
from anypca._backends.sparse import SparseFormat
from anypca._backends.types import Native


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

    def __init__(self, device: Any) -> None:
        super().__init__("cupy", array_api_compat.cupy, device, has_float64=True)
        self.use_gpu_tuning()
        # CuPy reads this once and has no public way to undo it.
        self.float32_is_exact = int(os.environ.get("CUPY_TF32", "0")) == 0

    @contextmanager
    def guard(self, cells: int = 0) -> Iterator[None]:
        # CuPy works on the current device, and by default ignores a solver's failure.
        with cupy.cuda.Device(self.device.id), cupyx.errstate(linalg="raise"):
            yield

    def from_numpy(self, x: Native) -> Native:
        with self.guard():
            return cupy.asarray(x.astype(x.dtype.newbyteorder("="), copy=False))

    def to_numpy(self, x: Native) -> Native:
        return cupy.asnumpy(x)

    def move(self, x: Native) -> Native:
        with self.guard():
            return x.copy()

    def top_eigh(self, matrix: Native, count: int) -> tuple[Native, Native]:
        # A stack takes a Jacobi driver, whose float32 vectors may not be orthonormal enough.
        values, rows = super().top_eigh(
            self.cast(matrix, self.wide) if matrix.ndim > 2 else matrix, count
        )
        return self.cast(values, matrix.dtype), self.cast(rows, matrix.dtype)
