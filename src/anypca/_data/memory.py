"""Dense and sparse data that can be sliced without copying, memory maps included."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from anypca._backends import LARGE_WIDTH, MB, Array, Backend
from anypca._data.base import COLUMNS, ROWS, Block, Facts, Source, Visit, Walk, add
from anypca._data.cells import Sparse, only_rows
from anypca._data.weights import Count

#: Memory for the partial results of all threads. Past it, BLAS's own threads share one result.
_RESULT_BUDGET = 48 * MB
#: Operations that make a thread worth waking.
_WORK_PER_THREAD = 3e7
#: The dense cells that take as long to pass over as a sparse one.
_SPARSE_CELL = 8
#: What a sparse product reads and writes for each column, and the cells that a line must have to
#: cost as much as its own upkeep.
_THIN_ROW_BYTES, _LEAST_ROW = 64, 4
#: So few cells are one block on any device.
_ONE_BLOCK = 2**10
#: Sparse products add up row by row, which float32 can only do for so long.
SPARSE_BLOCK_ROWS = 2**16


class Resident(Source):
    """What the two kinds share: their place in larger data, weights and threads."""

    def __init__(
        self,
        backend: Backend,
        data: Any,
        facts: Facts,
        weights: Array | None = None,
        corner: tuple[int, int] = (0, 0),
        count: Count | None = None,
    ) -> None:
        super().__init__(
            backend, tuple(data.shape), backend.working_dtype(data.dtype), facts, weights, count
        )
        self.data, self.corner = data, corner
        if isinstance(data, Sparse):
            self.nonzeros = data.values.shape[0]
            self.run = max(self.run, min(self.shape[0], SPARSE_BLOCK_ROWS))

    def fold_pieces(self, work: Callable[[Any], Any], axis: int) -> Any:
        return work(self)

    def block(self, data: Any, span: slice, axis: int = ROWS) -> Block:
        """Wrap the rows or columns `span` of this source."""
        (top, left), (n, d) = self.corner, self.shape
        if axis == COLUMNS:
            columns = slice(left + span.start, left + span.stop)
            return Block(data, self.weights, slice(top, top + n), columns)
        weights = None if self.weights is None else self.weights[span]
        return Block(data, weights, slice(top + span.start, top + span.stop), slice(left, left + d))

    def workers(self, cells: int, walk: Walk) -> int:
        """Return how many threads share a pass; 0 where BLAS should use its own."""
        work = cells * (self.backend.costs.stream + walk.result_cells / self.shape[1 - walk.axis])
        if work < 2 * _WORK_PER_THREAD:
            return 1
        workers = min(self.backend.threads.workers(), int(work / _WORK_PER_THREAD))
        fitting = _RESULT_BUDGET // (12 * walk.result_cells + 1)
        # Only a wide cross product keeps BLAS's own threads busier than a part of the cores.
        by_blas = walk.result_cells >= LARGE_WIDTH**2 and 2 * fitting <= workers
        return 0 if by_blas or not fitting else min(workers, fitting)

    def share_out(
        self, visit: Visit, runs: Sequence[Iterable[Block]], walk: Walk, blas: bool
    ) -> Any:
        threads, passes = self.backend.threads, self.facts.passes
        if len(runs) == 1 and not (blas or passes.shown):  # Spares small fits the contexts.
            passes.count += 1
            return visit(self._served(runs[0], walk.axis, None))
        unit = "rows" if walk.axis == ROWS else "columns"
        with passes.begin(self.shape[walk.axis], unit) as advance:
            runs = [self._served(run, walk.axis, advance) for run in runs]
            if blas:
                with threads.all_cores():
                    return visit(runs[0])
            return functools.reduce(add, threads.map(visit, runs))

    def _served(self, blocks: Iterable[Block], axis: int, advance: Any) -> Iterator[Block]:
        backend, all_count = self.backend, self.count.is_known and self.count.rows == self.shape[0]
        for block in blocks:
            backend.threads.stop_if_abandoned()
            if not (all_count or block.weights is None):
                block = block._replace(data=only_rows(backend, block.data, block.weights != 0))
            yield block
            if advance:
                advance(block.data.shape[axis - 2])


class DenseSource(Resident):
    """A dense matrix, or a stack of them."""

    def matrices(self, span: slice) -> Source:
        flat = self.backend.xp.reshape(self.data, (math.prod(self.stack), *self.shape))
        data = flat[span.start if span.stop == span.start + 1 else span, ...]
        facts = self.facts if math.prod(self.stack) == 1 else self.facts.of_piece()
        return DenseSource(self.backend, data, facts, self.weights, count=self.count)

    def fold(self, visit: Visit, walk: Walk) -> Any:
        length, width = self.shape[walk.axis], self.shape[1 - walk.axis]
        # A compiler cuts up the work itself, and `matrices` cuts up a stack.
        if self.traced or self.stack or self.cells <= _ONE_BLOCK:
            whole = self.block(self.data[...], slice(0, length), walk.axis)
            return self.share_out(visit, [[whole]], walk, blas=False)
        workers = self.workers(length * width, walk)
        shares = max(1, workers)
        line_bytes = width * self.backend.precision(walk.dtype).bytes
        step = max(self.backend.best_block // line_bytes, 16 * walk.result_cells // width)
        step = max(1, min(step, self.backend.block_budget // (shares * line_bytes)))
        step -= step % 64 if step > 64 else 0
        share = -(-length // shares)
        runs = [
            self._blocks(start, min(start + share, length), step, walk.axis)
            for start in range(0, length, share)
        ]
        return self.share_out(visit, runs, walk, blas=not workers)

    def _blocks(self, first: int, last: int, step: int, axis: int) -> Iterator[Block]:
        for start in range(first, last, step):
            span = slice(start, min(start + step, last))
            yield self.block(self.data[span, :] if axis == ROWS else self.data[:, span], span, axis)


class SparseSource(Resident):
    """A sparse matrix. It is centred implicitly, except where a mean exceeds the spread."""

    def _workers(self, walk: Walk) -> int:
        return self.workers(_SPARSE_CELL * (self.nonzeros or 0), walk)

    @functools.cached_property
    def row_blocks(self) -> list[Block]:
        n, workers = self.shape[0], self._workers(Walk(self.dtype))
        pieces = max(
            n / SPARSE_BLOCK_ROWS, 16 * workers * (self.nonzeros or 0) / self.backend.block_budget
        )
        step = -(-n // (workers * max(1, math.ceil(pieces / workers))))
        spans = [slice(start, min(start + step, n)) for start in range(0, n, step)]
        return [self.block(self.data.rows(span.start, span.stop), span) for span in spans]

    def _one_panel(self) -> list[Block]:
        return [self.block(self.data, slice(0, self.shape[1]), COLUMNS)]

    @functools.cached_property
    def column_blocks(self) -> list[Block]:
        """A copy in panels of about equal work, whose part of a thin matrix stays in the cache."""
        (n, d), backend, stored = self.shape, self.backend, self.nonzeros or 0
        count = min(d * _THIN_ROW_BYTES // backend.best_block, stored // (_LEAST_ROW * n))
        workers = self._workers(Walk(self.dtype))
        count = -(-max(1, count) // workers) * workers
        if count == 1:
            return self._one_panel()
        columns = self.data.T
        work = backend.to_numpy(columns.starts) + _LEAST_ROW * np.arange(d + 1)
        edges = np.unique(np.searchsorted(work, np.linspace(0, work[-1], count + 1))).tolist()
        pairs = itertools.pairwise(edges)
        return [self.block(columns.rows(a, b).T, slice(a, b), COLUMNS) for a, b in pairs]

    def fold(self, visit: Visit, walk: Walk) -> Any:
        if walk.axis == ROWS:
            blocks = self.row_blocks
        else:  # Each panel would add a whole Gram matrix.
            is_thin = walk.result_cells < self.shape[0] ** 2
            blocks = self.column_blocks if is_thin else self._one_panel()
        workers = self._workers(walk)
        share = -(-len(blocks) // max(1, workers))
        runs: list[Iterable[Block]] = [
            blocks[at : at + share] for at in range(0, len(blocks), share)
        ]
        if walk.dense:
            runs = [self._densified(run) for run in runs]
        return self.share_out(visit, runs, walk, blas=not workers)

    def _densified(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            top = block.rows.start - self.corner[0]
            for span, data in block.data.dense_runs():
                yield self.block(data, slice(top + span.start, top + span.stop))


def resident(backend: Backend, data: Any, facts: Facts, *rest: Any, **named: Any) -> Resident:
    """Return the source for a dense or sparse matrix in memory."""
    return (SparseSource if isinstance(data, Sparse) else DenseSource)(
        backend, data, facts, *rest, **named
    )
