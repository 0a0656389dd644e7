"""pandas, polars and Arrow tables, through narwhals."""

import importlib
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from anypca._backends import HOST, HostArray, is_a
from anypca._data import lists
from anypca._data.opened import Input
from anypca._labels import Labels, Level, Names, column_order, listing

_DECIMAL_COMMA = re.compile(r"\s*[-+]?[\d. ']*\d,\d+([eE][-+]?\d+)?\s*")


def open_frame(
    table: Any, wanted: Names | None, others: bool, open_array: Callable[[Any], Input]
) -> Input:
    """Open a table, with the columns `wanted` in their order."""
    if is_a(table, "pyarrow", "RecordBatch"):
        table = sys.modules["pyarrow"].Table.from_batches([table])
    if not nw.dependencies.is_into_dataframe(table):
        raise TypeError(
            f"This {type(table).__name__} of {type(table).__module__.partition('.')[0]} is not in "
            "memory. Collect or compute it first, or pass a Dask array, or batches to fit_batches."
        )
    pandas = nw.dependencies.is_pandas_dataframe(table)
    names: Names = labels_of(table)
    index = table.index if pandas else None
    if len(names) == 1 and (matrix := lists.of_column(table[names[0]])) is not None:
        return replace(open_array(matrix), index=index)
    if len(set(names)) < len(names):
        repeated = [repr(name) for name, times in Counter(names).items() if times > 1]
        raise ValueError(f"Duplicate column names: {listing(repeated)}. Rename or drop them.")
    if wanted is not None and wanted != names:
        order, names = column_order(names, wanted, others), wanted
        table = table.iloc[:, order] if pandas else nw.from_native(table)[:, order].to_native()
    kinds, library = set(table.dtypes) if pandas else set(), "pandas"
    grains = None
    if pandas and all(isinstance(t, np.dtype) and t.kind in "fiu" for t in kinds):
        values = table.to_numpy()  # No copy, and no work per column.
        if len(kinds) > 1:
            grains = np.array(list(map(HOST.grain, table.dtypes)))
    elif pandas and 2 * sum(map(_is_mostly_zero, table.dtypes)) > len(names):
        values, grains = _compressed(table)
    else:
        frame = _as_narwhals(table, names) if pandas else nw.from_native(table, eager_only=True)
        (values, grains), library = _numbers(frame), str(frame.implementation)
    return replace(
        open_array(values), names=names, table_library=library, index=index, grains=grains
    )


def _as_narwhals(table: Any, names: Names) -> nw.DataFrame[Any]:
    texts = list(map(str, names))
    texts = texts if len(set(texts)) == len(texts) else list(map(repr, names))
    frame: nw.DataFrame[Any] = nw.from_native(table.set_axis(texts, axis=1), eager_only=True)
    return frame


def _is_mostly_zero(dtype: Any) -> bool:
    sparse = isinstance(dtype, nw.dependencies.get_pandas().SparseDtype)
    return bool(sparse and dtype.subtype.kind in "fiub" and dtype.fill_value == 0)


def _compressed(table: Any) -> tuple[Any, HostArray]:
    """Return a pandas table of mostly sparse columns as a sparse matrix, and its grains."""
    arrays = [column.array for _, column in table.items()]
    sparse = np.array([_is_mostly_zero(each.dtype) for each in arrays])
    stored, grains = list(itertools.compress(arrays, sparse)), np.zeros(len(arrays))
    grains[sparse] = [HOST.grain(each.sp_values.dtype) for each in stored]
    cells = np.concatenate([each.sp_values for each in stored])
    rows = np.concatenate([each.sp_index.indices for each in stored])
    starts = np.cumsum([0, *(each.npoints for each in stored)], dtype=np.int64)
    matrix = scipy.sparse.csc_matrix((cells, rows, starts), (len(table), len(stored)))
    if sparse.all():
        return matrix, grains
    rest = table.loc[:, ~sparse]
    values, rest_grains = _numbers(_as_narwhals(rest, tuple(rest.columns)))
    grains[~sparse] = rest_grains
    both = scipy.sparse.hstack([matrix, scipy.sparse.coo_array(values)], "csc")
    return both[:, np.argsort(np.argsort(~sparse, kind="stable"))], grains


def labels_of(table: Any) -> Labels:
    if not nw.dependencies.is_pandas_dataframe(table):
        return Labels(getattr(table, "column_names", None) or table.columns)
    return index_labels(table.columns)


def index_labels(index: Any) -> Labels:
    levels = map(index.get_level_values, range(index.nlevels)) if index.nlevels > 1 else [index]
    return Labels.of(index.tolist(), map(_described, levels))


def _described(index: Any) -> Level:
    dtype = index.dtype
    if hasattr(dtype, "categories"):
        return Level(index.name, "category", None, tuple(index.categories.tolist()), index.ordered)
    frequency = getattr(index, "freqstr", None) if dtype.kind in "mM" else None
    return Level(index.name, str(dtype), frequency)


def pandas_index(labels: Sequence[Hashable]) -> Any:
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
    is_float32 = all(str(dtype) in ("Float16", "Float32") for dtype in schema.values())
    values = np.empty(frame.shape, np.float32 if is_float32 else np.float64, order="F")
    refused, grains = [], np.zeros(len(schema))
    for index, (name, dtype) in enumerate(schema.items()):
        column = frame.get_column(name)
        if dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type.
            column = column.cast(nw.Float64)
        try:
            if dtype.is_float() or dtype.is_integer():  # Each library gives NaN for a null.
                values[:, index] = present = column.to_numpy()
                grains[index] = HOST.grain(present.dtype) * dtype.is_float()
            elif dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown):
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
    if lists_of := [name for name, values in examples.items() if np.ndim(values[0])]:
        message += f" To fit the rows in a column of lists, pass it alone: X[{lists_of[0]!r}]."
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
        return type(like)(values, index=like.index, columns=pandas_index(columns), copy=False)
    backend: Any = (
        "pyarrow" if is_a(like, "pyarrow", "RecordBatch") else nw.get_native_namespace(like)
    )
    return nw.from_numpy(values, schema=list(map(str, columns)), backend=backend).to_native()


def row_series(values: HostArray, name: str, like: Any) -> Any:
    return row_frame(values[:, None], [name], like)[name]


def labelled_frame(
    columns: dict[str, HostArray], key: str, labels: Sequence[Hashable], library: Any
) -> Any:
    """Return a table with `labels` as its index or, in a library without one, its first column."""
    if library != "pandas":
        return nw.from_dict({key: list(map(str, labels)), **columns}, backend=library).to_native()
    pd, index = importlib.import_module("pandas"), pandas_index(labels)
    return pd.DataFrame(columns, index.rename(key) if index.names == [None] else index)
