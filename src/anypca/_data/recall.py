"""Ways to come back to some data later, without keeping the user's array alive."""

import contextlib
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from anypca._backends import is_a
from anypca._data.cells import Sparse
from anypca._data.inputs import open_input
from anypca._data.opened import Input


def recaller(X: Any, opened: Input, most_bytes: int) -> tuple[Callable[[], Any], bool]:
    """Return a function that gives the data or None, and whether it holds a copy of its own."""
    data, backend = opened.data, opened.backend
    cell_bytes = backend.precision(backend.working_dtype(data.dtype)).bytes
    if isinstance(data, Sparse) and (cell_bytes + 4) * data.values.shape[0] <= most_bytes:
        values, columns, starts = (
            backend.xp.asarray(x, copy=True) for x in (data.values, data.columns, data.starts)
        )
        sparse = replace(opened, data=Sparse(backend, values, columns, starts, data.shape[1]))
        return lambda: sparse, True
    sparse_file = getattr(data, "nonzeros", None) is not None
    if (
        not (isinstance(data, Sparse) or sparse_file)
        and cell_bytes * math.prod(data.shape) <= most_bytes
    ):
        if opened.kind == "dask":
            return lambda: X, False
        copy = open_input(backend.xp.asarray(backend.detach(data[...]), copy=True))
        dense = replace(opened, data=copy.data, backend=copy.backend, kind="array")
        return lambda: dense, True
    # A slice such as ``X[:n]`` is gone after the call, but the memory that it views is not.
    ways = [
        _of_tensor(X)
        if is_a(X, "torch", "Tensor") and opened.kind != "sparse"
        else _of_view(opened)
    ]
    with contextlib.suppress(TypeError):  # Lists have no weak references.
        ways.insert(0, weakref.ref(X))
    return lambda: next((found for way in ways if (found := way()) is not None), None), False


def _of_tensor(x: Any) -> Callable[[], Any]:
    alive, empty = weakref.ref(x.untyped_storage()), x.detach().new_empty(0)
    layout = (x.storage_offset(), x.shape, x.stride())
    return lambda: None if (storage := alive()) is None else empty.clone().set_(storage, *layout)


def _of_view(opened: Input) -> Callable[[], Any]:
    owner = getattr(opened.data, "base", None)
    if not isinstance(owner, np.ndarray):
        return lambda: None
    alive, layout, size = weakref.ref(owner), opened.data.__array_interface__, owner.nbytes
    rest = replace(opened, data=None)

    def view() -> Input | None:
        whole = alive()
        moved = whole is None or whole.nbytes != size
        return None if moved else replace(rest, data=np.asarray(_View(whole, layout)))

    return view


class _View:
    """Describes part of an array's memory to NumPy, and holds that array meanwhile."""

    def __init__(self, whole: Any, layout: dict[str, Any]) -> None:
        self.whole, self.__array_interface__ = whole, layout
