"""Data that is in memory only a piece at a time: files, and host data sent to a device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anypca._backends import HOST, MB, Array, Backend
from anypca._data.base import ROWS, Facts, Source, add
from anypca._data.memory import Resident, resident

#: Operations that fetching a cell from a file or the host takes, as measured on cached HDF5 files.
FETCH_COST = 400.0


class StoreSource(Source):
    """Anything whose slices are NumPy arrays, such as h5py and zarr arrays."""

    #: The most that is read at once in order to take whole chunks of the store.
    max_aligned_bytes = 256 * MB
    fetch_cost = FETCH_COST

    def __init__(self, backend: Backend, store: Any, facts: Facts, weights: Array | None) -> None:
        is_float32 = HOST.gives_float32(store.dtype)
        super().__init__(
            backend,
            tuple(store.shape),
            backend.xp.float32 if is_float32 else backend.wide,
            facts,
            weights,
        )
        self.store = store

    def _step(self, axis: int) -> int:
        line_bytes = self.shape[1 - axis] * max(4, self.store.dtype.itemsize)
        step = max(1, self.backend.block_budget // line_bytes)
        chunk = (getattr(self.store, "chunks", None) or (1, 1))[axis]
        if chunk * line_bytes <= self.max_aligned_bytes:
            return int(max(chunk, step - step % chunk))
        return int(max(step, self.max_aligned_bytes // line_bytes))

    def fold_pieces(self, work: Callable[[Resident], Any], axis: int) -> Any:
        total, length, step = None, self.shape[axis], self._step(axis)
        with self.facts.passes.begin(length, "rows" if axis == ROWS else "columns") as advance:
            for start in range(0, length, step):
                span = slice(start, min(start + step, length))
                total = add(total, work(self._piece(span, axis)))
                if advance:
                    advance(span.stop - start)
        return total

    def _piece(self, span: slice, axis: int) -> Resident:
        rows, columns = (span, slice(0, None)) if axis == ROWS else (slice(0, None), span)
        data = self.backend.from_numpy(np.asarray(self.store[rows, columns]))
        weights = None if self.weights is None else self.weights[rows]
        return resident(
            self.backend, data, self.facts.of_piece(), weights, (rows.start, columns.start)
        )
