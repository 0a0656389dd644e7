"""xarray's `DataArray`: dimensions and coordinates are matched by label, and results get them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from anypca._backends import HOST, MB, HostArray
from anypca._data.frames import index_labels, pandas_index
from anypca._data.gaps import markers_of, with_nan
from anypca._data.opened import COMPONENT, Input, Rows, folded, picked
from anypca._labels import Names, column_order
from anypca._layout import Layout

#: Up to this size, data from a file is read at once.
_SMALL_FILE = 32 * MB


class _Lazy:
    """A variable that may still be in its file. Slices of it are not kept."""

    def __init__(self, X: Any) -> None:
        self.variable, self.markers = X.variable, markers_of(X)
        self.shape, self.ndim, self.dtype = X.shape, X.ndim, X.dtype
        stored = X.encoding.get("preferred_chunks", {})
        self.chunks = tuple(stored.get(name, 1) for name in X.dims)

    def __getitem__(self, index: Any) -> HostArray:
        return with_nan(self.variable[index].values, self.markers)


class LabelledRows(Rows):
    """The dimensions of the rows, with all coordinates that lie along them alone."""

    def __init__(self, X: Any, features: tuple[str, ...]) -> None:
        self.all_dims, self.features = X.dims, features
        self.dims = tuple(name for name in X.dims if name not in features)
        own = [name for name, each in X.coords.items() if set(each.dims) & set(features)]
        self.coords = X.drop_vars(own).coords.to_dataset().coords  # This does not hold the data.
        place = min(map(X.dims.index, features))
        super().__init__(tuple(X.sizes[name] for name in self.dims), place)

    def flat(self, weights: Any, name: str) -> Any:
        if isinstance(weights, xr.DataArray):
            if weights.ndim == len(self.dims) == 1 and weights.dims[0] not in self.all_dims:
                weights = weights.rename({weights.dims[0]: self.dims[0]})
            labels = list(map(self.coords.indexes.get, self.dims))
            weights = spread(weights, self.dims, self.shape, labels, name)
        return super().flat(weights, name)

    def restored(self, values: Any, columns: Names | Layout | str) -> Any:
        if isinstance(columns, str):
            return xr.DataArray(values.reshape(self.shape), self.coords, self.dims, columns)
        if not isinstance(columns, Layout):
            columns = Layout((COMPONENT,), (len(columns),), (columns,))
        names, shape = _names(columns, self.features), columns.shape or values.shape[1:]
        result = xr.DataArray(values.reshape(self.shape + shape), self.coords, self.dims + names)
        order = (*self.dims[: self.place], *names, *self.dims[self.place :])
        result = _with_coords(result, names, columns)
        return result.transpose(*(self.all_dims if set(order) == set(self.all_dims) else order))


def _names(layout: Layout, present: tuple[str, ...] = ()) -> tuple[Any, ...]:
    """Return the names of a model's feature dimensions; those `present`, if it knows none."""
    axes = layout.axes or (-1,)
    if all(isinstance(axis, str) for axis in axes):
        return axes
    if len(present) == len(axes) and COMPONENT not in present:
        return present
    return ("feature",) if len(axes) == 1 else tuple(f"feature_{i}" for i in range(len(axes)))


def _with_coords(array: Any, names: tuple[str, ...], layout: Layout) -> Any:
    for name, labels in zip(names, layout.coords or (), strict=False):
        if labels is not None and (index := pandas_index(labels)).nlevels > 1:
            array = array.assign_coords(xr.Coordinates.from_pandas_multiindex(index, name))
        elif labels is not None:
            array = array.assign_coords({name: index.rename(name)})
    return array


def by_variable(values: HostArray, layout: Layout, columns: Names) -> Any:
    """Return a (d, k) table with the dimensions of the features."""
    names = _names(layout)
    table = values.reshape(*(layout.shape or ()), len(columns))
    return _with_coords(
        xr.DataArray(table, {COMPONENT: list(columns)}, (*names, COMPONENT)), names, layout
    )


def as_table(others: Any, opened: Input) -> Any:
    """Return further columns for some rows as a pandas table, matched by label where it can be."""
    rows = opened.rows
    if not (isinstance(rows, LabelledRows) and set(rows.dims) & set(others.dims)):
        return others.to_pandas()
    if not (extra := [dim for dim in others.dims if dim not in rows.dims]):
        return pd.Series(rows.flat(others, "others"), opened.index, name=others.name)
    parts = (
        rows.flat(others.isel({extra[0]: at}), "others") for at in range(others.sizes[extra[0]])
    )
    return pd.DataFrame(np.column_stack(list(parts)), opened.index, others.get_index(extra[0]))


def spread(weights: Any, dims: Any, shape: tuple[int, ...], labels: Any, name: str) -> HostArray:
    """Return labelled weights, which may lack some of these dimensions, as an array of them all."""
    if foreign := [dim for dim in weights.dims if dim not in dims]:
        raise ValueError(f"{name} has the dimension {foreign[0]!r}; it may have those of {dims}.")
    for dim, size, wanted in zip(dims, shape, labels, strict=True):
        if wanted is not None and dim in weights.indexes:
            order = _order(index_labels(weights.indexes[dim]), tuple(wanted), f"{name}'s {dim!r}")
            weights = weights if order is None else weights.isel({dim: order})
        elif weights.sizes.get(dim, size) != size:
            raise ValueError(f"{name} has {weights.sizes[dim]} entries for {size} along {dim!r}.")
    values: HostArray = weights.variable.set_dims(dict(zip(dims, shape, strict=True))).values
    return values


def _order(labels: Names | None, wanted: Names | None, what: str) -> list[int] | None:
    if labels is None or wanted is None or labels == wanted:
        return None
    if len(set(wanted)) < len(wanted) or len(set(labels)) < len(labels):
        raise ValueError(f"The coordinates of {what} repeat, and differ from those expected.")
    return column_order(labels, wanted, what=f"coordinates of {what}")


def _feature_dims(X: Any, layout: Layout) -> tuple[Any, ...]:
    if layout.axes is None and X.ndim > 2:
        raise ValueError(
            f"This DataArray has the dimensions {X.dims}. Say which hold the features, as in "
            f"feature_axes={X.dims[1:]}; all the others hold the rows."
        )
    if not (names := [axis for axis in layout.axes or () if isinstance(axis, str)]):
        return tuple(X.dims[place] for place in layout.places(X.ndim))
    if absent := [name for name in layout.axes or () if name not in X.dims]:
        raise ValueError(
            f"The features lie along {layout.axes}, but this DataArray has no dimension "
            f"{absent[0]!r}; it has {X.dims}. Rename it, or name other feature_axes."
        )
    return tuple(names)


def open_labelled(
    X: Any, names: Names | None, layout: Layout, open_array: Callable[[Any], Input]
) -> Input:
    """Open a `DataArray`, with its features in the order of a model's coordinates or `names`."""
    dims = _feature_dims(X, layout)
    if X.chunks is None and (markers_of(X) or (X.encoding and X.nbytes > _SMALL_FILE)):
        opened = Input(_Lazy(X), "store", HOST, HOST, X.dtype)
    else:
        opened = open_array(X.variable[...].data if X.encoding else X.data)
    found = tuple(index_labels(X.indexes[dim]) if dim in X.indexes else None for dim in dims)
    wanted = layout.coords or ((names,) if len(dims) == 1 else (None,) * len(dims))
    orders = list(map(_order, found, wanted, map(repr, dims)))
    opened = folded(opened, Layout(tuple(map(X.dims.index, dims)), layout.shape), lazily=True)
    shape = tuple(X.sizes[dim] for dim in dims)
    if any(orders):
        each = [order or range(size) for order, size in zip(orders, shape, strict=True)]
        opened = picked(opened, np.ravel_multi_index(np.ix_(*each), shape).ravel())
    coords = tuple(theirs or ours for theirs, ours in zip(wanted, found, strict=True))
    unique = len(dims) == 1 and coords[0] is not None and len(set(coords[0])) == shape[0]
    rows, numbers = LabelledRows(X, dims), tuple(X.dims.index(dim) - X.ndim for dim in dims)
    return replace(
        opened,
        names=coords[0] if unique else None,
        table_library="xarray",
        index=X.indexes.get(rows.dims[0]) if len(rows.dims) == 1 else None,
        layout=Layout(dims, shape, coords, layout.weight, layout.numbers or numbers),
        rows=rows,
    )
