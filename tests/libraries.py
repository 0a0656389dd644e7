"""The array libraries that the suite runs on, behind one small interface."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

GPU = ("cupy", "torch-cuda")
#: "torch-native" turns off the NumPy view of CPU tensors, so it runs the code that CUDA runs.
NAMES = ("numpy", "torch", "torch-native", "strict", "strict-no-float64", "jax", *GPU)


@dataclass
class Library:
    name: str
    convert: Callable[[np.ndarray], Any]
    to_numpy: Callable[[Any], np.ndarray]
    has_float64: bool = True
    device: Any = None
    convert_sparse: Callable[[Any], Any] | None = None

    def __call__(self, values, dtype=None):
        """Return the values as an array of this library."""
        values = np.asarray(values, dtype)
        if values.dtype == np.float64 and not self.has_float64:
            values = values.astype(np.float32)
        return self.convert(values)

    def numpy(self, array):
        return np.asarray(self.to_numpy(array))

    def owns(self, array):
        like = self([0.0])
        return type(array) is type(like) and array.device == like.device


def _read_only(values):
    view = values.view()
    view.setflags(write=False)
    return view


def _numpy(name):
    return Library(name, _read_only, np.asarray, convert_sparse=lambda matrix: matrix)


def _torch(name):
    import torch

    device = torch.device("cuda" if name == "torch-cuda" else "cpu")
    torch.zeros(1, device=device)

    def sparse(matrix):
        matrix = matrix.tocoo()
        places = torch.tensor(np.stack([matrix.row, matrix.col]))
        values = torch.tensor(matrix.data)
        return torch.sparse_coo_tensor(places, values, matrix.shape, check_invariants=True).to(
            device
        )

    def convert(values):
        return torch.from_numpy(values.copy(order="K")).to(device)

    return Library(name, convert, lambda x: x.numpy(force=True), True, device, sparse)


def _strict(name):
    import array_api_strict as strict

    has_float64 = name == "strict"
    device = strict.Device("device1" if has_float64 else "no_float64")
    return Library(name, lambda x: strict.asarray(x, device=device), np.from_dlpack, has_float64)


def _jax(name):
    import jax

    return Library(name, jax.numpy.asarray, np.asarray, has_float64=jax.config.jax_enable_x64)


def _cupy(name):
    cupy = importlib.import_module("cupy")
    cupy.zeros(1)
    sparse = importlib.import_module("cupyx.scipy.sparse")
    return Library(name, cupy.asarray, cupy.asnumpy, convert_sparse=sparse.csr_matrix)


def family(name):
    return name.partition("-")[0]


def open_library(name):
    """Return the library, or raise if it is not installed or has no device."""
    makers = {"numpy": _numpy, "torch": _torch, "strict": _strict, "jax": _jax, "cupy": _cupy}
    return makers[family(name)](name)
