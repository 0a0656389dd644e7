"""Input as three callers need it: further columns, the estimator's rows, and a few to draw."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from anypca._backends import HOST, HostArray, is_a
from anypca._data.cells import Sparse
from anypca._data.inputs import column_labels, is_sparse, is_table, moved, open_input
from anypca._data.opened import Input
from anypca._data.weights import in_row_order
from anypca._labels import Names
from anypca._layout import Layout


def open_beside(others: Any, opened: Input) -> Input:
    """Open one or more further columns for the rows of `opened`, and in their order."""
    rows = math.prod(opened.shape[:-1])
    if is_a(others, "xarray", "DataArray"):
        from anypca._data.xarray import as_table

        others = as_table(others, opened)
    others = others.to_frame() if hasattr(others, "to_frame") else others
    if is_a(others, "pandas", "DataFrame"):
        others = in_row_order(others, opened.index, "others")
    given = open_input(others, view=False)
    shape = given.shape
    if given.kind == "array" and rows in (math.prod(shape), math.prod(shape[:-1])):
        return replace(given, data=given.backend.xp.reshape(given.data, (rows, -1)))
    if given.kind == "dask":
        raise ValueError("others must be in memory; call its compute() first.")
    if shape[:-1] != (rows,):
        raise ValueError(f"others must have one row for each of {rows}; got shape {shape}.")
    return given


def as_estimator_reads(X: Any, names: Names | None, layout: Layout | None, labelled: bool) -> Any:
    """Return `X` with a table's columns in their own order, and no more of them than `names`.

    Its results will have no labels, unless it is a DataArray that may stay `labelled`.
    """
    is_dense_matrix = len(getattr(X, "shape", ())) > 1 and not is_table(X)
    if is_a(X, "anndata", "AnnData") or (is_a(X, "xarray", "DataArray") and not labelled):
        return replace(open_input(X, names, layout=layout), table_library=None, rows=None)
    if is_dense_matrix:
        return X
    # Passing the names keeps a stored index that was fitted as a column.
    is_as_fitted = is_table(X) and not hasattr(X, "index") and column_labels(X) == names
    opened = open_input(X, names if is_as_fitted else None, layout=layout)
    return replace(opened, names=None, table_library=None)


def host_rows(opened: Input, picks: range) -> HostArray:
    """Return evenly spaced rows as a dense NumPy array."""
    if isinstance(opened.data, Sparse):
        rows = moved(opened, HOST).native[np.asarray(picks)]
    else:
        rows = opened.data[picks.start : picks[-1] + 1 : picks.step, :]
        rows = rows.compute() if opened.kind == "dask" else rows
    return np.asarray(rows.toarray() if is_sparse(rows) else opened.backend.to_numpy(rows))
