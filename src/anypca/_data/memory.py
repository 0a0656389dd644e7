"""Dense and sparse data that can be sliced without copying, memory maps included."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anypca._backends import MB, Array, Backend
from anypca._data.base import COLUMNS, ROWS, Block, Request, Source, Visit, Walk, add
from anypca._data.cells import Sparse, only_rows
from anypca._centring.measure import measure
from anypca._centring.statistics import Statistics

#: Memory for the partial results of all threads. Past it, BLAS's own threads share one result.
_RESULT_BUDGET = 48 * MB
#: Operations that make a thread worth waking.
_WORK_PER_THREAD = 3e7


class Resident(Source):
    """What the two kinds share: their place in larger data, weights and threads."""

    def __init__(
        self, be: Backend, data: Any, weights: Array | None = None, corner: tuple[int, int] = (0, 0)
    ) -> None:
        super().__init__(be, tuple(data.shape), be.working_dtype(data.dtype), weights)
        self.data, self.corner = data, corner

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
        work = cells * (self.be.costs.stream + walk.result_cells / self.shape[1 - walk.axis])
        if work < 2 * _WORK_PER_THREAD:
            return 1
        workers = min(self.be.workers(), int(work / _WORK_PER_THREAD))
        return workers if 12 * walk.result_cells * workers <= _RESULT_BUDGET else 0

    def share_out(
        self, visit: Visit, runs: Sequence[Iterable[Block]], walk: Walk, blas: bool
    ) -> Any:
        runs = [self._served(run, walk.axis) for run in runs]
        if len(runs) == 1 and not (blas or self.progress):  # Spares small fits the contexts.
            self.passes += 1
            return visit(runs[0])
        with self.one_pass(self.shape[walk.axis], "rows" if walk.axis == ROWS else "columns"):
            if blas:
                with self.be.all_cores():
                    return visit(runs[0])
            return functools.reduce(add, self.be.map(visit, runs))

    def _served(self, blocks: Iterable[Block], axis: int) -> Iterator[Block]:
        be, all_count = self.be, self.count.rows == self.shape[0]
        for block in blocks:
            be.stop_if_abandoned()
            if not (all_count or block.weights is None):
                block = block._replace(data=only_rows(be, block.data, block.weights > 0))
            yield block
            if self.advance:
                self.advance(block.data.shape[axis])


class DenseSource(Resident):
    """A dense matrix."""

    def statistics(self, request: Request) -> Statistics:
        # With this many rows in the sample, one outlier cannot pull the origin too far.
        n, d = self.shape
        rows = min(max(32, 2 * math.isqrt(n)), max(4, self.be.block_budget // (16 * d)))
        if self.count.rows == n:
            sample = self.data[:: max(1, n // rows), :]
        else:
            counted = self.be.xp.nonzero(self.weights)[0][:: max(1, self.count.rows // rows)]
            sample = self.be.take_rows(self.data, counted)
        return measure(self, sample, self.count, request)

    def fold(self, visit: Visit, walk: Walk) -> Any:
        length, width = self.shape[walk.axis], self.shape[1 - walk.axis]
        workers = self.workers(length * width, walk)
        shares = max(1, workers)
        line_bytes = width * self.be.precision(walk.dtype).bytes
        step = max(self.be.best_block // line_bytes, 8 * walk.result_cells // width)
        step = max(1, min(step, self.be.block_budget // (shares * line_bytes)))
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

    #: Sparse products add up row by row, which float32 can only do for so long.
    max_block_rows = 2**16

    def __init__(
        self,
        be: Backend,
        data: Sparse,
        weights: Array | None = None,
        corner: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__(be, data, weights, corner)
        self.nonzeros = data.values.shape[0]
        self.run = max(self.run, min(self.shape[0], self.max_block_rows))

    def statistics(self, request: Request) -> Statistics:
        return measure(self, None, self.count, request._replace(dtype=self.be.wide))

    @functools.cached_property
    def row_blocks(self) -> list[Block]:
        n, workers = self.shape[0], self.be.workers()
        pieces = max(
            n / self.max_block_rows, 16 * workers * (self.nonzeros or 0) / self.be.block_budget
        )
        step = -(-n // (workers * max(1, math.ceil(pieces / workers))))
        spans = [slice(start, min(start + step, n)) for start in range(0, n, step)]
        return [self.block(self.data.rows(span.start, span.stop), span) for span in spans]

    def fold(self, visit: Visit, walk: Walk) -> Any:
        if walk.axis == COLUMNS:
            blocks = [self.block(self.data, slice(0, self.shape[1]), COLUMNS)]
        else:
            blocks = self.row_blocks
        workers = self.workers(8 * (self.nonzeros or 0), walk)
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


def resident(
    be: Backend, data: Any, weights: Array | None = None, corner: tuple[int, int] = (0, 0)
) -> Resident:
    """Return the source for a dense or sparse matrix in memory."""
    return (SparseSource if isinstance(data, Sparse) else DenseSource)(be, data, weights, corner)
