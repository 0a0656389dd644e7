"""Rows that come as lists: one column of them in a table, or a Python list of arrays."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from anypca._backends import HOST, HostArray, backend_of, is_a
from anypca._labels import are_same, column_order


def _refuse_row(row: int, length: int | None, width: int) -> NoReturn:
    found = "is null" if length is None else f"has {length} numbers, but row 0 has {width}"
    raise ValueError(f"Row {row} {found}. Drop that row, or give all rows the same length.")


def _check(lengths: HostArray) -> int:
    """Return the length of all rows, of which a null one has -1."""
    if len(bad := np.flatnonzero((lengths < 0) | (lengths != lengths[0]))):
        length = int(lengths[bad[0]])
        _refuse_row(int(bad[0]), None if length < 0 else length, int(lengths[0]))
    return int(lengths[0])


def _is_row(value: Any) -> bool:
    listed = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return listed or len(getattr(value, "shape", ())) > 0


def first(values: Iterable[Any]) -> Any:
    """Return the first value that is not null."""
    return next((value for value in values if value is not None and value is not np.nan), None)


def stacked(rows: Sequence[Any]) -> Any:
    """Return a sequence of equally long rows as one array, in the library of the first."""
    head = rows[0]
    if len({*map(type, rows)}) == 1 and (type(head) is np.ndarray or backend_of(head) is not HOST):
        with suppress(RuntimeError, ValueError):  # Looking at each row takes as long as a fit.
            return np.asarray(rows) if type(head) is np.ndarray else _joined(rows)
    _check(np.fromiter((len(row) if _is_row(row) else -1 for row in rows), np.intp, len(rows)))
    if all(is_a(row, "pandas", "Series") for row in rows) and are_same(head.index, rows[-1].index):
        return [
            row.iloc[column_order(row.index, head.index)]
            if not row.index.equals(head.index)
            else row
            for row in rows
        ]
    return _joined(rows)


def _joined(rows: Sequence[Any]) -> Any:
    backend = backend_of(rows[0])
    return rows if backend is HOST else backend.xp.stack(list(rows))


def of_column(column: Any) -> Any:
    """Return a pandas, polars or Arrow column of lists as a matrix, and None for anything else."""
    if is_a(column, "pandas", "Series") and hasattr(column.dtype, "pyarrow_dtype"):
        column = sys.modules["pyarrow"].array(column.array)
    if is_a(column, "pandas", "Series") or isinstance(column, np.ndarray):
        holds_rows = column.dtype == object and column.ndim == 1 and _is_row(first(column))
        return stacked(column.tolist()) if holds_rows else None
    if is_a(column, "polars", "Series") and hasattr(column.dtype, "inner") and len(column):
        fixed = hasattr(column.dtype, "size")
        width = _check(
            (column.arr if fixed else column.list).len().cast(int).fill_null(-1).to_numpy()
        )
        return (column if fixed else column.list.to_array(width)).to_numpy()
    if is_a(column, "pyarrow", "ChunkedArray") and not sys.modules["pyarrow"].types.is_primitive(
        column.type
    ):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    column = column.storage if is_a(column, "pyarrow", "FixedShapeTensorArray") else column
    if is_a(column, "pyarrow", "Array") and hasattr(column, "value_lengths") and len(column):
        width = _check(column.value_lengths().fill_null(-1).to_numpy())
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), width)
    return None
