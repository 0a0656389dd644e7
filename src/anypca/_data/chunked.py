"""Data that is in memory only a piece at a time: files, and host data sent to a device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anypca._backends import HOST, MB, Array, Backend
from anypca._data.base import ROWS, Request, Source, Visit, Walk, add
from anypca._data.memory import Resident, resident
from anypca._centring.statistics import Statistics


class Chunked(Source):
    """Each piece is a source of its own, and the results are merged."""

    fetch_cost = 400.0

    def fold_pieces(self, work: Callable[[Resident], Any], axis: int) -> Any:
        raise NotImplementedError

    def statistics(self, request: Request) -> Statistics:
        def work(piece: Resident) -> Statistics | None:
            return piece.statistics(request) if piece.count.weight else None

        found: Statistics = self.fold_pieces(work, ROWS)
        return found

    def fold(self, visit: Visit, walk: Walk) -> Any:
        return self.fold_pieces(lambda piece: piece.fold(visit, walk), walk.axis)


class StoreSource(Chunked):
    """Anything whose slices are NumPy arrays, such as h5py and zarr arrays."""

    #: The most that is read at once in order to take whole chunks of the store.
    max_aligned_bytes = 256 * MB

    def __init__(self, be: Backend, store: Any, weights: Array | None) -> None:
        single = HOST.is_single(store.dtype)
        super().__init__(be, tuple(store.shape), be.xp.float32 if single else be.wide, weights)
        self.store = store

    def _step(self, axis: int) -> int:
        line_bytes = self.shape[1 - axis] * max(4, self.store.dtype.itemsize)
        step = max(1, self.be.block_budget // line_bytes)
        chunk = (getattr(self.store, "chunks", None) or (1, 1))[axis]
        if chunk * line_bytes <= self.max_aligned_bytes:
            return int(max(chunk, step - step % chunk))
        return int(max(step, self.max_aligned_bytes // line_bytes))

    def fold_pieces(self, work: Callable[[Resident], Any], axis: int) -> Any:
        total, length, step = None, self.shape[axis], self._step(axis)
        with self.one_pass(length, "rows" if axis == ROWS else "columns"):
            for start in range(0, length, step):
                span = slice(start, min(start + step, length))
                total = add(total, work(self._piece(span, axis)))
                if self.advance:
                    self.advance(span.stop - start)
        return total

    def _piece(self, span: slice, axis: int) -> Resident:
        rows, columns = (span, slice(0, None)) if axis == ROWS else (slice(0, None), span)
        data = self.be.from_numpy(np.asarray(self.store[rows, columns]))
        weights = None if self.weights is None else self.weights[rows]
        piece = resident(self.be, data, weights, (rows.start, columns.start))
        piece.names = self.names
        return piece
