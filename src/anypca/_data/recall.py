"""Ways to come back to some data later, without keeping the user's array alive."""

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from anypca._data.cells import Sparse
from anypca._data.inputs import Input


def copied(given: Input, most_bytes: int) -> Input | None:
    """Return a copy of data in memory, unless it is larger than this."""
    data, be = given.data, given.be
    if given.kind not in ("array", "sparse"):
        return None
    cell_bytes = be.precision(be.working_dtype(data.dtype)).bytes
    if isinstance(data, Sparse):
        parts = (data.values, data.columns, data.starts)
        if (cell_bytes + 4) * data.values.shape[0] > most_bytes:
            return None
        values, columns, starts = (be.xp.asarray(part, copy=True) for part in parts)
        return replace(given, data=Sparse(be, values, columns, starts, data.shape[1]))
    if cell_bytes * math.prod(data.shape) > most_bytes:
        return None
    return replace(given, data=be.xp.asarray(be.detach(data[...]), copy=True))


def recaller(X: Any) -> Callable[[], Any]:
    """Return a function that gives `X` while its memory is in use elsewhere, and then None."""
    owner = getattr(X, "base", None)
    if type(X) in (np.ndarray, np.memmap) and isinstance(owner, np.ndarray):
        # A slice such as ``X[:n]`` is gone after the call, but the array that it views is not.
        alive, layout = weakref.ref(owner), X.__array_interface__
        size = owner.nbytes

        def view() -> Any:
            whole = alive()
            return (
                None if whole is None or whole.nbytes != size else np.asarray(_View(whole, layout))
            )

        return view
    try:
        return weakref.ref(X)
    except TypeError:  # Lists have no weak references.
        return lambda: None


class _View:
    """Describes part of an array's memory to NumPy, and holds that array meanwhile."""

    def __init__(self, whole: Any, layout: dict[str, Any]) -> None:
        self.whole, self.__array_interface__ = whole, layout
