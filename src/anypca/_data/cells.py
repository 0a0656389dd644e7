"""A sparse block that multiplies like a dense one, and cell-wise work on either kind."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from anypca._backends import Array, Backend, DType, as_row


class Sparse:
    """Compressed rows of any library. The arrays are never written to."""

    __array_ufunc__ = None  # Makes ``dense @ sparse`` come here.
    ndim = 2

    def __init__(self, backend: Backend, values: Array, columns: Array, starts: Array, width: int):
        self.backend, self.values, self.columns, self.starts = backend, values, columns, starts
        self.shape = (starts.shape[0] - 1, width)
        self.dtype = values.dtype

    @classmethod
    def of(cls, backend: Backend, matrix: Any) -> "Sparse":
        return cls(backend, *backend.sparse.parts(matrix), matrix.shape[1])

    @cached_property
    def native(self) -> Any:
        return self.backend.sparse.matrix(self.values, self.columns, self.starts, self.shape[1])

    @cached_property
    def native_transpose(self) -> Any:
        return self.backend.sparse.transpose(self.native)

    @property
    def T(self) -> "Sparse":
        return Sparse.of(self.backend, self.native_transpose)

    def __matmul__(self, dense: Array) -> Any:
        return self.native @ dense

    def __rmatmul__(self, dense: Array) -> Any:
        if dense.ndim == 1:
            return self.native_transpose @ dense
        return (self.native_transpose @ dense.T).T

    def with_values(self, values: Array) -> "Sparse":
        if values is self.values:
            return self
        return Sparse(self.backend, values, self.columns, self.starts, self.shape[1])

    def on(self, backend: Backend) -> "Sparse":
        parts = [backend.adopt(x, self.backend) for x in (self.values, self.columns, self.starts)]
        return Sparse(backend, parts[0], parts[1], parts[2], self.shape[1])

    def with_columns(self, places: Array, width: int) -> "Sparse":
        """Move each column to its entry of `places`, and drop those that then lie past `width`."""
        backend, xp = self.backend, self.backend.xp
        columns = backend.cast(places, self.columns.dtype)[self.columns]
        cells = xp.nonzero(columns < width)[0]
        starts = xp.searchsorted(cells, backend.cast(self.starts, cells.dtype))
        matrix = backend.sparse.matrix(self.values[cells], columns[cells], starts, width)
        return Sparse.of(backend, matrix)

    def rows(self, start: int, stop: int) -> "Sparse":
        starts = self.starts[start : stop + 1]
        first, last = int(starts[0]), int(starts[-1])
        values, columns = self.values[first:last], self.columns[first:last]
        return Sparse(self.backend, values, columns, starts - first, self.shape[1])

    def per_cell(self, per_row: Array) -> Array:
        """Return the entry of each stored cell's row."""
        cells = self.backend.arange(self.values.shape[0])
        return per_row[self.backend.xp.searchsorted(self.starts, cells, side="right") - 1]

    def dense(self) -> Array:
        floating = cast(self.backend, self, self.backend.working_dtype(self.dtype))
        return self.backend.sparse.dense(floating.native)

    def dense_runs(self) -> Iterator[tuple[slice, Array]]:
        """Yield the rows as dense blocks of bounded size."""
        step = max(1, self.backend.block_budget // (32 * self.shape[1]))
        for start in range(0, self.shape[0], step):
            stop = min(start + step, self.shape[0])
            yield slice(start, stop), self.rows(start, stop).dense()


def mapped(data: Any, function: Callable[..., Array], *per_column: Array) -> Any:
    """Apply ``function(cells, *their columns' values)``, which must keep 0 at 0."""
    if isinstance(data, Sparse):
        return data.with_values(function(data.values, *(v[data.columns] for v in per_column)))
    return function(data, *map(as_row, per_column))


def cast(backend: Backend, data: Any, dtype: DType) -> Any:
    if isinstance(data, Sparse):
        return data.with_values(backend.cast(data.values, dtype))
    return backend.cast(data, dtype)


def filled(backend: Backend, data: Any, values: Array) -> Any:
    """Replace NaN by the column's entry of `values`."""
    return mapped(
        data,
        lambda cells, fill: backend.xp.where(backend.xp.isnan(cells), fill, cells),
        values,
    )


def shifted(backend: Backend, data: Any, origin: Array, unit: Array | None = None) -> Any:
    """Return ``data / unit - origin``. Sparse data fills in only where `origin` is not 0."""
    xp, dtype = backend.xp, origin.dtype
    if unit is not None:
        data = mapped(cast(backend, data, unit.dtype), xp.divide, unit)
    if not isinstance(data, Sparse):
        return backend.shifted(data, origin)
    data, moved = cast(backend, data, dtype), xp.nonzero(origin)[0]
    if not moved.shape[0]:
        return data
    rows, width = data.shape
    values, columns = xp.tile(-origin[moved], (rows,)), xp.tile(moved, (rows,))
    shift = backend.sparse.matrix(values, columns, backend.arange(rows + 1) * moved.shape[0], width)
    return Sparse.of(backend, data.native + shift)


def weighted[Block: (Array, Sparse)](backend: Backend, data: Block, weights: Array | None) -> Block:
    """Multiply each row by the root of its weight, so that cross products carry the weight."""
    if weights is None:
        return data
    roots = backend.cast(backend.xp.sqrt(weights), data.dtype)
    if not isinstance(data, Sparse):
        return data * roots[:, None]
    return data.with_values(data.values * data.per_cell(roots))


def only_rows(backend: Backend, data: Any, counted: Array) -> Any:
    """Put 0 in the rows that do not count, because 0 times NaN or inf would not be 0."""
    zero = backend.full((), 0, data.dtype)
    if not isinstance(data, Sparse):
        return backend.xp.where(counted[:, None], data, zero)
    return data.with_values(backend.xp.where(data.per_cell(counted), data.values, zero))
