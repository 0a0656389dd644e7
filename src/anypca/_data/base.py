"""A source is a way to walk over the data in blocks."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from anypca._accuracy import DOUBLE, ONE_PASS_DOUBLE, RUN, Precision
from anypca._backends import Array, Backend, DType
from anypca._data.weights import Count, count_of
from anypca._labels import Names
from anypca._layout import Layout
from anypca._ledger import ledger_for

ROWS, COLUMNS = 0, 1


class Block(NamedTuple):
    """Some whole rows or whole columns, dense or sparse, and where they lie."""

    data: Any
    weights: Array | None
    rows: slice
    columns: slice

    def row_weights(self, backend: Backend, dtype: DType) -> Array:
        if self.weights is None:
            return backend.full((self.data.shape[-2],), 1.0, dtype)
        return backend.cast(self.weights, dtype)


class Walk(NamedTuple):
    """What a pass needs of its blocks."""

    dtype: DType
    #: Cells that each block reads or writes beside its own. Blocks are made to dwarf them.
    result_cells: int = 0
    axis: int = ROWS
    dense: bool = False


class Passes:
    """Counts the passes over a source, and shows a bar for each if asked to."""

    def __init__(self, shown: bool = False, count: int = 0) -> None:
        self.shown, self.count = shown, count

    def begin(self, steps: int, unit: str = "rows") -> AbstractContextManager[Any]:
        """Return a context that gives the function to advance the bar, or None."""
        self.count += 1
        return progress_bar(self.shown, f"PCA pass {self.count}", steps, unit)


class Facts(NamedTuple):
    """What is known of a source beside its numbers."""

    passes: Passes
    names: Names | None = None
    #: The `Backend.grain` of the data as given: one number, or a NumPy array of one a column.
    grain: Any = 0.0
    traced: bool = False
    layout: Layout | None = None

    def of_piece(self) -> "Facts":
        return self._replace(passes=Passes())


type Visit = Callable[[Iterable[Block]], Any]


def add(first: Any, second: Any) -> Any:
    """Combine two results of a pass: tuples part by part, anything else by ``+``."""
    if first is None or second is None:
        return second if first is None else first
    if type(first) is tuple:
        return tuple(map(add, first, second))
    return first + second


def accumulate(backend: Backend, totals: tuple[Array, ...] | None, terms: tuple[Array, ...]) -> Any:
    """Add freshly made arrays to their running sums."""
    return tuple(map(backend.accumulate, totals or (None,) * len(terms), terms))


class Source:
    """Data of one kind, of shape ``(*stack, *shape)``. It does not change once it is made."""

    #: Whether the data can be read, and read by columns. Moments hold no data.
    has_rows = True
    has_columns = True
    #: What a pass pays for each cell beyond reading it from memory, as a multiple of `Costs.fetch`.
    fetches = 0
    #: Whether products should be formed in the widest float from the start.
    prefers_wide = False
    #: Stored cells, if the data is sparse.
    nonzeros: int | None = None
    #: The most terms of a cross product's entry that are added in turn, if not the backend's.
    run = RUN

    def __init__(
        self,
        backend: Backend,
        shape: tuple[int, ...],
        dtype: DType,
        facts: Facts,
        weights: Array | None = None,
        count: Count | None = None,
    ) -> None:
        #: The backend that computes, and the dtype of the model.
        self.backend, self.dtype = backend, dtype
        self.stack, self.shape, self.cells = shape[:-2], shape[-2:], math.prod(shape)
        self.facts, self.traced, self.weights = facts, facts.traced, weights
        #: The backend that holds its vectors of one number for each column or component.
        self.ledger = backend
        if backend.is_remote and not facts.traced:
            self.ledger = ledger_for(backend, math.prod(self.stack) * shape[-1])
        self.count = count_of(backend, weights, shape[-2]) if count is None else count

    @property
    def promise(self) -> Precision:
        """The accuracy owed for this data."""
        promise = self.backend.precision(self.dtype)
        return ONE_PASS_DOUBLE if promise is DOUBLE and not self.has_rows else promise

    def matrices(self, span: slice) -> "Source":
        """Return some matrices of a stack, counted through all its axes. One is no stack."""
        raise NotImplementedError

    def fold_pieces(self, work: Callable[[Any], Any], axis: int) -> Any:
        """Call `work` on each piece that is in memory at once, and `add` the results in order."""
        raise NotImplementedError

    def fold(self, visit: Visit, walk: Walk) -> Any:
        """Make one pass: call `visit` on runs of blocks, and `add` the results in order."""
        return self.fold_pieces(lambda piece: piece.fold(visit, walk), walk.axis)

    def sum(self, terms: Callable[[Block], tuple[Array, ...]], walk: Walk) -> tuple[Array, ...]:
        """Sum arrays over all blocks, in the widest float."""
        backend = self.backend

        def visit(blocks: Iterable[Block]) -> Any:
            totals = None
            for block in blocks:
                totals = accumulate(backend, totals, terms(block))
            return totals

        return tuple(self.fold(visit, walk))

    def map_rows(
        self, function: Callable[[Block], Array], like: Array, walk: Walk, out: Any
    ) -> Any:
        """Stack the results for all rows, each shaped and typed as `like` but for its length."""
        backend = self.backend
        if out is None and not backend.is_mutable:
            return backend.xp.concat(self.fold(lambda blocks: [*map(function, blocks)], walk))
        if out is None:
            out = backend.xp.empty(
                (self.shape[0], *like.shape[1:]), dtype=like.dtype, device=backend.device
            )

        def visit(blocks: Iterable[Block]) -> None:
            for block in blocks:
                out[block.rows, ...] = function(block)

        self.fold(visit, walk)
        return out


@contextmanager
def progress_bar(
    shown: bool, title: str, steps: int | None, unit: str
) -> Iterator[Callable[[int], Any] | None]:
    """Yield the function that advances a bar, or None if none is `shown`."""
    if not shown:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(total=steps, desc=title, unit=f" {unit}") as bar:
        yield bar.update
