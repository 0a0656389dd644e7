"""The ways in which containers mark a missing cell, all turned into NaN."""

import base64
import numbers
import sys
from typing import Any

import numpy as np

from anypca._backends import HOST, HostArray

#: The attributes that name the value of a missing cell, by the netCDF and CF conventions.
_MARKING = ("_FillValue", "missing_value")


def markers_of(container: Any) -> list[Any]:
    """Return the values that a container declares to stand for missing cells."""
    attributes = getattr(container, "attrs", {})
    found: list[Any] = [attributes.get(name, getattr(container, name, None)) for name in _MARKING]
    values = [value for each in found for value in np.ravel(each).tolist() if value is not None]
    return [_number(value) if isinstance(value, str | bytes) else value for value in values]


def _number(text: str | bytes) -> float:
    try:
        return float(text)
    except ValueError:  # In zarr stores, xarray keeps a float as its bytes in base64.
        return float(np.frombuffer(base64.b64decode(text), "<f8")[0])


def with_nan(values: Any, markers: list[Any]) -> HostArray:
    """Return host data as a plain array, with NaN for masked, null and marked cells."""
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        values = np.ma.asarray(values)
    array, gaps = np.asarray(values), np.ma.getmask(values)
    if array.dtype == object:
        array = _numbers(array, gaps)
    if not HOST.is_real(array.dtype):
        return array
    if not np.ma.isMaskedArray(values):  # A reader that masks has applied the markers already.
        for marker in markers:
            gaps = gaps | (
                array == (array.dtype.type(marker) if array.dtype.kind == "f" else marker)
            )
    if gaps is np.ma.nomask or not gaps.any():
        return array
    missing = HOST.working_dtype(array.dtype).type(np.nan)
    return np.where(gaps, missing, array.astype(missing.dtype, copy=False))


def _numbers(objects: HostArray, gaps: HostArray) -> HostArray:
    if "pandas" in sys.modules:
        gaps = gaps | sys.modules["pandas"].isna(objects)
    try:
        return np.where(gaps, np.nan, objects).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"PCA needs numbers: {error}. Drop or encode that column.") from None


class Stored:
    """An HDF5, zarr or netCDF array, whose slices come with NaN in their gaps."""

    def __init__(self, store: Any) -> None:
        self.store, self.markers = store, markers_of(store)
        # What HDF5 and zarr give for unwritten cells is a gap, unless they were made of 0 or 1.
        unwritten = getattr(store, "fillvalue", getattr(store, "fill_value", None))
        if isinstance(unwritten, numbers.Real) and unwritten not in (0, 1):
            self.markers.append(unwritten)
        self.shape, self.ndim = tuple(store.shape), len(store.shape)
        self.dtype, self.chunks = getattr(store, "dtype", None), getattr(store, "chunks", None)
        if hasattr(store, "dimensions"):  # netCDF readers unpack to another dtype than the file's.
            self.dtype = store[(slice(1),) * self.ndim].dtype
            chunks = store.chunking() if hasattr(store, "chunking") else self.chunks
            self.chunks = chunks if isinstance(chunks, list | tuple) else None

    def __getitem__(self, index: Any) -> HostArray:
        return with_nan(self.store[index], self.markers)
