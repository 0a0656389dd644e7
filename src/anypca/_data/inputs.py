"""Finds out what the user passed, and opens it."""

import functools
import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from anypca._backends import HOST, Backend, backend_of, is_a
from anypca._data import lists
from anypca._data.cells import Sparse
from anypca._data.gaps import Stored, markers_of, with_nan
from anypca._data.opened import Input, folded, kept_names, picked
from anypca._data.weights import on_host
from anypca._labels import Names, are_same, column_order
from anypca._layout import Layout, are_weights

#: How to get at the numbers of some objects that hold them, by the name of their class.
_WAYS_IN = {
    "Dataset": "Pass one of its variables or columns.",
    "ParquetFile": "Pass its iter_batches() to anypca.fit_batches.",
    "RecordBatchReader": "Pass it to anypca.fit or fit_batches, or pass one batch at a time.",
    "BCOO": "Of JAX's arrays, only dense ones are read: call todense(), or use scipy.sparse.",
    "File": "Pass one of its arrays.",
    "Group": "Pass one of its arrays.",
}


def open_input(
    X: Any,
    names: Names | None = None,
    *,
    view: bool = True,
    layout: Layout | None = None,
    others: bool = False,
) -> Input:
    """Classify and check `X`. Named columns are put in the order of `names`.

    Columns beside those are refused, unless there may be `others`. Without `view`, an array stays
    one of its own library.
    """
    if type(X) is np.ndarray and layout is None and X.dtype.kind == "f":
        return Input(X, "array", HOST, HOST, X.dtype)
    if isinstance(X, Input):
        return X
    open_array = functools.partial(_open_array, view=view, folds=bool(layout and layout.axes))
    if is_a(X, "xarray", "DataArray"):
        from anypca._data.xarray import open_labelled

        return _weighed(open_labelled(X, names, layout or Layout(), open_array), view)
    X = without_stored_index(X, names)
    if layout and not layout.axes and is_table(X) and len(column_labels(X)) > 1:
        return _open_weighed_table(X, names, layout, others, open_array)
    opened = _open_container(X, names, others, open_array)
    if layout is None:
        return opened
    if layout.shape is None and any(isinstance(axis, str) for axis in layout.axes or ()):
        raise ValueError(
            f"Only a DataArray has named axes; give feature_axes={layout.axes} as numbers."
        )
    lazily = view and not (opened.kind == "array" and opened.backend.tracks_gradient(opened.data))
    opened = folded(opened, layout, lazily) if layout.axes else replace(opened, layout=layout)
    return _weighed(opened, lazily)


def is_table(X: Any) -> bool:
    # Asking the object itself would make a lazy table work out its columns.
    return hasattr(type(X), "columns") and not isinstance(X, np.ndarray)


def without_stored_index(X: Any, wanted: Names | None) -> Any:
    """Drop the columns in which pandas has stored its row index, unless they are `wanted`."""
    is_arrow = is_a(X, "pyarrow", "Table") or is_a(X, "pyarrow", "RecordBatch")
    if not (is_arrow or is_a(X, "polars", "DataFrame")):
        return X
    marked = ((is_arrow and X.schema.pandas_metadata) or {}).get("index_columns", ())
    names = X.column_names if is_arrow else X.columns
    index = [name for name in names if name in marked or name.startswith("__index_level_")]
    index = [name for name in index if name not in (wanted or ())]
    if not 0 < len(index) < len(names):
        return X
    return X.drop_columns(index) if is_arrow else X.drop(index)


def _open_weighed_table(
    X: Any, names: Names | None, layout: Layout, others: bool, open_array: Any
) -> Input:
    """Pick the columns that have weight before any is converted: the others may hold text."""
    from anypca._data.frames import open_frame

    if names and not others:
        column_order(column_labels(X), names)
    names = names or column_labels(X)
    layout = checked_layout(layout, names, len(names))
    opened = open_frame(X, kept_names(names, layout), True, open_array)
    return replace(opened, names=names, layout=layout)


def _open_container(X: Any, names: Names | None, others: bool, open_array: Any) -> Input:
    if is_a(X, "anndata", "AnnData"):
        from anypca._data.anndata import open_annotated

        return open_annotated(X, names, others, open_array)
    if is_table(X):
        from anypca._data.frames import open_frame

        return open_frame(X, names, others, open_array)
    is_series = is_a(X, "pandas", "Series")
    if names and is_series and are_same(X.index.tolist(), names):
        return open_input(open_input(X.to_frame().T, names).data[0])
    matrix = lists.of_column(X)
    opened: Input = open_array(X if matrix is None else matrix)
    return replace(opened, index=X.index) if is_series and matrix is not None else opened


def _open_array(X: Any, view: bool, folds: bool) -> Input:
    """Open numbers that have no labels. Data that `folds` into a matrix is read in blocks."""
    if is_a(X, "dask.array", "Array"):
        chunk = open_input(X._meta, view=False)
        return Input(X, "dask", chunk.backend, chunk.destination, X.dtype)
    if is_a(X, "anndata.abc", "CSRDataset") or is_a(X, "anndata.abc", "CSCDataset"):
        from anypca._data.anndata import open_stored

        return open_stored(X)
    refuse_nested(X)
    if is_a(X, "torch.masked", "MaskedTensor"):
        cells = X.get_data()
        cells = cells if cells.is_floating_point() else cells.to(backend_of(cells).wide)
        X = cells.masked_fill(~X.get_mask(), np.nan)
    if isinstance(X, list | tuple) and not isinstance(
        row := lists.first(X), numbers.Number | str | None
    ):
        _refuse_unknown(row, within=X)
        X = lists.stacked(X)
    destination, sparse = backend_of(X), is_sparse(X)
    stored = destination is HOST and _is_stored(X)
    if stored:
        X = Stored(X)
        if X.ndim != 2 and not folds and hasattr(X.store, "dimensions"):  # A stack is read whole.
            X, stored = X[...], False
    elif destination is HOST and not sparse:
        _refuse_unknown(X)
        X = with_nan(X, [] if isinstance(X, np.ndarray | list) else markers_of(X))
    if not destination.is_real(X.dtype):
        raise ValueError(
            "Complex data not supported. Put the real and imaginary parts in separate columns."
            if "complex" in str(X.dtype)
            else f"The data has dtype {X.dtype}, but PCA needs numbers, not text or dates. "
            "Drop or encode those columns and convert the rest with astype(float)."
        )
    if sparse:
        return _open_sparse(X, destination, view)
    if stored:
        return Input(X, "store", HOST, HOST, X.dtype)
    # Results in 8 bits would be of no use, so such data counts as float32.
    is_float8 = destination.is_floating(X.dtype) and destination.finfo(X.dtype).bits < 16
    dtype = destination.xp.float32 if is_float8 else X.dtype
    viewed = destination.host_view(X) if view else None
    if isinstance(viewed, np.ndarray):
        return Input(viewed, "array", HOST, destination, dtype)
    if viewed is not None and (folds or viewed.ndim == 2):
        return Input(viewed, "view", HOST, destination, dtype)
    return Input(destination.cast(X, dtype), "array", destination, destination, dtype)


def _open_sparse(X: Any, destination: Backend, view: bool) -> Input:
    if len(X.shape) != 2:
        refuse_non_matrix(X.shape)
    data = Sparse.of(destination, X)
    parts = [destination.host_view(part) for part in (data.values, data.columns, data.starts)]
    if view and parts[0] is not None:
        data = Sparse(HOST, parts[0], parts[1], parts[2], data.shape[1])
    return Input(data, "sparse", data.backend, destination, X.dtype)


def is_sparse(X: Any) -> bool:
    if is_a(X, "torch", "Tensor"):
        return bool(X.layout != sys.modules["torch"].strided)
    return bool(sys.modules.get("cupyx.scipy.sparse", scipy.sparse).issparse(X)) or bool(
        scipy.sparse.issparse(X)
    )


def _is_stored(X: Any) -> bool:
    """Tell whether `X` is an array in a file. The variables of all netCDF readers are alike."""
    netcdf = hasattr(X, "dimensions") and hasattr(X, "shape") and not isinstance(X, np.ndarray)
    return netcdf or is_a(X, "h5py", "Dataset") or is_a(X, "zarr", "Array")


def _refuse_unknown(X: Any, within: Any = None) -> None:
    """Refuse what NumPy would walk through cell by cell, or take for one cell."""
    kind = type(X)
    converts = any(hasattr(X, f"__{way}__") for way in ("array", "array_interface", "dlpack"))
    listed = isinstance(X, Sequence | numbers.Number) and not isinstance(X, str | bytes)
    if listed or (converts and not isinstance(X, Mapping)):
        return
    way_in = "Pass an array, a sparse matrix or a table of numbers."
    if isinstance(X, str | bytes | os.PathLike):
        way_in = "Read the file first, as with pandas.read_csv, numpy.load or h5py."
    elif within is not None and hasattr(X, "shape"):
        way_in = "To fit a list of batches, call anypca.fit_batches."
    elif hasattr(X, "__next__") or is_a(X, "torch.utils.data", "DataLoader"):
        way_in = "To fit batches from a generator or a DataLoader, call anypca.fit_batches."
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
    name = name if within is None else f"{type(within).__name__} of {name}"
    raise TypeError(f"PCA cannot read a {name}. {_WAYS_IN.get(kind.__name__, way_in)}")


def _weighed(opened: Input, lazily: bool) -> Input:
    """Check the weights of the features, and leave out the columns that have none."""
    layout = opened.layout
    if layout is None or layout.weight is None:
        return opened
    layout = checked_layout(layout, opened.names, opened.shape[-1])
    kept = layout.kept
    return replace(opened if kept is None else picked(opened, kept, lazily), layout=layout)


def checked_layout(layout: Layout, names: Names | None, width: int) -> Layout:
    """Return the layout with one weight for each column, matched by label where both have them."""
    weights, shape = layout.weight, layout.shape or (width,)
    if isinstance(weights, bytes):
        refuse_other_width(width, layout.width)
        return layout
    owner = backend_of(weights)
    if is_a(weights, "xarray", "DataArray") and not layout.coords and len(weights.indexes) == 1:
        weights = weights.to_pandas()
    if is_a(weights, "xarray", "DataArray") and layout.coords:
        from anypca._data.xarray import spread

        weights = spread(weights, layout.axes, shape, layout.coords, "feature_weight")
    elif names and (isinstance(weights, Mapping) or is_a(weights, "pandas", "Series")):
        labels, values = zip(*weights.items(), strict=True)
        weights = [
            values[at] for at in column_order(labels, names, what="labels of feature_weight")
        ]
    elif owner.tracks_gradient(weights):
        raise ValueError("feature_weight has no derivatives and cannot be traced; pass constants.")
    weights = on_host(owner.to_numpy(weights))
    if weights.shape != (width,):
        if weights.ndim != len(shape) or any(a not in (1, b) for a, b in zip(weights.shape, shape)):  # noqa: B905
            raise ValueError(
                f"feature_weight has shape {weights.shape}; pass one weight per feature, {shape}."
            )
        weights = np.broadcast_to(weights, shape).ravel()
    if not are_weights(weights):
        raise ValueError(
            "feature_weight must be finite and not negative, and above 0 for some column. Give a "
            "column the weight 0, not NaN, to leave it out."
        )
    return layout._replace(weight=weights.tobytes())


def shards_of(X: Any, layout: Layout | None) -> Any:
    """Return the `Shards` of a DTensor, and None for anything else."""
    if not is_sharded(X):
        return None
    from anypca._data.sharded import Shards

    return Shards(X, (layout or Layout()).places(X.ndim))


def is_sharded(X: Any) -> bool:
    return is_a(X, "torch.distributed.tensor", "DTensor")


def is_reader(X: Any) -> bool:
    return is_a(X, "pyarrow", "RecordBatchReader")


def column_labels(table: Any) -> Names:
    from anypca._data.frames import labels_of

    return labels_of(table)


def is_plain_matrix(X: Any) -> bool:
    """Tell whether `X` is a bare NumPy matrix, which needs no opening."""
    return type(X) is np.ndarray and X.ndim == 2


def refuse_other_width(width: int, expected: int) -> None:
    if width != expected:
        raise ValueError(
            f"X has {width} features, but PCA is expecting {expected} features as input. "
            "Pass the same columns as before."
        )


def refuse_nested(X: Any) -> None:
    if getattr(X, "is_nested", False):
        raise TypeError(
            "PCA cannot read a nested tensor. Pass its rows, X.values(), or a padded tensor and a "
            "mask."
        )


def refuse_non_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"Expected 2D data of rows by columns, got shape {tuple(shape)}. Reshape your data "
            "with X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row."
        )
    if len(shape) > 2:
        raise ValueError(
            f"Expected 2D data of rows by columns, got shape {tuple(shape)}. Say which axes hold "
            "the features with feature_axes. Only anypca.fit on a dense array takes a stack."
        )
    if not shape[1]:
        raise ValueError(
            f"Found 0 feature(s) (shape={tuple(shape)}) while a minimum of 1 is required. "
            "Pass data with at least one column."
        )


def moved(opened: Input, backend: Backend) -> Any:
    """Return data in memory on another backend."""
    data = opened.data
    if opened.backend.same_place(backend):
        return data
    if isinstance(data, Sparse):
        return data.on(backend)
    return backend.adopt(data[...], opened.backend)
