"""PyTorch: precision guards, solver choices on accelerators, and autograd hooks."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils import _pytree

from anypca._backends.base import Array, Backend, DType, Pullback

#: cuSOLVER's batched drivers fail on stacks of about twice this.
_MAX_STACK = 16_384


class _FullPrecision:
    """Holds float32 products at IEEE. The setting is process-wide, so its users are counted."""

    settings: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]

    def __init__(self) -> None:
        self.lowered: list[tuple[Any, str]] = []
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock, self.holders = threading.Lock(), 0
        self._restore()

    def _restore(self) -> None:
        while self.lowered:
            setting, found = self.lowered.pop()
            if setting.fp32_precision != "ieee":  # Someone else has set it meanwhile.
                continue
            # The value may have been inherited from `torch.backends`, so try that first.
            setting.fp32_precision = "none"
            if setting.fp32_precision != found:
                setting.fp32_precision = found

    @contextmanager
    def held(self, device: torch.device) -> Iterator[None]:
        kind = device.type
        cast = torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(
            kind
        )
        with self.lock:
            self.holders += 1
            for setting in self.settings:
                if setting.fp32_precision not in ("none", "ieee"):
                    self.lowered.append((setting, setting.fp32_precision))
                    setting.fp32_precision = "ieee"
        try:
            with torch.autocast(kind, enabled=False) if cast else nullcontext():
                yield
        finally:
            with self.lock:
                self.holders -= 1
                if not self.holders:
                    self._restore()


_FULL_PRECISION = _FullPrecision()


class _NoSecondDerivative(torch.autograd.Function):
    """Zero, as a function of `x` that refuses to be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise NotImplementedError(
            "anypca.fit has first derivatives only. Detach its input to hold the model fixed."
        )


class _WithGradient(torch.autograd.Function):
    """Copies of `arrays`, as functions of `x`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Array, pullback: Pullback, arrays: Any, constants: Any) -> tuple[Array, ...]:
        return tuple(array.clone() for array in arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, ctx.pullback, _, constants = inputs
        ctx.save_for_backward(x, *constants)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> tuple[Array, ...]:
        x, *constants = ctx.saved_tensors
        with TorchBackend(x.device).guard():
            gradient = ctx.pullback(constants, gradients)
        if torch.is_grad_enabled():
            gradient = gradient + _no_second_derivative(x)
        return gradient, None, None, None


_no_second_derivative: Any = _NoSecondDerivative.apply
_with_gradient: Any = _WithGradient.apply


class _Bfloat16View:
    """Reads bfloat16 memory as float32, a block at a time: it is the upper half of that format."""

    dtype = np.dtype(np.float32)

    def __init__(self, x: torch.Tensor) -> None:
        self.bits = x.view(torch.uint16).numpy()
        self.shape, self.ndim = self.bits.shape, self.bits.ndim

    def __getitem__(self, index: Any) -> Array:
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

    def cast(self, x: Array, dtype: DType) -> Array:
        return x.to(dtype)

    def from_numpy(self, x: Array) -> Array:
        narrow = self.wide == torch.float32 and x.dtype == np.float64
        # Torch takes neither read-only, reversed nor big-endian memory.
        x = np.asarray(x, np.float32 if narrow else x.dtype.newbyteorder("="), order="C")
        unusable = not x.flags.writeable or min(x.strides, default=0) < 0
        return torch.from_numpy(x.copy() if unusable else x).to(self.device)

    def to_numpy(self, x: Array) -> Array:
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)

    def move(self, x: Array) -> Array:
        return x.to(self.device)

    def host_view(self, x: Array) -> Array | None:
        # Torch has neither a one-triangle product nor a top-k eigensolver: half the speed.
        if self.device.type != "cpu" or self.tracks_gradient(x):
            return None
        if x.dtype == torch.bfloat16:
            return _Bfloat16View(x.detach()) if x.ndim == 2 else None
        return x.numpy(force=True)

    def guard(self, cells: int = 0) -> AbstractContextManager[Any]:
        if torch.compiler.is_compiling():  # Traced work runs in float64, which needs no guard.
            return nullcontext()
        return _FULL_PRECISION.held(self.device)

    def is_traced(self, x: Array) -> bool:
        return bool(
            torch.compiler.is_compiling()
            or x.is_meta
            or isinstance(x, FakeTensor)
            or torch._C._are_functorch_transforms_active()
            or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        )

    def tracks_gradient(self, x: Array) -> bool:
        if self.is_traced(x) or (x.requires_grad and torch.is_grad_enabled()):
            return True
        return forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]

    def has_graph(self, x: Array) -> bool:
        return bool(x.requires_grad)

    def detach(self, x: Array) -> Array:
        return x.detach()

    def with_gradient(
        self, arrays: Sequence[Array], x: Array, pullback: Pullback, constants: Sequence[Array]
    ) -> Sequence[Array]:
        if not torch.compiler.is_compiling():
            return list(_with_gradient(x, pullback, tuple(arrays), tuple(constants)))
        # Compiling drops a custom backward inside `vmap`. So add zeros with the same derivative.
        pushforward = torch.func.vjp(lambda *each: pullback(constants, each), *arrays)[1]
        return [a + zero for a, zero in zip(arrays, pushforward(x - x.detach()), strict=True)]

    def register_container(self, cls: type, arrays: Sequence[str], facts: Sequence[str]) -> None:
        if torch.compiler.is_compiling() or cls in _pytree.SUPPORTED_NODES:
            return
        with _FULL_PRECISION.lock:
            if cls not in _pytree.SUPPORTED_NODES:
                _pytree.register_pytree_node(
                    cls,
                    lambda node: (
                        [getattr(node, name) for name in arrays],
                        [getattr(node, name) for name in facts],
                    ),
                    lambda leaves, context: cls(
                        **dict(zip([*arrays, *facts], [*leaves, *context], strict=True))
                    ),
                )

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        # In float32 the solvers can fail on low-rank matrices, and CUDA takes a slow driver.
        wide = (matrix.cpu() if self.device.type == "mps" else matrix).double()  # MPS has none.
        if self.device.type == "cuda" and matrix.ndim > 2:
            parts = wide.flatten(end_dim=-3).split(_MAX_STACK)
            values, vectors = map(torch.cat, zip(*map(torch.linalg.eigh, parts), strict=True))
            values, vectors = values.reshape(matrix.shape[:-1]), vectors.reshape(matrix.shape)
        else:
            values, vectors = torch.linalg.eigh(wide)
        return values.to(matrix.dtype).to(self.device), vectors.to(matrix.dtype).to(self.device)

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        driver = "gesvd" if self.device.type == "cuda" else None  # The default is less accurate.
        solved = matrix.cpu() if self.device.type == "mps" else matrix
        _, values, rows = torch.linalg.svd(solved, full_matrices=False, driver=driver)
        return values.to(self.device), rows.to(self.device)

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        q, r = torch.linalg.qr(matrix.cpu() if self.device.type == "mps" else matrix)
        return q.to(self.device), r.to(self.device)

    def inverse_cholesky(self, matrix: Array) -> Array | None:
        lower, failed = torch.linalg.cholesky_ex(matrix)
        identity = self.eye(matrix.shape[0], matrix.dtype)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        return torch.where(failed == 0, inverse, torch.nan)

    def csr_parts(self, matrix: Any) -> tuple[Array, Array, Array]:
        self._refuse_sparse_on_mps()
        if self.tracks_gradient(matrix):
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

    def csr(self, values: Array, columns: Array, starts: Array, width: int) -> Any:
        self._refuse_sparse_on_mps()
        shape = (starts.shape[0] - 1, width)
        with _no_beta_warning():
            starts = starts.to(columns.dtype)
            return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)

    def _refuse_sparse_on_mps(self) -> None:
        if self.device.type == "mps":
            raise TypeError("MPS has no compressed sparse tensors. Fit sparse data on the CPU.")

    def sparse_transpose(self, matrix: Any) -> Any:
        return matrix.t().to_sparse_csr()

    def densify(self, matrix: Any) -> Array:
        return matrix.to_dense()


def tensor_device(x: Array) -> torch.device:
    """Return the device of a tensor, and the CPU for an array of any other library."""
    return x.device if isinstance(x, torch.Tensor) else torch.device("cpu")


def _no_beta_warning() -> AbstractContextManager[Any]:
    return warnings.catch_warnings(action="ignore", category=UserWarning)
