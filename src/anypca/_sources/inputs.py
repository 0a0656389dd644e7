"""Whatever the user passed, as real numbers on a backend."""

import sys
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy.sparse

from anypca._backends import HOST, Array, Backend, DType, backend_of, is_a
from anypca._sources.cells import Sparse


@dataclass(slots=True)
class Input:
    """Data, where to compute on it, and what to hand results back as."""

    data: Any
    kind: Literal["array", "sparse", "store", "dask"]
    #: Where `data` is. That is NumPy for another library's host memory, viewed in place.
    be: Backend
    #: The user's library and device, and the dtype there.
    home: Backend
    dtype: DType
    names: tuple[str, ...] | None = None
    table_library: str | None = None


def open_input(X: Any, names: tuple[str, ...] | None = None, *, view: bool = True) -> Input:
    """Classify and check `X`. A table's columns are put in the order of `names`."""
    if type(X) is np.ndarray and X.dtype.kind == "f":
        return Input(X, "array", HOST, HOST, X.dtype)
    if hasattr(X, "columns") and not isinstance(X, np.ndarray):
        from anypca._sources.frames import read_frame

        values, found, library = read_frame(X, names)
        return Input(values, "array", HOST, HOST, values.dtype, found, library)
    if names and is_a(X, "pandas", "Series") and sorted(map(str, X.index)) == sorted(names):
        return open_input(open_input(X.to_frame().T, names).data[0])
    if is_a(X, "dask.array", "Array"):
        chunk = open_input(X._meta, view=False)
        return Input(X, "dask", chunk.be, chunk.home, X.dtype)
    home = backend_of(X)
    sparse = _is_sparse(X)
    stored = is_a(X, "h5py", "Dataset") or is_a(X, "zarr", "Array")
    if home is HOST and not (sparse or stored):
        X = _as_numpy(X)
    if not home.is_real(X.dtype):
        raise ValueError(
            "Complex data not supported. Put the real and imaginary parts in separate columns."
            if "complex" in str(X.dtype)
            else f"The data has dtype {X.dtype}, but PCA needs numbers, not text or dates. "
            "Drop or encode those columns and convert the rest with astype(float)."
        )
    if sparse:
        if len(X.shape) != 2:
            refuse_non_matrix(X.shape)
        data = Sparse.of(home, X)
        parts = [home.host_view(part) for part in (data.values, data.columns, data.starts)]
        if view and parts[0] is not None:
            data = Sparse(HOST, parts[0], parts[1], parts[2], data.shape[1])
            return Input(data, "sparse", HOST, home, X.dtype)
        return Input(data, "sparse", home, home, X.dtype)
    if stored:
        return Input(X, "store", HOST, HOST, X.dtype)
    viewed = home.host_view(X) if view else None
    if viewed is None:
        return Input(X, "array", home, home, X.dtype)
    return Input(viewed, "array", HOST, home, X.dtype)


def _is_sparse(X: Any) -> bool:
    if is_a(X, "torch", "Tensor"):
        return bool(X.layout != sys.modules["torch"].strided)
    return bool(sys.modules.get("cupyx.scipy.sparse", scipy.sparse).issparse(X)) or bool(
        scipy.sparse.issparse(X)
    )


def _as_numpy(X: Any) -> Array:
    if hasattr(X, "__next__") or is_a(X, "torch.utils.data", "DataLoader"):
        raise TypeError("To fit batches from a generator or a DataLoader, call anypca.fit_batches.")
    if isinstance(X, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in X):
        X = np.ma.asarray(X)
    array = np.asarray(X)
    if array.dtype == object:
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise type(error)(f"PCA needs numbers: {error}. Drop or encode that column.") from None
    if np.ma.is_masked(X) and HOST.is_real(array.dtype):
        missing = HOST.working_dtype(array.dtype)(np.nan)
        array = np.where(np.ma.getmask(X), missing, array.astype(missing.dtype, copy=False))
    return array


def is_plain_matrix(X: Any) -> bool:
    """Tell whether `X` is a bare NumPy matrix, which needs no opening."""
    return type(X) is np.ndarray and X.ndim == 2


def positional(X: Any) -> Any:
    """Return `X` as something with a shape, and without column names."""
    return open_input(X).data if hasattr(X, "columns") or not hasattr(X, "shape") else X


def host_rows(X: Any, names: tuple[str, ...] | None, most: int, row: int | None) -> Array:
    """Return one `row`, or at `most` evenly spaced ones, as a dense NumPy array."""
    given = open_input(X, names)
    refuse_non_matrix(given.data.shape)
    count = given.data.shape[0]
    picks = range(count)[:: -(-count // most)] if row is None else range(count)[row:][:1]
    if not picks:
        raise ValueError(f"There is no row {row or 0} among {count} rows.")
    if isinstance(given.data, Sparse):
        return moved(given, HOST).native[np.asarray(picks)].toarray()
    rows = given.data[picks.start : picks[-1] + 1 : picks.step, :]
    rows = rows.compute() if given.kind == "dask" else rows
    return rows.toarray() if _is_sparse(rows) else given.be.to_numpy(rows)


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


def moved(given: Input, be: Backend) -> Any:
    """Return data in memory on another backend."""
    data = given.data
    if given.be.same_place(be):
        return data
    if isinstance(data, Sparse):
        parts = [be.adopt(part, given.be) for part in (data.values, data.columns, data.starts)]
        return Sparse(be, parts[0], parts[1], parts[2], data.shape[1])
    return be.adopt(data[...], given.be)
