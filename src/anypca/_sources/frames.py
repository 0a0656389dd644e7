"""pandas, polars and Arrow tables, through narwhals."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from anypca._backends import Array
from anypca._sources.faults import listing

_DECIMAL_COMMA = re.compile(r"\s*[-+]?[\d. ']*\d,\d+([eE][-+]?\d+)?\s*")


def read_frame(table: Any, wanted: tuple[str, ...] | None) -> tuple[Array, tuple[str, ...], str]:
    """Return a table's numbers, column names and library, its columns in the order `wanted`."""
    if not nw.dependencies.is_into_dataframe(table):
        raise TypeError(
            f"This {type(table).__name__} of {type(table).__module__.partition('.')[0]} is not in "
            "memory. Collect or compute it first, or pass a Dask array, or batches to fit_batches."
        )
    pandas = nw.dependencies.is_pandas_dataframe(table)
    labels = table.columns.tolist() if pandas else getattr(table, "column_names", table.columns)
    names = tuple(map(str, labels))
    if len(set(names)) < len(names):
        repeated = [repr(name) for name, times in Counter(names).items() if times > 1]
        raise ValueError(f"Duplicate column names: {listing(repeated)}. Rename or drop them.")
    order = None if wanted is None or wanted == names else column_order(names, wanted)
    if pandas and all(isinstance(t, np.dtype) and t.kind in "fiu" for t in set(table.dtypes)):
        values, library = table.to_numpy(), "pandas"  # No copy, and no work per column.
    else:
        frame = nw.from_native(table.set_axis(names, axis=1) if pandas else table, eager_only=True)
        values, library = _numbers(frame), str(frame.implementation)
    return (
        (values, names, library) if order is None else (values[:, order], wanted or names, library)
    )


def column_order(names: tuple[str, ...], wanted: tuple[str, ...]) -> list[int]:
    """Return where each wanted column is, or raise for missing and extra ones."""
    place, known = {name: index for index, name in enumerate(names)}, set(wanted)
    problems = {
        "missing": [repr(name) for name in wanted if name not in place],
        "extra": [repr(name) for name in names if name not in known],
    }
    if any(problems.values()):
        found = "; ".join(f"{kind}: {listing(which)}" for kind, which in problems.items() if which)
        raise ValueError(
            f"The columns differ from those of the fit ({found}). Select the fitted columns."
        )
    return [place[name] for name in wanted]


def _numbers(frame: nw.DataFrame[Any]) -> Array:
    schema = frame.schema
    single = all(dtype == nw.Float32 for dtype in schema.values())
    values = np.empty(frame.shape, np.float32 if single else np.float64, order="F")
    refused = []
    for index, (name, dtype) in enumerate(schema.items()):
        column = frame.get_column(name)
        try:
            if dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown):
                missing = column.is_null().to_numpy()
                if missing.any():
                    values[:, index] = np.nan
                    values[~missing, index] = _real(column.drop_nulls().to_numpy())
                else:
                    values[:, index] = _real(column.to_numpy())
            elif column.null_count() == len(column):  # An empty column, which readers call text.
                values[:, index] = np.nan
            else:
                refused.append(column)
        except (TypeError, ValueError):
            refused.append(column)
    if refused:
        raise ValueError(_not_numbers(refused))
    return values


def _real(values: Array) -> Array:
    if values.dtype.kind not in "fiubO":
        raise TypeError(values.dtype)
    return values


def _not_numbers(columns: Sequence[nw.Series[Any]]) -> str:
    examples = {column.name: column.drop_nulls().head(100).to_list() for column in columns}
    described = [f"{c.name!r} ({c.dtype}, such as {examples[c.name][0]!r})" for c in columns]
    message = f"These columns are not numbers: {listing(described)}. Drop, index or encode them."
    commas = [
        repr(name)
        for name, values in examples.items()
        if any(isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value) for value in values)
    ]
    if commas:
        message += (
            f" {listing(commas)} seem to hold numbers with decimal commas or thousands separators: "
            "read the file with decimal=',' or thousands=',' (pandas), or decimal_comma=True "
            "(polars)."
        )
    return message


def row_frame(values: Array, columns: Sequence[str], like: Any) -> Any:
    """Return a table of the same library and with the same row index as `like`."""
    if nw.dependencies.is_pandas_dataframe(like):
        return type(like)(values, index=like.index, columns=list(columns), copy=False)
    backend = nw.get_native_namespace(like)
    return nw.from_numpy(values, schema=list(columns), backend=backend).to_native()


def row_series(values: Array, name: str, like: Any) -> Any:
    return row_frame(values[:, None], [name], like)[name]


def labelled_frame(columns: dict[str, Array], key: str, labels: Sequence[str], library: Any) -> Any:
    """Return a table with `labels` as its index or, in a library without one, its first column."""
    frame = nw.from_dict({key: list(labels), **columns}, backend=library)
    return nw.maybe_set_index(frame, key).to_native()
