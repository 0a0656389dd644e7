"""A source is a way to walk over the data in blocks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from anypca._backends import Array, Backend, DType
from anypca._labels import Names
from anypca._accuracy import DOUBLE, ONE_PASS_DOUBLE, RUN, Precision
from anypca._data.weights import count_of
from anypca._centring.statistics import Statistics

ROWS, COLUMNS = 0, 1


class Block(NamedTuple):
    """Some whole rows or whole columns, dense or sparse, and where they lie."""

    data: Any
    weights: Array | None
    rows: slice
    columns: slice

    def row_weights(self, be: Backend, dtype: DType) -> Array:
        if self.weights is None:
            return be.full((self.data.shape[0],), 1.0, dtype)
        return be.cast(self.weights, dtype)


class Walk(NamedTuple):
    """What a pass needs of its blocks."""

    dtype: DType
    #: Cells that each block reads or writes beside its own. Blocks are made to dwarf them.
    result_cells: int = 0
    axis: int = ROWS
    dense: bool = False


class Request(NamedTuple):
    """Which statistics are wanted."""

    dtype: DType
    scatter: bool
    gaps: bool
    #: Whether a column that is tiny beside the others still needs all its digits.
    each_column: bool
    #: Whether the rows cannot be read again to correct the sums.
    final: bool = False


Visit: TypeAlias = Callable[[Iterable[Block]], Any]


def add(first: Any, second: Any) -> Any:
    """Combine two results of a pass: tuples part by part, anything else by ``+``."""
    if first is None or second is None:
        return second if first is None else first
    if type(first) is tuple:
        return tuple(map(add, first, second))
    return first + second


def accumulate(be: Backend, totals: tuple[Array, ...] | None, terms: tuple[Array, ...]) -> Any:
    """Add freshly made arrays to their running sums."""
    return tuple(map(be.accumulate, totals or (None,) * len(terms), terms))


class Source:
    """Data of one kind."""

    #: Whether the data can be read, and read by columns. Moments hold no data.
    has_rows = True
    has_columns = True
    #: Operations that fetching one cell takes, beyond reading it from memory.
    fetch_cost = 0.0
    #: Whether products should be formed in the widest float from the start.
    prefers_wide = False
    #: Stored cells, if the data is sparse.
    nonzeros: int | None = None
    names: Names | None = None
    #: The `Backend.grain` of the data as given: one number, or a NumPy array of one a column.
    grain: Any = 0.0
    #: The most terms of a cross product's entry that are added one after another.
    run = RUN
    #: Whether a fit should leave its statistics in `summed`, if they hold the scatter matrix.
    resumable = False
    summed: Statistics | None = None
    progress = False
    passes = 0
    advance: Callable[[int], Any] | None = None

    def __init__(
        self, be: Backend, shape: tuple[int, int], dtype: DType, weights: Array | None = None
    ) -> None:
        #: The backend that computes, and the dtype of the model.
        self.be, self.shape, self.dtype = be, shape, dtype
        self.local_cells = shape[0] * shape[1]
        self.weights, self.count = weights, count_of(be, weights, shape[0])

    @property
    def promise(self) -> Precision:
        """The accuracy owed for this data."""
        promise = self.be.precision(self.dtype)
        return ONE_PASS_DOUBLE if promise is DOUBLE and not self.has_rows else promise

    def statistics(self, request: Request) -> Statistics:
        raise NotImplementedError

    def fold(self, visit: Visit, walk: Walk) -> Any:
        """Make one pass: call `visit` on runs of blocks, and `add` the results in order."""
        raise NotImplementedError

    def sum(self, terms: Callable[[Block], tuple[Array, ...]], walk: Walk) -> Any:
        """Sum arrays over all blocks, in the widest float."""
        be = self.be

        def visit(blocks: Iterable[Block]) -> Any:
            totals = None
            for block in blocks:
                totals = accumulate(be, totals, terms(block))
            return totals

        return self.fold(visit, walk)

    def map_rows(
        self, function: Callable[[Block], Array], like: Array, walk: Walk, out: Any
    ) -> Any:
        """Stack the results for all rows, each shaped and typed as `like` but for its length."""
        if out is None:
            out = self.be.writable((self.shape[0], *like.shape[1:]), like.dtype)
        if out is None:
            return self.be.xp.concat(self.fold(lambda blocks: [*map(function, blocks)], walk))

        def visit(blocks: Iterable[Block]) -> None:
            for block in blocks:
                out[block.rows, ...] = function(block)

        self.fold(visit, walk)
        return out

    @contextmanager
    def one_pass(self, steps: int | None, unit: str = "rows") -> Iterator[None]:
        """Count a pass, and offer `advance` while its progress bar is shown."""
        self.passes += 1
        with progress_bar(self.progress, f"PCA pass {self.passes}", steps, unit) as self.advance:
            yield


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
