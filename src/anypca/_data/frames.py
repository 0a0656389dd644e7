"""pandas, polars and Arrow tables, through narwhals."""

import importlib
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from anypca._backends import HOST, HostArray
from anypca._labels import Labels, Level, Names, column_order, listing

_DECIMAL_COMMA = re.compile(r"\s*[-+]?[\d. ']*\d,\d+([eE][-+]?\d+)?\s*")


def read_frame(
    table: Any, wanted: Names | None
) -> tuple[HostArray, Names, str, Any, HostArray | None]:
    """Return a table's numbers, labels, library, row index and grains, in the order `wanted`."""
    if not nw.dependencies.is_into_dataframe(table):
        raise TypeError(
            f"This {type(table).__name__} of {type(table).__module__.partition('.')[0]} is not in "
            "memory. Collect or compute it first, or pass a Dask array, or batches to fit_batches."
        )
    pandas = nw.dependencies.is_pandas_dataframe(table)
    names: Names = labels_of(table)
    if len(set(names)) < len(names):
        repeated = [repr(name) for name, times in Counter(names).items() if times > 1]
        raise ValueError(f"Duplicate column names: {listing(repeated)}. Rename or drop them.")
    order = None if wanted is None or wanted == names else column_order(names, wanted)
    dtypes, grains = set(table.dtypes) if pandas else set(), None
    if pandas and all(isinstance(t, np.dtype) and t.kind in "fiu" for t in dtypes):
        values, library = table.to_numpy(), "pandas"  # No copy, and no work per column.
        if len(dtypes) > 1:
            grain_of = {dtype: HOST.grain(dtype) for dtype in dtypes}
            grains = np.array([grain_of[dtype] for dtype in table.dtypes])
    else:
        texts = list(map(str, names))
        texts = texts if len(set(texts)) == len(texts) else list(map(repr, names))
        frame = nw.from_native(table.set_axis(texts, axis=1) if pandas else table, eager_only=True)
        (values, grains), library = _numbers(frame), str(frame.implementation)
    if wanted is not None and order is not None:
        values, names, grains = values[:, order], wanted, None if grains is None else grains[order]
    return values, names, library, table.index if pandas else None, grains


def labels_of(table: Any) -> Labels:
    if not nw.dependencies.is_pandas_dataframe(table):
        return Labels(getattr(table, "column_names", table.columns))
    index = table.columns
    levels = map(index.get_level_values, range(index.nlevels)) if index.nlevels > 1 else [index]
    return Labels.of(index.tolist(), map(_described, levels))


def _described(index: Any) -> Level:
    dtype = index.dtype
    if hasattr(dtype, "categories"):
        return Level(index.name, "category", None, tuple(index.categories.tolist()), index.ordered)
    frequency = getattr(index, "freqstr", None) if dtype.kind in "mM" else None
    return Level(index.name, str(dtype), frequency)


def _pandas_index(labels: Sequence[Hashable]) -> Any:
    pd, levels = nw.dependencies.get_pandas(), getattr(labels, "levels", ())

    def rebuilt(values: Sequence[Hashable], level: Level) -> Any:
        if level.categories is not None:
            return pd.CategoricalIndex(values, level.categories, level.ordered, name=level.name)
        try:
            index = pd.Index(values, level.dtype, name=level.name, tupleize_cols=False)
            return type(index)(index, freq=level.frequency) if level.frequency else index
        except (TypeError, ValueError):  # Not every dtype and frequency is rebuilt from its name.
            return pd.Index(values, name=level.name, tupleize_cols=False)

    if len(levels) > 1:
        columns = map(list, zip(*labels, strict=True))
        return pd.MultiIndex.from_arrays(list(map(rebuilt, columns, levels)))
    return rebuilt(list(labels), levels[0]) if levels else pd.Index(list(labels))


def _numbers(frame: nw.DataFrame[Any]) -> tuple[HostArray, HostArray]:
    schema = frame.schema
    is_float32 = all(dtype == nw.Float32 for dtype in schema.values())
    values = np.empty(frame.shape, np.float32 if is_float32 else np.float64, order="F")
    refused, grains = [], np.zeros(len(schema))
    for index, (name, dtype) in enumerate(schema.items()):
        column = frame.get_column(name)
        try:
            if dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown):
                missing = column.is_null().to_numpy()
                present = _real((column.drop_nulls() if missing.any() else column).to_numpy())
                if len(present) < len(missing):
                    values[:, index] = np.nan
                    values[~missing, index] = present
                else:
                    values[:, index] = present
                grains[index] = HOST.grain(
                    values.dtype if present.dtype == object else present.dtype
                )
            elif column.null_count() == len(column):  # An empty column, which readers call text.
                values[:, index] = np.nan
            else:
                refused.append(column)
        except (TypeError, ValueError):
            refused.append(column)
    if refused:
        raise ValueError(_not_numbers(refused))
    return values, grains


def _real(values: HostArray) -> HostArray:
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


def row_frame(values: HostArray, columns: Sequence[Hashable], like: Any) -> Any:
    """Return a table of the same library and with the same row index as `like`."""
    if nw.dependencies.is_pandas_dataframe(like):
        return type(like)(values, index=like.index, columns=_pandas_index(columns), copy=False)
    backend = nw.get_native_namespace(like)
    return nw.from_numpy(values, schema=list(map(str, columns)), backend=backend).to_native()


def row_series(values: HostArray, name: str, like: Any) -> Any:
    return row_frame(values[:, None], [name], like)[name]


def labelled_frame(
    columns: dict[str, HostArray], key: str, labels: Sequence[Hashable], library: Any
) -> Any:
    """Return a table with `labels` as its index or, in a library without one, its first column."""
    if library != "pandas":
        return nw.from_dict({key: list(map(str, labels)), **columns}, backend=library).to_native()
    pd, index = importlib.import_module("pandas"), _pandas_index(labels)
    return pd.DataFrame(columns, index.rename(key) if index.names == [None] else index)
