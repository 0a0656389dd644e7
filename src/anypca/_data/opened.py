"""Opened input: a matrix of real numbers on a backend, and the way back to the user's kind."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from anypca._backends import Array, Backend, DType, HostArray, backend_of
from anypca._data.cells import Sparse
from anypca._data.views import Folded, Picked
from anypca._data.weights import in_row_order
from anypca._labels import Names
from anypca._layout import Layout

#: The dimension of the scores in a labelled array.
COMPONENT = "component"


class Rows:
    """The axes that the rows of a matrix came from, and the place of its first feature axis."""

    def __init__(self, shape: tuple[int, ...], place: int) -> None:
        self.shape, self.place = shape, place

    def flat(self, weights: Any, name: str) -> Any:
        """Return weights that are shaped as the row axes as one for each row."""
        weights = weights if hasattr(weights, "shape") else np.asarray(weights)
        if tuple(weights.shape) == self.shape and len(self.shape) != 1:
            return backend_of(weights).xp.reshape(weights, (-1,))
        if tuple(weights.shape) not in ((), (math.prod(self.shape),)):
            raise ValueError(
                f"{name} has shape {tuple(weights.shape)}; pass one weight or flag for each "
                f"row, which is the data's shape without its feature axes, {self.shape}."
            )
        return weights

    def restored(self, values: Any, columns: Names | Layout | str) -> Any:
        """Give one number, some scores or all features of each row the axes of the input."""
        xp = backend_of(values).xp
        if not isinstance(columns, Layout):
            values = xp.reshape(values, (*self.shape, *values.shape[1:]))
            return values if isinstance(columns, str) else xp.moveaxis(values, -1, self.place)
        values = xp.reshape(values, (*self.shape, *(columns.shape or values.shape[1:])))
        last = tuple(range(len(self.shape), values.ndim))
        return xp.moveaxis(values, last, columns.places(values.ndim))


@dataclass(slots=True)
class Input:
    """Data, where to compute on it, and what to hand results back as."""

    data: Any
    #: A "view" is in memory, like an "array", but only slices can be taken of it.
    kind: Literal["array", "view", "sparse", "store", "dask"]
    #: Where `data` is. That is NumPy for another library's host memory, viewed in place.
    backend: Backend
    #: The user's library and device, and the dtype there.
    destination: Backend
    dtype: DType
    #: The labels of all columns, with those that a weight of 0 has left out of `data`.
    names: Names | None = None
    table_library: str | None = None
    #: The labels of the rows, as a pandas index.
    index: Any = None
    #: The `Backend.grain` of each column of a table, if their dtypes differ.
    grains: HostArray | None = None
    layout: Layout | None = None
    rows: Rows | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def n_features(self) -> int:
        """The number of columns, with those left out."""
        return (self.layout and self.layout.width) or self.shape[-1]

    @property
    def grain(self) -> Any:
        return self.destination.grain(self.dtype) if self.grains is None else self.grains

    def per_row(self, weights: Any, name: str = "sample_weight") -> Any:
        """Return weights as one for each row, in the order of the rows."""
        if weights is None:
            return None
        return in_row_order(
            self.rows.flat(weights, name) if self.rows else weights, self.index, name
        )


def kept_names(names: Names | None, layout: Layout | None) -> Names | None:
    """Return what errors call the columns that are not left out."""
    kept = None if layout is None else layout.kept
    if kept is None:
        return names
    return tuple(kept.tolist() if names is None else map(names.__getitem__, kept))


def folded(opened: Input, layout: Layout, lazily: bool) -> Input:
    """Return the matrix whose columns are the feature axes. If `lazily`, nothing is copied."""
    data, backend, kind = opened.data, opened.backend, opened.kind
    places = layout.places(len(data.shape))
    others = tuple(axis for axis in range(len(data.shape)) if axis not in places)
    shape, rows = (tuple(data.shape[axis] for axis in side) for side in (places, others))
    if layout.shape not in (None, shape):
        raise ValueError(
            f"The feature axes {layout.axes} of X have shape {shape}, but PCA is expecting "
            f"{layout.shape}. Pass the same features, on the same axes, as before."
        )
    size = (math.prod(rows), math.prod(shape))
    if (others, places) == ((0,), (1,)):
        pass
    elif opened.table_library or opened.names or getattr(data, "nonzeros", None) is not None:
        raise ValueError("The features of a table are its columns; leave feature_axes out.")
    elif kind == "sparse":
        data = data.T
    elif kind == "dask":
        whole = data.rechunk(dict.fromkeys(places, -1) | dict.fromkeys(others, "auto"))
        data = whole.transpose(others + places).reshape(size)
    elif kind == "array" and not (lazily and _would_copy(data, others, places)):
        data = backend.xp.reshape(backend.xp.permute_dims(data, others + places), size)
    else:
        data, kind = Folded(backend, data, places, kind == "store"), _viewed(kind)
    known = layout._replace(shape=shape)
    return replace(opened, data=data, kind=kind, layout=known, rows=Rows(rows, min(places)))


def _viewed(kind: Any) -> Any:
    return "view" if kind == "array" else kind


def _strides(x: Any) -> Any:
    """Return the strides of a NumPy, CuPy or torch array. No other is known to have views."""
    return x.stride() if hasattr(x, "stride") else getattr(x, "strides", None)


def _would_copy(x: Any, *sides: tuple[int, ...]) -> bool:
    """Tell whether some axes that are to become one do not follow each other in memory."""
    strides = _strides(x)
    for side in sides if strides and math.prod(x.shape) else ():
        axes = [axis for axis in side if x.shape[axis] > 1]
        if any(strides[a] != strides[b] * x.shape[b] for a, b in itertools.pairwise(axes)):
            return True
    return False


def picked(opened: Input, columns: Any, lazily: bool = True) -> Input:
    """Return the input with these columns alone."""
    data, backend, kind, columns = opened.data, opened.backend, opened.kind, np.asarray(columns)
    if isinstance(data, Sparse):
        with backend.guard():
            places = backend.from_numpy(places_among(columns, data.shape[1]))
            data = data.with_columns(places, len(columns))
    elif kind == "dask":
        data = data[:, columns]
    elif kind == "array" and not (lazily and data.ndim == 2 and _strides(data)):
        with backend.guard():
            data = backend.xp.take(data, backend.from_numpy(columns), axis=-1)
    else:
        data, kind = Picked(backend, data, columns), _viewed(kind)
    grains = None if opened.grains is None else opened.grains[columns]
    return replace(opened, data=data, kind=kind, grains=grains)


def places_among(kept: HostArray, width: int) -> HostArray:
    """Return the place of each column among those `kept`, and their count for the others."""
    places = np.full(width, len(kept))
    places[kept] = np.arange(len(kept))
    return places


def widened(values: Array, layout: Layout | None, fill: float = 0.0) -> Array:
    """Put the columns that were left out back into the last axis."""
    if layout is None or (kept := layout.kept) is None:
        return values
    backend = backend_of(values)
    filler = backend.full((*values.shape[:-1], 1), fill, values.dtype)
    places = backend.from_numpy(places_among(kept, layout.width))
    return backend.xp.take(backend.xp.concat([values, filler], axis=-1), places, axis=-1)


def widened_square(matrix: Array, layout: Layout | None, fill: float = 0.0) -> Array:
    """Put them back into the last two axes."""
    return widened(widened(matrix, layout, fill).mT, layout, fill).mT
