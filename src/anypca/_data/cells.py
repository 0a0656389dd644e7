"""A sparse block that multiplies like a dense one, and cell-wise work on either kind."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from anypca._backends import Array, Backend, DType
from anypca._backends.base import CrossSum

#: Multiplications in one call of a sparse product: a fraction of a second.
_PANEL_WORK = 2e7


class Sparse:
    """Compressed rows of any library. The arrays are never written to."""

    __array_ufunc__ = None  # Makes ``dense @ sparse`` come here.
    ndim = 2

    def __init__(self, be: Backend, values: Array, columns: Array, starts: Array, width: int):
        self.be, self.values, self.columns, self.starts = be, values, columns, starts
        self.shape = (starts.shape[0] - 1, width)
        self.dtype = values.dtype

    @classmethod
    def of(cls, be: Backend, matrix: Any) -> "Sparse":
        return cls(be, *be.csr_parts(matrix), matrix.shape[1])

    @cached_property
    def native(self) -> Any:
        return self.be.csr(self.values, self.columns, self.starts, self.shape[1])

    @cached_property
    def native_transpose(self) -> Any:
        return self.be.sparse_transpose(self.native)

    @property
    def T(self) -> "Sparse":
        return Sparse.of(self.be, self.native_transpose)

    def __matmul__(self, dense: Array) -> Array:
        return self.native @ dense

    def __rmatmul__(self, dense: Array) -> Array:
        if dense.ndim == 1:
            return self.native_transpose @ dense
        return (self.native_transpose @ dense.T).T

    def with_values(self, values: Array) -> "Sparse":
        if values is self.values:
            return self
        return Sparse(self.be, values, self.columns, self.starts, self.shape[1])

    def rows(self, start: int, stop: int) -> "Sparse":
        starts = self.starts[start : stop + 1]
        first, last = int(starts[0]), int(starts[-1])
        values, columns = self.values[first:last], self.columns[first:last]
        return Sparse(self.be, values, columns, starts - first, self.shape[1])

    def per_cell(self, per_row: Array) -> Array:
        """Return the entry of each stored cell's row."""
        cells = self.be.arange(self.values.shape[0])
        return per_row[self.be.xp.searchsorted(self.starts, cells, side="right") - 1]

    def dense(self) -> Array:
        floating = cast(self.be, self, self.be.working_dtype(self.dtype))
        return self.be.densify(floating.native)

    def dense_runs(self) -> Iterator[tuple[slice, Array]]:
        """Yield the rows as dense blocks of bounded size."""
        step = max(1, self.be.block_budget // (32 * self.shape[1]))
        for start in range(0, self.shape[0], step):
            stop = min(start + step, self.shape[0])
            yield slice(start, stop), self.rows(start, stop).dense()


def mapped(be: Backend, data: Any, function: Callable[..., Array], *per_column: Array) -> Any:
    """Apply ``function(cells, *their columns' values)``, which must keep 0 at 0."""
    if isinstance(data, Sparse):
        return data.with_values(function(data.values, *(v[data.columns] for v in per_column)))
    return function(data, *per_column)


def cast(be: Backend, data: Any, dtype: DType) -> Any:
    return mapped(be, data, lambda cells: be.cast(cells, dtype))


def filled(be: Backend, data: Any, values: Array) -> Any:
    """Replace NaN by the column's entry of `values`."""
    return mapped(
        be, data, lambda cells, fill: be.xp.where(be.xp.isnan(cells), fill, cells), values
    )


def shifted(be: Backend, data: Any, origin: Array, unit: Array | None = None) -> Any:
    """Return ``data / unit - origin``. Sparse data fills in only where `origin` is not 0."""
    xp, dtype = be.xp, origin.dtype
    if unit is not None:
        data = mapped(be, cast(be, data, dtype), xp.divide, be.cast(unit, dtype))
    if not isinstance(data, Sparse):
        return be.shifted(data, origin)
    data, moved = cast(be, data, dtype), xp.nonzero(origin)[0]
    if not moved.shape[0]:
        return data
    rows, width = data.shape
    values, columns = xp.tile(-origin[moved], (rows,)), xp.tile(moved, (rows,))
    shift = be.csr(values, columns, be.arange(rows + 1) * moved.shape[0], width)
    return Sparse.of(be, data.native + shift)


def weighted(be: Backend, data: Any, weights: Array | None) -> Any:
    """Multiply each row by the root of its weight, so that cross products carry the weight."""
    if weights is None:
        return data
    roots = be.cast(be.xp.sqrt(weights), data.dtype)
    if not isinstance(data, Sparse):
        return data * roots[:, None]
    return data.with_values(data.values * data.per_cell(roots))


def only_rows(be: Backend, data: Any, counted: Array) -> Any:
    """Put 0 in the rows that do not count, because 0 times NaN or inf would not be 0."""
    zero = be.full((), 0, data.dtype)
    if not isinstance(data, Sparse):
        return be.xp.where(counted[:, None], data, zero)
    return data.with_values(be.xp.where(data.per_cell(counted), data.values, zero))


def _split(data: Sparse) -> tuple[Sparse, Sparse]:
    """Return the first 18 bits of each float64 cell, and the rest (Veltkamp).

    A sparse product adds its terms one after another. With so few bits, like terms add exactly.
    """
    stretched = data.values * (2.0**35 + 1)
    head = stretched - (stretched - data.values)
    return data.with_values(head), data.with_values(data.values - head)


def column_sums(be: Backend, weights: Array, data: Any, exact: bool = False) -> Array:
    """Return ``weights @ data`` in the widest float; if `exact`, with no error that adds up."""
    if not isinstance(data, Sparse):
        return be.column_sums(weights, data)[0, :]
    if not exact:
        return weights @ data
    ones = be.xp.ones_like(weights)
    cells = data if be.all(weights == 1) else data.with_values(data.values * data.per_cell(weights))
    head, tail = _split(cells)
    return ones @ head + ones @ tail


def add_cross(total: CrossSum, data: Any, exact: bool = False) -> None:
    """Add ``data.T @ data`` to a running sum; if `exact`, with no sparse error that adds up."""
    if not isinstance(data, Sparse):
        total.add(data)
    elif data.values.shape[0] >= data.be.dense_product_fill * data.shape[0] * data.shape[1]:
        for _, run in data.dense_runs():
            data.be.stop_if_abandoned()
            total.add(run)
    elif exact:
        head, tail = _split(data)
        add_cross(total, head)
        if not data.be.all(tail.values == 0):
            middle = data.with_values(head.values + tail.values / 2)
            _add_sparse_product(total, middle, tail)
            _add_sparse_product(total, tail, middle)
    else:
        _add_sparse_product(total, data, data)


def _add_sparse_product(total: CrossSum, left: Sparse, right: Sparse) -> None:
    """Add ``left.T @ right`` a panel of rows at a time, each small and soon done."""
    be, (rows, width), columns = left.be, left.shape, left.T
    work = left.values.shape[0] ** 2 / max(1, rows)
    panels = max(1.0, 32 * width * width / be.block_budget, work / _PANEL_WORK)
    step = max(1, int(width / panels))
    for start in range(0, width, step):
        be.stop_if_abandoned()
        panel = slice(start, min(start + step, width))
        product = columns.rows(panel.start, panel.stop).native @ right.native
        total.add_panel(panel, be.densify(product))
