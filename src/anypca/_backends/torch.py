"""PyTorch: precision guards, solver choices on accelerators, and autograd hooks."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch.autograd import forward_ad

from anypca._backends import HOLD_PLAIN_STATE, torch_autograd, torch_private
from anypca._backends.base import Backend, Flatten, Increments, Unflatten
from anypca._backends.costs import Card
from anypca._backends.cpu.numpy import HOST
from anypca._backends.gpu import helpful_when_out_of
from anypca._backends.place import as_row
from anypca._backends.sparse import SparseFormat
from anypca._backends.torch_precision import FULL_PRECISION
from anypca._backends.types import DType, HostArray, Native

#: cuSOLVER's batched drivers fail on stacks of about twice this.
_MAX_STACK = 16_384
#: Up to this size float32 `eigh` takes a slow Jacobi driver. Before torch 2.12, only stacks of
#: matrices up to the other size are decomposed at once.
_JACOBI_SIZE, _OLD_BATCHED_SIZE = 512, 32

_registering, _registered = threading.Lock(), set[type]()
torch.serialization.add_safe_globals(HOLD_PLAIN_STATE)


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


class _AsFloat32:
    """Reads a format that NumPy lacks as float32, a block at a time."""

    dtype = np.dtype(np.float32)

    def __init__(self, x: torch.Tensor) -> None:
        self.bits = x.view(torch.uint16 if x.itemsize == 2 else torch.uint8).numpy()
        self.shape, self.ndim, self.values = self.bits.shape, self.bits.ndim, None
        if x.itemsize == 1:
            self.values = torch.arange(256, dtype=torch.uint8).view(x.dtype).float().numpy()

    def __getitem__(self, index: Any) -> Native:
        if self.values is not None:
            return self.values.take(self.bits[index])
        # bfloat16 is the upper half of float32.
        return np.left_shift(self.bits[index], 16, dtype=np.uint32).view(np.float32)


class TorchBackend(Backend):
    """Tensors on one device."""

    def __init__(self, device: torch.device) -> None:
        has_float64 = device.type != "mps"
        if device.type == "xpu":
            has_float64 = torch.xpu.get_device_properties(device).has_fp64
        super().__init__("torch", array_api_compat.torch, device, has_float64)
        self._is_cpu = device.type == "cpu"
        if not self._is_cpu:
            self.tune_for(card_of(device))
        if device.type == "cuda" and torch.__version__ < "2.12":
            self.costs = self.costs._replace(together_size=_OLD_BATCHED_SIZE)

    def is_floating(self, dtype: DType) -> bool:
        return bool(dtype.is_floating_point)

    def is_real(self, dtype: DType) -> bool:
        return not dtype.is_complex

    def from_numpy(self, x: Native) -> Native:
        narrow = self.wide == torch.float32 and x.dtype == np.float64
        # Torch takes neither read-only, reversed nor big-endian memory.
        usable = type(x) is np.ndarray and x.flags.carray and x.dtype.isnative
        if narrow or not usable or min(x.strides, default=0) < 0:
            x = np.array(x, np.float32 if narrow else x.dtype.newbyteorder("="), order="C")
        if self._is_cpu:
            return torch.from_numpy(x)
        queued = self.device.type not in ("mps", "xpu")  # CUDA has staged the memory on return.
        return torch.from_numpy(x).to(self.device, non_blocking=queued)

    @functools.cached_property
    def _link(self) -> Any:
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def upload(self, x: HostArray) -> Callable[[], Native]:
        if self.device.type != "cuda":
            return super().upload(x)
        sent = self.from_numpy(x[:0]).new_empty(x.shape)
        pinned = torch.empty(x.shape, dtype=sent.dtype, device="cpu", pin_memory=True)
        HOST.copy(x, pinned.numpy())
        self._link.wait_stream(torch.cuda.current_stream(self.device))  # Its memory may be in use.
        with torch.cuda.stream(self._link):
            sent.copy_(pinned, non_blocking=True)
        done = self._link.record_event()
        return lambda: (done.synchronize(), sent)[-1]

    def to_numpy(self, x: Native) -> Native:
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)

    def move(self, x: Native) -> Native:
        return x.to(self.device)

    def host_view(self, x: Native) -> Native | None:
        # Torch has neither a one-triangle product nor a top-k eigensolver: half the speed.
        if not self._is_cpu or self.tracks_gradient(x):
            return None
        if x.dtype == torch.bfloat16 or (x.dtype.is_floating_point and x.itemsize == 1):
            return _AsFloat32(x.detach())
        return x.numpy(force=True)

    def freeze(self, x: Native) -> Native:
        if torch.compiler.is_compiling() or not x.is_inference():
            return x
        with torch.inference_mode(False):  # Autograd would refuse to save it for a backward pass.
            return x.clone()

    def thread_cap(self) -> int | None:
        return torch.get_num_threads()

    def guard(self, cells: int = 0, caller: Backend | None = None) -> AbstractContextManager[Any]:
        if torch.compiler.is_compiling():  # Traced work runs in float64, which needs no guard.
            return nullcontext()
        return FULL_PRECISION.held(self.device) if self._is_cpu else self._on_gpu()

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        with FULL_PRECISION.held(self.device), helpful_when_out_of(torch.OutOfMemoryError):
            yield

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
        if not torch.compiler.is_compiling() and cls not in _registered:
            with _registering:
                torch_private.register_pytree(cls, flatten, unflatten)
                _registered.add(cls)

    def shifted(self, block: Native, origin: Native) -> Native:
        if block.dtype in (torch.float16, torch.bfloat16, torch.float32):
            return block - as_row(origin)  # One pass, which widens as it reads.
        return super().shifted(block, origin)

    def halved(self, block: Native, origin: Native, factor: Native) -> Native:
        half = torch.empty_like(block, dtype=torch.float16)
        return torch.addcmul(-origin * factor, block, factor, out=half)

    def dots(self, left: Native, right: Native, axis: int) -> Native:
        if left is right and self.is_remote and not self.tracks_gradient(left):
            return torch.linalg.vector_norm(left, dim=axis).square()  # It holds no squares.
        return super().dots(left, right, axis)

    def matmul(self, left: Native, right: Native) -> Native:
        if left.dtype != torch.float16:
            return left @ right
        return (torch.mm if left.ndim == 2 else torch.bmm)(left, right, out_dtype=torch.float32)

    def top_eigh(self, matrix: Native, count: int) -> tuple[Native, Native]:
        # In float32 the solvers can fail on low-rank matrices, and CUDA takes a slow driver.
        wide = self._for_solvers(matrix)
        if not (self.is_remote and matrix.shape[-1] > _JACOBI_SIZE and self.costs.double > 2):
            wide = wide.double()
        if self.device.type == "cuda" and matrix.ndim > 2:
            parts = wide.flatten(end_dim=-3).split(_MAX_STACK)
            values, vectors = map(torch.cat, zip(*map(torch.linalg.eigh, parts), strict=True))
            values, vectors = values.reshape(matrix.shape[:-1]), vectors.reshape(matrix.shape)
        else:
            values, vectors = torch.linalg.eigh(wide)
        return self._descending(*(x.to(matrix.dtype).to(self.device) for x in (values, vectors)))

    def svd(self, matrix: Native) -> tuple[Native, Native]:
        driver = "gesvd" if self.device.type == "cuda" else None  # The default is less accurate.
        _, values, rows = torch.linalg.svd(
            self._for_solvers(matrix), full_matrices=False, driver=driver
        )
        return values.to(self.device), rows.to(self.device)

    def qr(self, matrix: Native, triangle: bool = False) -> Native:
        factors = torch.linalg.qr(self._for_solvers(matrix), "r" if triangle else "reduced")
        return factors[int(triangle)].to(self.device)

    def _for_solvers(self, matrix: Native) -> Native:
        """MPS has no decompositions, and no device without float64 has reliable ones."""
        return matrix if self.wide == torch.float64 else matrix.cpu()

    def over_cholesky(self, overlap: Native, rows: Native) -> Native:
        return torch.linalg.solve_triangular(
            torch.linalg.cholesky_ex(overlap)[0], rows, upper=False
        )

    def is_definite(self, matrix: Native) -> bool:
        return not torch.linalg.cholesky_ex(matrix)[1]

    def inverse_cholesky(self, matrix: Native) -> Native | None:
        lower, failed = torch.linalg.cholesky_ex(matrix)
        identity = self.eye(matrix.shape[0], matrix.dtype)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        return torch.where(failed == 0, inverse, torch.nan)

    @property
    def sparse(self) -> SparseFormat:  # type: ignore[override]
        return TorchFormat(self)


def card_of(device: torch.device) -> Card:
    if device.type != "cuda" or torch.compiler.is_compiling():
        return Card()
    facts = torch.cuda.get_device_properties(device)
    return Card.of(facts.total_memory, (facts.major, facts.minor), torch.version.hip is not None)


_known = functools.cache(TorchBackend)


def on_device(device: torch.device) -> TorchBackend:
    return TorchBackend(device) if torch.compiler.is_compiling() else _known(device)


def tensor_device(x: Native) -> torch.device:
    """Return the device of a tensor, and the CPU for an array of any other library."""
    return x.device if isinstance(x, torch.Tensor) else torch.device("cpu")


def _no_beta_warning() -> AbstractContextManager[Any]:
    return warnings.catch_warnings(action="ignore", category=UserWarning)
