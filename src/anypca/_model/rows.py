"""Applies a function of rows to any input, and hands the result back in the same kind."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from anypca._backends import HOST, Array, Backend, Native, backend_of
from anypca._centring.blocks import LARGEST_FACTOR
from anypca._data import as_source
from anypca._data.base import Block, Walk
from anypca._data.cells import only_rows
from anypca._data.inputs import column_labels, is_table, open_input, refuse_other_width, shards_of
from anypca._data.opened import COMPONENT, Input, folded, widened
from anypca._data.weights import checked_weights
from anypca._labels import Names, are_same
from anypca._layout import Layout
from anypca._model.arrays import LIVE, ModelArrays
from anypca._model.projection import Projection
from anypca._solvers.solution import ARRAYS

#: Takes the projection, a block, the index of its first row, and whether it is one of many.
type RowFunction = Callable[[Projection, Any, int, bool], Array]

#: What the columns of a result are: these names, one number of this name, the features (None), or
#: several such numbers, into which this function splits them.
type Columns = Names | str | Callable[[Array], dict[str, Array]] | None

#: Up to this many cells are done at once, without threads.
SMALL_CELLS = 2**16
#: The same on a GPU, where a shifted copy of so many costs less than asking if it is needed.
_GPU_CELLS = 2**25
_LARGEST_HALF = 65504


class Misplaced(TypeError, ValueError):
    """The input belongs to another library or device than the model."""


def component_names(count: int, prefix: str = "PC") -> tuple[str, ...]:
    return tuple(f"{prefix}{number}" for number in range(1, count + 1))


def host_projection(model: ModelArrays, dtype: Any) -> Projection:
    """Return the projection for host memory, which is kept if the model cannot be edited."""
    projection: Projection | None = model._prepared.get(dtype)
    if projection is None:
        owner = backend_of(model.components)
        arrays: dict[str, Any] = {name: owner.to_numpy(getattr(model, name)) for name in ARRAYS}
        arrays |= dict.fromkeys(LIVE)
        on_host = replace(model, **arrays)
        overflows = model.scaled and not HOST.all(on_host._scale > 1 / LARGEST_FACTOR)
        projection = Projection(HOST, on_host, HOST.wide if overflows else dtype, checked=True)
        if owner.is_frozen:
            model._prepared[dtype] = projection
        if owner.is_plain and model.components.ndim == 2 and model.layout is None:
            model._prepared[projection.axes.dtype, model.n_features] = projection
    return projection


def over_rows(
    model: ModelArrays,
    function: RowFunction,
    X: Any,
    columns: Columns,
    *,
    of_scores: bool = False,
    out: Any = None,
    progress: bool = False,
    narrow: bool = True,
    weights: Any = None,
    checked: bool = True,
    invariant: bool = False,
) -> Any:
    """Apply `function` to rows that have the model's features or, with `of_scores`, its scores.

    The result has the kind and the axes of `X`. With `narrow`, half-precision input gives a
    half-precision result. The result of a row is multiplied by its entry of `weights`. Unless
    `checked`, bad cells spread to their row's result. An `invariant` result does not depend on how
    the axes are turned within their span.
    """
    names, layout = _expected(model, X, of_scores)
    if shards := shards_of(X, layout):
        options: dict[str, Any] = {"of_scores": of_scores, "narrow": narrow, "checked": checked}
        options |= {"weights": shards.per_row(weights), "invariant": invariant}
        result = over_rows(model, function, shards.local, columns, **options)
        if callable(columns):
            return [shards.joined(part, ()) for part in result]
        axes = (model.layout or Layout()).places(result.ndim if columns is None else X.ndim)
        first = () if isinstance(columns, str) else (min(axes),)
        return shards.joined(result, axes if columns is None else first)
    if model.components.ndim > 2 and model.feature_axes:
        raise ValueError(
            "This model was fitted under vmap with feature_axes; use it under vmap too."
        )
    reduced = model._reduced()
    opened = _opened(model, X, names, layout)
    if not opened.data.ndim:
        raise ValueError("Expected rows of numbers, got a single value. Reshape your data.")
    refuse_other_width(opened.shape[-1], model.n_components if of_scores else reduced.n_features)
    if weights is not None and len(opened.shape) != 2 and model.components.ndim == 2:
        opened = folded(opened, Layout((-1,)), lazily=False)
    if columns is None and reduced is not model:
        function = functools.partial(_widened, function, model.layout)
    settings = (out, progress, narrow, weights, checked)
    result = _applied(reduced._in_basis() if invariant else reduced, function, opened, *settings)
    if callable(columns):
        with opened.destination.guard():
            parts = columns(result)
        return [labelled(model, part, opened, X, name) for name, part in parts.items()]
    return result if out is not None else labelled(model, result, opened, X, columns)


def _opened(model: ModelArrays, X: Any, names: Names | None, layout: Layout | None) -> Input:
    tracked = backend_of(model.components).tracks_gradient(model.components)
    return open_input(X, names, view=not tracked, layout=layout, others=True)


def opened_flat(model: ModelArrays, X: Any) -> tuple[Input, Input]:
    """Return `X` opened for a model, and the same as a matrix whose results get no labels."""
    opened = _opened(model, X, model.feature_names, model.layout)
    is_matrix = len(opened.shape) in (0, 2)
    matrix = opened if is_matrix else folded(opened, Layout((-1,)), lazily=False)
    return opened, replace(matrix, table_library=None, rows=None, index=None)


def flat_rows(
    model: ModelArrays, function: RowFunction, X: Any, weights: Any = None
) -> tuple[Array, Input]:
    """Return k numbers for each row as a plain matrix, and the opened `X`."""
    opened, bare = opened_flat(model, X)
    result = over_rows(model, function, bare, (), narrow=False, weights=weights)
    return result.compute() if opened.kind == "dask" else result, opened


def _expected(model: ModelArrays, X: Any, of_scores: bool) -> tuple[Names | None, Layout | None]:
    """Return the names and the layout that the input should have."""
    if not of_scores:
        return model.feature_names, model.layout
    names, layout = component_names(model.n_components), model.layout
    if hasattr(X, "dims") and COMPONENT in X.dims:
        return names if COMPONENT in X.coords else None, Layout((COMPONENT,))
    if is_table(X):  # Scores under other names are taken in the order given.
        return names if are_same(column_labels(X), names) else None, None
    return None, layout and layout.of_scores(X.ndim if hasattr(X, "ndim") else np.ndim(X))


def _widened(
    function: RowFunction, layout: Layout | None, projection: Projection, *block: Any
) -> Array:
    return widened(function(projection, *block), layout, math.nan)


def _applied(
    model: ModelArrays,
    function: RowFunction,
    opened: Input,
    out: Any,
    progress: bool,
    narrow: bool,
    weights: Any,
    checked: bool,
) -> Array:
    data, backend, destination = opened.data, opened.backend, opened.destination
    owner = backend_of(model.components)
    tracked = owner.tracks_gradient(model.components)
    if not destination.same_place(owner):
        raise Misplaced(
            f"The model is for {owner}, but the input is {destination}. Call model.to(like) "
            "with an array of that kind, or move the input."
        )
    stacked, cells = model.components.ndim > 2, math.prod(data.shape)
    if stacked:
        _refuse_other_stack(model, opened)
    traced = backend.is_traced(model.components) or (
        opened.kind == "array" and backend.is_traced(data)
    )
    dtype = backend.working_dtype(data.dtype)
    narrow = narrow and out is None and destination.is_floating(opened.dtype)
    result_dtype = opened.dtype if narrow else None
    if narrow and not traced and float(destination.finfo(opened.dtype).max) == _LARGEST_HALF:
        function = functools.partial(_within_half, function)
    whole = opened.kind in ("array", "view") and out is None
    whole = whole and (
        tracked
        or traced
        or stacked
        or (opened.kind == "array" and backend.tracks_gradient(data))
        or (cells <= (_GPU_CELLS if backend.is_remote else SMALL_CELLS) and not progress)
    )

    with backend.guard(cells if opened.kind != "dask" else 0, destination):
        if weights is not None:
            weights = checked_weights(backend, opened.per_row(weights), data.shape[-2])
        if backend.is_plain:
            projection = host_projection(model, dtype)
        else:  # Traced code may be out of the reach of `guard`, but nothing lowers float64.
            exact = backend.float32_is_exact and not traced
            projection = Projection(
                backend, model, dtype if exact else backend.wide, checked=not traced
            )
        if not checked:
            projection = Projection(backend, projection.model, projection.dtype, checked=False)
        if (
            backend is destination
            and result_dtype is not None
            and backend.finfo(result_dtype).bits < 32
        ):
            dtype = result_dtype
        if whole:
            rows = data[...] if weights is None else only_rows(backend, data[...], weights > 0)
            result = _times(backend, function(projection, rows, 0, False), weights, dtype)
        else:
            result = _by_blocks(opened, projection, function, dtype, out, progress, weights)
    if backend is not destination and out is None:
        result = destination.from_numpy(result)
        result = result if result_dtype is None else destination.cast(result, result_dtype)
    return result


def _within_half(
    function: RowFunction, projection: Projection, data: Any, first: int, bulk: bool
) -> Array:
    """Apply `function`, and refuse a result that float16 would turn into inf."""
    backend, result = projection.backend, function(projection, data, first, bulk)
    if projection.checked and not backend.all(backend.xp.abs(result) <= _LARGEST_HALF):
        raise ValueError(
            f"The result has values above {_LARGEST_HALF}, which float16 cannot hold. Convert the "
            "input to float32, or pass a float32 array as out=."
        )
    return result


def _times(backend: Backend, result: Array, weights: Array | None, dtype: Any) -> Array:
    if weights is not None:
        result = backend.xp.where(weights[:, None] > 0, result * weights[:, None], 0.0)
    return backend.cast(result, dtype)


def _by_blocks(
    opened: Input,
    projection: Projection,
    function: RowFunction,
    dtype: Any,
    out: Any,
    progress: bool,
    weights: Array | None,
) -> Any:
    backend, shape = opened.backend, opened.data.shape
    if len(shape) != 2 and out is not None:
        raise ValueError(f"out= needs 2D input, not shape {tuple(shape)}. Reshape it to rows.")
    if len(shape) != 2 and opened.kind == "array":
        opened = folded(opened, Layout((-1,)), lazily=True)
    source = as_source(replace(opened, rows=None), weights, progress=progress)
    walk = Walk(source.dtype, math.prod(projection.axes.shape))

    receiver = backend if out is None or opened.kind == "dask" else backend_of(out)

    def on_block(block: Block) -> Native:
        result = function(projection, block.data, block.rows.start, True)
        return receiver.adopt(_times(backend, result, block.weights, dtype), backend)

    like = backend.cast(
        function(projection, backend.full((1, shape[-1]), 0.0, projection.dtype), 0, False), dtype
    )
    like, expected = like[:0, ...], (*shape[:-1], *like.shape[1:])
    if out is not None and not (
        tuple(out.shape) == expected and backend_of(out).is_floating(out.dtype)
    ):
        raise ValueError(
            f"out must be a floating-point array of shape {expected}, "
            f"not {out.dtype} of shape {tuple(out.shape)}."
        )
    if not source.shape[0]:
        return backend.xp.reshape(like, expected) if out is None else out
    result = source.map_rows(on_block, like, walk, out)
    return result if len(shape) == 2 else backend.xp.reshape(result, expected)


def _refuse_other_stack(model: ModelArrays, opened: Input) -> None:
    stack, shape = tuple(model.components.shape[:-2]), tuple(opened.data.shape)
    sizes = zip(reversed(stack), reversed(shape[:-2]), strict=False)
    if (
        opened.kind not in ("array", "view")
        or len(shape) < 2
        or any(a != b and 1 not in (a, b) for a, b in sizes)
    ):
        raise ValueError(
            f"This is a stack of {stack} models, which needs a dense array in memory of shape "
            f"{(*stack, 'n', shape[-1])}; got {shape}."
        )


def labelled(
    model: ModelArrays, values: Any, opened: Input, X: Any, columns: Names | str | None
) -> Any:
    """Give a result the axes and labels of the input `X`. See `over_rows` for its `columns`."""
    if opened.table_library not in (None, "xarray"):
        from anypca._data.frames import row_frame, row_series

        if isinstance(columns, str):
            return row_series(values, columns, X)
        names = model.feature_names if columns is None else columns
        return row_frame(values, names or [f"x{index}" for index in range(values.shape[1])], X)
    if opened.rows is None:
        return values
    layout = model.layout or Layout()
    if layout.coords is None and model.feature_names:
        layout = layout._replace(coords=(model.feature_names,))
    return opened.rows.restored(values, layout if columns is None else columns)
