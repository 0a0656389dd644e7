"""Whatever the user passed, as real numbers on a backend."""

import sys
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import scipy.sparse

from anypca._backends import HOST, Backend, DType, HostArray, backend_of, is_a
from anypca._data.cells import Sparse
from anypca._data.gaps import Stored, markers_of, with_nan
from anypca._labels import Names, are_same


@dataclass(slots=True)
class Input:
    """Data, where to compute on it, and what to hand results back as."""

    data: Any
    kind: Literal["array", "sparse", "store", "dask"]
    #: Where `data` is. That is NumPy for another library's host memory, viewed in place.
    backend: Backend
    #: The user's library and device, and the dtype there.
    destination: Backend
    dtype: DType
    names: Names | None = None
    table_library: str | None = None
    #: The labels of the rows, as a pandas index.
    index: Any = None
    #: The `Backend.grain` of each column of a table, if their dtypes differ.
    grains: HostArray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def grain(self) -> Any:
        return self.destination.grain(self.dtype) if self.grains is None else self.grains


def open_input(X: Any, names: Names | None = None, *, view: bool = True) -> Input:
    """Classify and check `X`. A table's columns are put in the order of `names`."""
    if type(X) is np.ndarray and X.dtype.kind == "f":
        return Input(X, "array", HOST, HOST, X.dtype)
    if isinstance(X, Input):
        return X
    if hasattr(X, "columns") and not isinstance(X, np.ndarray):
        from anypca._data.frames import read_frame

        values, found, library, index, grains = read_frame(X, names)
        return Input(values, "array", HOST, HOST, values.dtype, found, library, index, grains)
    if names and is_a(X, "pandas", "Series") and are_same(X.index.tolist(), names):
        return open_input(open_input(X.to_frame().T, names).data[0])
    if is_a(X, "dask.array", "Array"):
        chunk = open_input(X._meta, view=False)
        return Input(X, "dask", chunk.backend, chunk.destination, X.dtype)
    if is_a(X, "torch.masked", "MaskedTensor"):
        cells = X.get_data()
        cells = cells if cells.is_floating_point() else cells.to(backend_of(cells).wide)
        X = cells.masked_fill(~X.get_mask(), np.nan)
    destination, sparse = backend_of(X), _is_sparse(X)
    stored = destination is HOST and _is_stored(X)
    if stored:
        X = Stored(X)
        if X.ndim != 2 and hasattr(X.store, "dimensions"):  # Only a matrix is read in blocks.
            X, stored = X[...], False
    elif destination is HOST and not sparse:
        if is_a(X, "xarray", "DataArray") and X.ndim == 2:
            return replace(open_input(_as_numpy(X)), index=X.indexes.get(X.dims[0]))
        X = _as_numpy(X)
    if not destination.is_real(X.dtype):
        raise ValueError(
            "Complex data not supported. Put the real and imaginary parts in separate columns."
            if "complex" in str(X.dtype)
            else f"The data has dtype {X.dtype}, but PCA needs numbers, not text or dates. "
            "Drop or encode those columns and convert the rest with astype(float)."
        )
    if sparse:
        if len(X.shape) != 2:
            refuse_non_matrix(X.shape)
        data = Sparse.of(destination, X)
        parts = [destination.host_view(part) for part in (data.values, data.columns, data.starts)]
        if view and parts[0] is not None:
            data = Sparse(HOST, parts[0], parts[1], parts[2], data.shape[1])
            return Input(data, "sparse", HOST, destination, X.dtype)
        return Input(data, "sparse", destination, destination, X.dtype)
    if stored:
        return Input(X, "store", HOST, HOST, X.dtype)
    viewed = destination.host_view(X) if view else None
    if viewed is None:
        return Input(X, "array", destination, destination, X.dtype)
    return Input(viewed, "array", HOST, destination, X.dtype)


def _is_sparse(X: Any) -> bool:
    if is_a(X, "torch", "Tensor"):
        return bool(X.layout != sys.modules["torch"].strided)
    return bool(sys.modules.get("cupyx.scipy.sparse", scipy.sparse).issparse(X)) or bool(
        scipy.sparse.issparse(X)
    )


def _is_stored(X: Any) -> bool:
    """Tell whether `X` is an array in a file. The variables of all netCDF readers are alike."""
    netcdf = hasattr(X, "dimensions") and hasattr(X, "shape") and not isinstance(X, np.ndarray)
    return netcdf or is_a(X, "h5py", "Dataset") or is_a(X, "zarr", "Array")


def _as_numpy(X: Any) -> Any:
    if hasattr(X, "__next__") or is_a(X, "torch.utils.data", "DataLoader"):
        raise TypeError("To fit batches from a generator or a DataLoader, call anypca.fit_batches.")
    return with_nan(X, [] if isinstance(X, np.ndarray | list) else markers_of(X))


def column_labels(table: Any) -> Names:
    labels = table.column_names if is_a(table, "pyarrow", "Table") else table.columns
    return tuple(labels.tolist() if hasattr(labels, "tolist") else labels)


def is_plain_matrix(X: Any) -> bool:
    """Tell whether `X` is a bare NumPy matrix, which needs no opening."""
    return type(X) is np.ndarray and X.ndim == 2


def positional(X: Any) -> Any:
    """Return `X` as something with a shape, and without column names."""
    return open_input(X).data if hasattr(X, "columns") or not hasattr(X, "shape") else X


def unnamed(X: Any) -> Any:
    """Return `X` as `positional` does, but with what else a fit reads from a table."""
    return replace(open_input(X), names=None) if hasattr(X, "columns") else positional(X)


def host_rows(X: Any, names: Names | None, at_most: int, row: int | None) -> Any:
    """Return one `row`, or `at_most` evenly spaced ones, as a dense NumPy array."""
    opened = open_input(X, names)
    refuse_non_matrix(opened.data.shape)
    count = opened.data.shape[0]
    picks = range(count)[:: -(-count // at_most)] if row is None else range(count)[row:][:1]
    if not picks:
        raise ValueError(f"There is no row {row or 0} among {count} rows.")
    if isinstance(opened.data, Sparse):
        return moved(opened, HOST).native[np.asarray(picks)].toarray()
    rows = opened.data[picks.start : picks[-1] + 1 : picks.step, :]
    rows = rows.compute() if opened.kind == "dask" else rows
    return rows.toarray() if _is_sparse(rows) else opened.backend.to_numpy(rows)


def refuse_non_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"Expected 2D data of rows by columns, got shape {tuple(shape)}. Reshape your data "
            "with X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row."
        )
    if len(shape) > 2:
        raise ValueError(
            f"Expected 2D data of rows by columns, got shape {tuple(shape)}. Only anypca.fit on "
            "a dense array in memory takes a stack; otherwise reshape it to (rows, columns)."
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
        parts = [
            backend.adopt(part, opened.backend) for part in (data.values, data.columns, data.starts)
        ]
        return Sparse(backend, parts[0], parts[1], parts[2], data.shape[1])
    return backend.adopt(data[...], opened.backend)
