"""Dask arrays: each chunk is reduced where it lies, and the results are merged in a tree."""

import functools
import math
import uuid
from collections.abc import Callable
from typing import Any

import dask
import numpy as np

from anypca._backends import ANY_SIZE, Array, Backend
from anypca._data.base import ROWS, Block, Facts, Passes, Source, Walk, add
from anypca._data.inputs import open_input
from anypca._data.memory import SPARSE_BLOCK_ROWS, Resident, resident
from anypca._data.opened import Input

_FAN_IN = 4
#: Chunks joined into whole rows or columns are cut down to about this many cells.
_JOINED_CELLS = 2**24


def _on_chunk(work: Callable[[Resident], Any], chunk: Any, weights: Any, corner: Any) -> Any:
    opened = open_input(chunk, view=False)
    if 0 in opened.data.shape:
        return None
    with opened.backend.guard(math.prod(opened.data.shape)), opened.backend.threads.one_core():
        return work(resident(opened.backend, opened.data, Facts(Passes()), weights, corner))


def _merge(backend: Backend, *parts: Any) -> Any:
    with backend.guard(ANY_SIZE):
        return functools.reduce(add, parts)


def _map_chunk(
    chunk: Any, function: Any, like: Array, walk: Walk, weights: Any, block_info: Any
) -> Array:
    top, bottom = block_info[0]["array-location"][0]

    def work(piece: Resident) -> Any:
        return piece.fold(lambda blocks: [*map(function, blocks)], walk)

    parts = _on_chunk(work, chunk, None if weights is None else weights[top:bottom], (top, 0))
    return like if parts is None else open_input(like).backend.xp.concat(parts)


class DaskSource(Source):
    """A Dask array of dense or sparse chunks."""

    fetches = 5
    prefers_wide = True  # So that steep float32 data, too, is read only once.

    def __init__(self, opened: Input, facts: Facts, weights: Array | None) -> None:
        backend: Backend = opened.backend
        super().__init__(
            backend, opened.data.shape, backend.working_dtype(opened.dtype), facts, weights
        )
        self.array = opened.data
        if open_input(self.array._meta).kind == "sparse":
            # Counting would cost a pass. The plan only needs to know that the data is sparse.
            self.nonzeros = math.prod(self.shape) // 20
            self.run = SPARSE_BLOCK_ROWS

    def _whole_lines(self, axis: int) -> Any:
        """Return the array in chunks of whole rows or whole columns."""
        across = 1 - axis
        if self.array.numblocks[across] == 1:
            return self.array
        at_most = max(1, _JOINED_CELLS // self.shape[across])
        fitting = max(self.array.chunks[axis]) <= at_most
        return self.array.rechunk(
            {axis: self.array.chunks[axis] if fitting else at_most, across: -1}
        )

    def fold_pieces(self, work: Callable[[Resident], Any], axis: int) -> Any:
        array = self._whole_lines(axis)
        edges = np.cumsum((0, *array.chunks[axis])).tolist()
        # One task holds the work, and with it any basis, so that it travels once per worker.
        shared = dask.delayed(functools.partial(_on_chunk, work), traverse=False)
        parts = []
        for chunk, start, stop in zip(array.to_delayed().ravel(), edges, edges[1:], strict=False):
            rows, corner = (slice(start, stop), (start, 0)) if axis == ROWS else (..., (0, start))
            weights = None if self.weights is None else self.weights[rows]
            parts.append(dask.delayed(_call)(shared, chunk, weights, corner))
        leaves = parts
        while len(parts) > 1:
            groups = range(0, len(parts), _FAN_IN)
            parts = [dask.delayed(_merge)(self.backend, *parts[at : at + _FAN_IN]) for at in groups]
        with self.facts.passes.begin(len(leaves), "chunks") as advance:
            return self._compute(parts[0], leaves, advance)

    def _compute(self, result: Any, leaves: list[Any], advance: Any) -> Any:
        if advance is None:
            return result.compute()
        client: Any = getattr(dask.base.get_scheduler(), "__self__", None)
        if hasattr(client, "compute"):
            from distributed import as_completed

            future, *done = client.compute([result, *map(dask.delayed(type), leaves)])
            for _ in as_completed(done):
                advance(1)
            return future.result()
        from dask.callbacks import Callback

        keys = {leaf.key for leaf in leaves}
        with Callback(posttask=lambda key, *_: advance(key in keys)):
            return result.compute(optimize_graph=False)

    def map_rows(
        self, function: Callable[[Block], Array], like: Array, walk: Walk, out: Any
    ) -> Any:
        array = self._whole_lines(ROWS)
        lazy = array.map_blocks(
            functools.partial(
                _map_chunk, function=function, like=like, walk=walk, weights=self.weights
            ),
            chunks=(array.chunks[0], *((size,) for size in like.shape[1:])),
            drop_axis=[1] if like.ndim == 1 else [],
            meta=like,
            name=f"anypca-{uuid.uuid4().hex}",
        )
        if out is None:
            return lazy
        lazy.store(out)
        return out


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
