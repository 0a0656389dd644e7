"""The primitives that differ between array libraries. No framework is imported before its use."""

import importlib
import re
import sys
from typing import Any

import array_api_compat
import numpy as np

from anypca._backends.base import Backend
from anypca._backends.costs import ANY_SIZE, LARGE_WIDTH, MB, Costs
from anypca._backends.cpu.numpy import HOST
from anypca._backends.place import as_row
from anypca._backends.types import Array, DType, HostArray, Native

__all__ = [
    "ANY_SIZE",
    "HOST",
    "LARGE_WIDTH",
    "MB",
    "Array",
    "Backend",
    "Costs",
    "DType",
    "HostArray",
    "Native",
    "as_row",
    "backend_at",
    "backend_of",
    "float_bits",
    "is_a",
]

HOLD_PLAIN_STATE: list[Any] = []


def is_a(x: Any, module: str, name: str) -> bool:
    """Test for a class of an optional library without importing it."""
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name, ()))


def allow_in_torch_files(*classes: type) -> None:
    """Let `torch.load` read these classes, from when both torch and they are in use."""
    HOLD_PLAIN_STATE.extend(classes)
    if "torch" in sys.modules:
        importlib.import_module("anypca._backends.torch")


def backend_of(x: Any) -> Backend:
    """Return the backend of an array or sparse matrix. Whatever has none is host data."""
    if isinstance(x, (np.ndarray, np.generic)):
        return HOST
    if is_a(x, "torch", "Tensor"):
        from anypca._backends.torch import on_device

        return on_device(x.device)
    if is_a(x, "cupy", "ndarray"):
        from anypca._backends import cupy

        return cupy.on_device(x.device.id)
    if "cupyx.scipy.sparse" in sys.modules and sys.modules["cupyx.scipy.sparse"].issparse(x):
        return backend_of(x.data)
    if is_a(x, "jax", "Array"):
        from anypca._backends.jax import JaxBackend

        return JaxBackend(x)
    if hasattr(x, "__array_namespace__"):
        xp, device = array_api_compat.array_namespace(x), array_api_compat.device(x)
        has_float64 = "float64" in xp.__array_namespace_info__().dtypes(device=device)
        return Backend(xp.__name__, xp, device, has_float64)
    return HOST


def float_bits(like: Any) -> int:
    """Return the size of a floating-point dtype of any library, and 0 for anything else."""
    if hasattr(like, "ndim") and not isinstance(like, type | np.dtype):
        return 0
    name = like.name if isinstance(like, np.dtype) else str(like)
    found = re.search(r"\bb?float(16|32|64|\b)", name)
    return int(found[1] or 64) if found else 0


def backend_at(place: Any) -> Backend:
    """Return the backend named by an array, a torch device or its name, or a CuPy device."""
    if isinstance(place, str) or is_a(place, "torch", "device"):
        import torch

        return backend_of(torch.empty(0, device=place))
    if is_a(place, "cupy.cuda", "Device"):
        from anypca._backends import cupy

        return cupy.on_device(place.id)
    if not hasattr(place, "shape") or isinstance(place, type | np.dtype):
        raise TypeError(f"Expected an array, a torch device or a CuPy device, got {place!r:.40}.")
    return backend_of(place)
