"""PyTorch: precision guards, solver choices on accelerators, and autograd hooks."""

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch.autograd import forward_ad

from anypca._backends import torch_autograd, torch_private
from anypca._backends.base import Backend, Flatten, Increments, Unflatten
from anypca._backends.sparse import SparseFormat
from anypca._backends.torch_precision import FULL_PRECISION
from anypca._backends.types import DType, Native

#: cuSOLVER's batched drivers fail on stacks of about twice this.
_MAX_STACK = 16_384


_registering = threading.Lock()


class TorchFormat(SparseFormat):
    """Sparse tensors on one device."""

    def __init__(self, backend: "TorchBackend") -> None:
        if backend.device.type == "mps":
            raise TypeError("MPS has no compressed sparse tensors. Fit sparse data on the CPU.")
        if backend.device.type != "cpu":
            self.dense_product_fill = 0.0  # cuSPARSE's product of large matrices can fail silently.
        self.backend = backend

    def parts(self, matrix: Any) -> tuple[Native, Native, Native]:
        if self.backend.tracks_gradient(matrix):
            raise ValueError(
                "Sparse tensors have no gradient here; pass X.detach() or X.to_dense()."
            )
        if matrix.dense_dim():
            raise ValueError("This sparse tensor has dense rows; pass X.to_dense().")
        with _no_beta_warning():
            matrix = matrix.detach()
            if matrix.layout != torch.sparse_csr:
                matrix = matrix.to_sparse_coo().coalesce().to_sparse_csr()
        values = matrix.values()
        half = values.dtype in (torch.float16, torch.bfloat16)
        return values.float() if half else values, matrix.col_indices(), matrix.crow_indices()

    def matrix(self, values: Native, columns: Native, starts: Native, width: int) -> Any:
        shape = (starts.shape[0] - 1, width)
        with _no_beta_warning():
            starts = starts.to(columns.dtype)
            return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)

    def transpose(self, matrix: Any) -> Any:
        return matrix.t().to_sparse_csr()

    def dense(self, matrix: Any) -> Native:
        return matrix.to_dense()


class _Bfloat16View:
    """Reads bfloat16 memory as float32, a block at a time: it is the upper half of that format."""

    dtype = np.dtype(np.float32)

    def __init__(self, x: torch.Tensor) -> None:
        self.bits = x.view(torch.uint16).numpy()
        self.shape, self.ndim = self.bits.shape, self.bits.ndim

    def __getitem__(self, index: Any) -> Native:
        return np.left_shift(self.bits[index], 16, dtype=np.uint32).view(np.float32)


class TorchBackend(Backend):
    """Tensors on one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__("torch", array_api_compat.torch, device, device.type != "mps")
        if device.type != "cpu":
            self.use_gpu_tuning()

    def is_floating(self, dtype: DType) -> bool:
        return bool(dtype.is_floating_point)

    def is_real(self, dtype: DType) -> bool:
        return not dtype.is_complex

    def from_numpy(self, x: Native) -> Native:
        narrow = self.wide == torch.float32 and x.dtype == np.float64
        # Torch takes neither read-only, reversed nor big-endian memory.
        x = np.asarray(x, np.float32 if narrow else x.dtype.newbyteorder("="), order="C")
        unusable = not x.flags.writeable or min(x.strides, default=0) < 0
        return torch.from_numpy(x.copy() if unusable else x).to(self.device)

    def to_numpy(self, x: Native) -> Native:
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)

    def move(self, x: Native) -> Native:
        return x.to(self.device)

    def host_view(self, x: Native) -> Native | None:
        # Torch has neither a one-triangle product nor a top-k eigensolver: half the speed.
        if self.device.type != "cpu" or self.tracks_gradient(x):
            return None
        if x.dtype == torch.bfloat16:
            return _Bfloat16View(x.detach()) if x.ndim == 2 else None
        return x.numpy(force=True)

    def guard(self, cells: int = 0) -> AbstractContextManager[Any]:
        if torch.compiler.is_compiling():  # Traced work runs in float64, which needs no guard.
            return nullcontext()
        return FULL_PRECISION.held(self.device)

    def is_traced(self, x: Native) -> bool:
        return bool(
            torch.compiler.is_compiling()
            or x.is_meta
            or torch_private.is_fake(x)
            or torch_private.in_function_transform()
            or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        )

    def tracks_gradient(self, x: Native, ever: bool = False) -> bool:
        recorded = x.requires_grad and (ever or torch.is_grad_enabled())
        return bool(recorded) or self._needs_plain_calls(x)

    def _needs_plain_calls(self, x: Native) -> bool:
        return self.is_traced(x) or forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]

    def detach(self, x: Native) -> Native:
        return x.detach()

    def with_derivatives(
        self, arrays: dict[str, Native], increments: Increments, x: Native, weights: Native | None
    ) -> dict[str, Native]:
        if self._needs_plain_calls(x) or (weights is not None and self._needs_plain_calls(weights)):
            return super().with_derivatives(arrays, increments, x, weights)
        # Most passes want first derivatives of a few arrays, which is far less work.
        return dict(
            zip(arrays, torch_autograd.deferred(arrays, increments, x, weights), strict=True)
        )

    def symmetric_map(
        self, function: Callable[[Native], Native], zeros: Native, reads: bool
    ) -> Native:
        traced = self.is_traced(zeros)
        return function(zeros) if traced else torch_autograd.symmetric_map(function, zeros, True)

    def scatter_product(self, axes: Native, cells: Native, weigh: Any, once: bool) -> Native:
        if once:
            return torch_autograd.scatter_product(axes, cells, weigh)
        return super().scatter_product(axes, cells, weigh, once)

    def register_container(self, cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
        if not torch.compiler.is_compiling():
            with _registering:
                torch_private.register_pytree(cls, flatten, unflatten)

    def top_eigh(self, matrix: Native, count: int) -> tuple[Native, Native]:
        # In float32 the solvers can fail on low-rank matrices, and CUDA takes a slow driver.
        wide = (matrix.cpu() if self.device.type == "mps" else matrix).double()  # MPS has none.
        if self.device.type == "cuda" and matrix.ndim > 2:
            parts = wide.flatten(end_dim=-3).split(_MAX_STACK)
            values, vectors = map(torch.cat, zip(*map(torch.linalg.eigh, parts), strict=True))
            values, vectors = values.reshape(matrix.shape[:-1]), vectors.reshape(matrix.shape)
        else:
            values, vectors = torch.linalg.eigh(wide)
        return self._descending(*(x.to(matrix.dtype).to(self.device) for x in (values, vectors)))

    def svd(self, matrix: Native) -> tuple[Native, Native]:
        driver = "gesvd" if self.device.type == "cuda" else None  # The default is less accurate.
        solved = matrix.cpu() if self.device.type == "mps" else matrix
        _, values, rows = torch.linalg.svd(solved, full_matrices=False, driver=driver)
        return values.to(self.device), rows.to(self.device)

    def qr(self, matrix: Native, triangle: bool = False) -> Native:
        solved = matrix.cpu() if self.device.type == "mps" else matrix
        return torch.linalg.qr(solved, "r" if triangle else "reduced")[int(triangle)].to(
            self.device
        )

    def inverse_cholesky(self, matrix: Native) -> Native | None:
        lower, failed = torch.linalg.cholesky_ex(matrix)
        identity = self.eye(matrix.shape[0], matrix.dtype)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        return torch.where(failed == 0, inverse, torch.nan)

    @property
    def sparse(self) -> SparseFormat:  # type: ignore[override]
        return TorchFormat(self)


def tensor_device(x: Native) -> torch.device:
    """Return the device of a tensor, and the CPU for an array of any other library."""
    return x.device if isinstance(x, torch.Tensor) else torch.device("cpu")


def _no_beta_warning() -> AbstractContextManager[Any]:
    return warnings.catch_warnings(action="ignore", category=UserWarning)
