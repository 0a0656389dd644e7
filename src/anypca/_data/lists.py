"""Rows that come as lists: one column of them in a table, or a Python list of arrays."""

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from anypca._backends import HOST, HostArray, backend_of, is_a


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
    return isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0


def stacked(rows: Sequence[Any]) -> Any:
    """Return a sequence of equally long rows as one array, in the library of the first."""
    _check(np.fromiter((len(row) if _is_row(row) else -1 for row in rows), np.intp, len(rows)))
    backend = backend_of(rows[0])
    return rows if backend is HOST else backend.xp.stack(list(rows))


def of_column(column: Any) -> Any:
    """Return a pandas, polars or Arrow column of lists as a matrix, and None for anything else."""
    if is_a(column, "pandas", "Series"):
        if hasattr(column.dtype, "pyarrow_dtype"):
            return of_column(sys.modules["pyarrow"].array(column.array))
        values = column.to_numpy() if column.dtype == object else ()
        first = next((value for value in values if value is not None and value is not np.nan), None)
        return stacked(values.tolist()) if _is_row(first) else None  # type: ignore[union-attr]
    if is_a(column, "polars", "Series") and hasattr(column.dtype, "inner") and len(column):
        fixed = hasattr(column.dtype, "size")
        width = _check(
            (column.arr if fixed else column.list).len().cast(int).fill_null(-1).to_numpy()
        )
        return (column if fixed else column.list.to_array(width)).to_numpy()
    if is_a(column, "pyarrow", "ChunkedArray") and hasattr(column.type, "value_field"):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if is_a(column, "pyarrow", "Array") and hasattr(column, "value_lengths") and len(column):
        width = _check(column.value_lengths().fill_null(-1).to_numpy())
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), width)
    return None
