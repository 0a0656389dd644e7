"""Applies a function of rows to any input, and hands the result back in the same kind."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from anypca._backends import HOST, Array, Backend, Native, backend_of
from anypca._data import as_source
from anypca._data.base import Block, Walk
from anypca._data.batches import refuse_other_width
from anypca._data.cells import only_rows
from anypca._data.inputs import Input, open_input
from anypca._data.weights import checked_weights, in_row_order
from anypca._labels import Names
from anypca._model.arrays import ModelArrays
from anypca._model.projection import Projection
from anypca._solvers.solution import ARRAYS

#: Takes the projection, a block, the index of its first row, and whether it is one of many.
RowFunction: TypeAlias = Callable[[Projection, Any, int, bool], Array]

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
        on_host = replace(model, **arrays, basis=None, root=None, size=None)
        projection = Projection(HOST, on_host, dtype, checked=True)
        if owner.is_frozen:
            model._prepared[dtype] = projection
        if owner.is_plain and model.components.ndim == 2:
            model._prepared[projection.axes.dtype, model.n_features] = projection
    return projection


def over_rows(
    model: ModelArrays,
    function: RowFunction,
    X: Any,
    *,
    width: int | None = None,
    names: Names | None = None,
    out: Any = None,
    progress: bool = False,
    narrow: bool = True,
    weights: Any = None,
    checked: bool = True,
    invariant: bool = False,
) -> tuple[Array, Input]:
    """Apply `function` to rows that have the model's columns, or this `width` and these `names`.

    With `narrow`, half-precision input gives a half-precision result. The result of a row is
    multiplied by its entry of `weights`. Unless `checked`, bad cells spread to their row's result.
    An `invariant` result does not depend on how the axes are turned within their span.
    """
    model, owner = model._in_basis() if invariant else model, backend_of(model.components)
    tracked = owner.tracks_gradient(model.components)
    opened = open_input(X, model.feature_names if width is None else names, view=not tracked)
    data, backend, destination = opened.data, opened.backend, opened.destination
    if not destination.same_place(owner):
        raise Misplaced(
            f"The model is for {owner}, but the input is {destination}. Call model.to(like) "
            "with an array of that kind, or move the input."
        )
    if not data.ndim:
        raise ValueError("Expected rows of numbers, got a single value. Reshape your data.")
    refuse_other_width(data.shape[-1], model.n_features if width is None else width)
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
    whole = opened.kind == "array" and out is None
    whole = whole and (
        tracked
        or traced
        or stacked
        or backend.tracks_gradient(data)
        or (cells <= (_GPU_CELLS if backend.is_remote else SMALL_CELLS) and not progress)
    )

    with backend.guard(cells if opened.kind != "dask" else 0):
        if weights is not None:
            weights = checked_weights(backend, in_row_order(weights, opened.index), data.shape[-2])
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
    return result, opened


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
        opened = replace(opened, data=backend.xp.reshape(opened.data, (-1, shape[-1])))
    source = as_source(opened, weights, progress=progress)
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
        return like if out is None else out
    result = source.map_rows(on_block, like, walk, out)
    return result if len(shape) == 2 else backend.xp.reshape(result, expected)


def _refuse_other_stack(model: ModelArrays, opened: Input) -> None:
    stack, shape = tuple(model.components.shape[:-2]), tuple(opened.data.shape)
    sizes = zip(reversed(stack), reversed(shape[:-2]), strict=False)
    if (
        opened.kind != "array"
        or len(shape) < 2
        or any(a != b and 1 not in (a, b) for a, b in sizes)
    ):
        raise ValueError(
            f"This is a stack of {stack} models, which needs a dense array in memory of shape "
            f"{(*stack, 'n', shape[-1])}; got {shape}."
        )


def labelled(values: Any, opened: Input, X: Any, columns: Names | str | None) -> Any:
    """Return a table or a series with the rows' index if `X` was a table, else the array."""
    if opened.table_library is None:
        return values
    from anypca._data.frames import row_frame, row_series

    if isinstance(columns, str):
        return row_series(values, columns, X)
    return row_frame(values, columns or [f"x{index}" for index in range(values.shape[1])], X)
