"""The array libraries that the suite runs on, behind one small interface."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anypca import _ledger
from anypca._backends import backend_of
from anypca._backends.costs import Card

GPU = ("cupy", "torch-cuda")
#: Stand-ins for the two, which run the code and the plans that a GPU would.
SIMULATED = ("cupy-sim", "torch-sim")
NAMES = ("numpy", "torch", "strict", "strict-no-float64", "jax", *SIMULATED, *GPU)
CARDS = {
    "data centre": Card.of(80 * 2**30, (9, 0), False),
    "consumer": Card.of(2**33, (8, 9), False),
}
HOST_LIMITS = {name: getattr(_ledger, name) for name in ("SHORT", "SMALL", "HOST_SIZE")}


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
    if name in SIMULATED:
        from stand_ins.accelerator import DEVICE as device
        from stand_ins.accelerator import OnDevice
    torch.zeros(1, device=device)

    def sparse(matrix):
        matrix = matrix.tocoo()
        places = torch.tensor(np.stack([matrix.row, matrix.col]))
        values = torch.tensor(matrix.data)
        matrix = torch.sparse_coo_tensor(places, values, matrix.shape, check_invariants=True)
        return OnDevice(matrix) if name in SIMULATED else matrix.to(device)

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
    if name in SIMULATED and not importlib.util.find_spec("cupy"):
        if importlib.util.find_spec("anndata"):  # It would take the stand-in for the whole of CuPy.
            importlib.import_module("anndata")
        importlib.import_module("stand_ins.cupy_like").install()
    cupy = importlib.import_module("cupy")
    if hasattr(cupy, "__file__") == (name in SIMULATED):
        raise ImportError("CuPy and its stand-in cannot share a process.")
    cupy.zeros(1)
    sparse = importlib.import_module("cupyx.scipy.sparse")
    return Library(name, cupy.asarray, cupy.asnumpy, convert_sparse=sparse.csr_matrix)


def tune(library, monkeypatch, card="data centre", scaled_down=False):
    """Plan for a `card`. If `scaled_down`, small inputs take the attempts of large ones."""
    backend, card = backend_of(library([0.0])), CARDS[card]
    costs, block = card.costs, card.block_bytes
    if scaled_down:
        costs = costs._replace(call=100, eigen_row=1e4, stream=1, trivial=1e3)
        block = 2**23
    for name, value in {"costs": costs, "block_budget": block, "best_block": block}.items():
        monkeypatch.setattr(backend, name, value)
    for name, size in {"SHORT": 2**9, "SMALL": 2**10, "HOST_SIZE": 24}.items():
        monkeypatch.setattr(f"anypca._ledger.{name}", size if scaled_down else HOST_LIMITS[name])


def family(name):
    return name.partition("-")[0]


@functools.cache
def open_library(name):
    """Return the library, or raise if it is not installed or has no device."""
    makers = {"numpy": _numpy, "torch": _torch, "strict": _strict, "jax": _jax, "cupy": _cupy}
    return makers[family(name)](name)
