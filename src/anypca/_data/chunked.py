"""Data that is in memory only a piece at a time: files, and host data sent to a device."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from anypca._backends import HOST, MB, Array, Backend
from anypca._data.base import ROWS, Facts, Source, add
from anypca._data.cells import Sparse
from anypca._data.memory import SPARSE_BLOCK_ROWS, Resident, resident
from anypca._ledger import host_guard

#: A GPU's link is at full speed long before this, and three such pieces are pinned at a time.
_MAX_PIECE = 128 * MB


class StoreSource(Source):
    """Anything whose slices are NumPy arrays or SciPy matrices, such as h5py and zarr arrays."""

    #: The most that is read at once in order to take whole chunks of the store.
    max_aligned_bytes = 256 * MB
    fetches = 1

    def __init__(self, backend: Backend, store: Any, facts: Facts, weights: Array | None) -> None:
        is_float32 = HOST.gives_float32(store.dtype)
        super().__init__(
            backend,
            tuple(store.shape),
            backend.float_of(is_float32),
            facts,
            weights,
        )
        self.store, self.nonzeros = store, getattr(store, "nonzeros", None)
        if self.nonzeros is not None:
            self.has_columns, self.run = False, SPARSE_BLOCK_ROWS

    def _step(self, axis: int) -> int:
        line_bytes = self.shape[1 - axis] * max(4, self.store.dtype.itemsize)
        if self.nonzeros is not None:  # A stored cell has its column too.
            line_bytes = 1 + 12 * self.nonzeros // max(1, self.shape[0])
        step = max(1, min(self.backend.block_budget, _MAX_PIECE) // line_bytes)
        chunk = (getattr(self.store, "chunks", None) or (1, 1))[axis]
        if chunk * line_bytes <= self.max_aligned_bytes:
            return int(max(chunk, step - step % chunk))
        return int(max(step, self.max_aligned_bytes // line_bytes))

    def fold_pieces(self, work: Callable[[Resident], Any], axis: int) -> Any:
        total, length, step = None, self.shape[axis], self._step(axis)
        spans = [slice(start, min(start + step, length)) for start in range(0, length, step)]
        places = [
            (span, slice(0, None)) if axis == ROWS else (slice(0, None), span) for span in spans
        ]
        with (
            self.facts.passes.begin(length, "rows" if axis == ROWS else "columns") as advance,
            host_guard(self.backend),
            closing(self._sent(places)) as pieces,
        ):
            for rows, columns in places:
                weights = None if self.weights is None else self.weights[rows]
                corner, facts = (rows.start, columns.start), self.facts.of_piece()
                total = add(
                    total, work(resident(self.backend, next(pieces), facts, weights, corner))
                )
                if advance:
                    advance((rows, columns)[axis].stop - corner[axis])
        return total

    def _sent(self, places: list[tuple[slice, slice]]) -> Generator[Array, None, None]:
        """Yield the pieces. While a GPU works on one, the next is on its way."""
        pending: list[Callable[[], Any]] = []
        try:
            for place in places:
                piece = self.store[place]
                if self.nonzeros is None:
                    pending.append(self.backend.upload(np.asarray(piece)))
                else:
                    pending.append(partial(Sparse.of(HOST, piece).on, self.backend))
                if len(pending) > self.backend.is_remote:
                    yield pending.pop(0)()
            while pending:
                yield pending.pop()()
        finally:
            for arrival in pending:  # Memory must not be freed while it is being written to.
                arrival()
