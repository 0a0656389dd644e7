"""Applies a function of rows to any input, and hands the result back in the same kind."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from anypca._backends import HOST, Array, Backend, backend_of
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
        arrays = {name: owner.to_numpy(getattr(model, name)) for name in ARRAYS}
        on_host = replace(model, **arrays, basis=None, root=None, size=None)
        with HOST.guard():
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
    given = open_input(X, model.feature_names if width is None else names, view=not tracked)
    data, be, home = given.data, given.be, given.home
    if not home.same_place(owner):
        raise Misplaced(
            f"The model is for {owner}, but the input is {home}. Call model.to(like) with an array "
            "of that kind, or move the input."
        )
    if not data.ndim:
        raise ValueError("Expected rows of numbers, got a single value. Reshape your data.")
    refuse_other_width(data.shape[-1], model.n_features if width is None else width)
    stacked, cells = model.components.ndim > 2, math.prod(data.shape)
    if stacked:
        _refuse_other_stack(model, given)
    traced = be.is_traced(model.components) or (given.kind == "array" and be.is_traced(data))
    dtype = be.working_dtype(data.dtype)
    narrow = narrow and out is None and home.is_floating(given.dtype)
    result_dtype = given.dtype if narrow else None
    if narrow and not traced and float(home.xp.finfo(given.dtype).max) == _LARGEST_HALF:
        function = functools.partial(_within_half, function)
    if weights is not None:
        with be.guard():
            weights = checked_weights(be, in_row_order(weights, given.index), data.shape[-2])
    whole = given.kind == "array" and out is None
    whole = whole and (
        tracked
        or traced
        or stacked
        or be.tracks_gradient(data)
        or (cells <= SMALL_CELLS and not progress)
    )

    with be.guard(cells if given.kind != "dask" else 0):
        if be.is_plain:
            projection = host_projection(model, dtype)
        else:  # Traced code may be out of the reach of `guard`, but nothing lowers float64.
            exact = be.float32_is_exact and not traced
            projection = Projection(be, model, dtype if exact else be.wide, checked=not traced)
        if not checked:
            projection = Projection(be, projection.model, projection.dtype, checked=False)
        if be is home and result_dtype is not None and be.xp.finfo(result_dtype).bits < 32:
            dtype = result_dtype
        if whole:
            rows = data[...] if weights is None else only_rows(be, data[...], weights > 0)
            result = _times(be, function(projection, rows, 0, False), weights, dtype)
        else:
            result = _by_blocks(given, projection, function, dtype, out, progress, weights)
    if be is not home and out is None:
        result = home.from_numpy(result)
        result = result if result_dtype is None else home.cast(result, result_dtype)
    return result, given


def _within_half(
    function: RowFunction, projection: Projection, data: Any, first: int, bulk: bool
) -> Array:
    """Apply `function`, and refuse a result that float16 would turn into inf."""
    be, result = projection.be, function(projection, data, first, bulk)
    if projection.checked and not be.all(be.xp.abs(result) <= _LARGEST_HALF):
        raise ValueError(
            f"The result has values above {_LARGEST_HALF}, which float16 cannot hold. Convert the "
            "input to float32, or pass a float32 array as out=."
        )
    return result


def _times(be: Backend, result: Array, weights: Array | None, dtype: Any) -> Array:
    if weights is not None:
        result = be.xp.where(weights[:, None] > 0, result * weights[:, None], 0.0)
    return be.cast(result, dtype)


def _by_blocks(
    given: Input,
    projection: Projection,
    function: RowFunction,
    dtype: Any,
    out: Any,
    progress: bool,
    weights: Array | None,
) -> Any:
    be, shape = given.be, given.data.shape
    if len(shape) != 2 and out is not None:
        raise ValueError(f"out= needs 2D input, not shape {tuple(shape)}. Reshape it to rows.")
    if len(shape) != 2 and given.kind == "array":
        given = replace(given, data=be.xp.reshape(given.data, (-1, shape[-1])))
    source = as_source(given, weights, progress=progress)
    walk = Walk(source.dtype, math.prod(projection.axes.shape))

    receiver = be if out is None or given.kind == "dask" else backend_of(out)

    def on_block(block: Block) -> Array:
        result = function(projection, block.data, block.rows.start, True)
        return receiver.adopt(_times(be, result, block.weights, dtype), be)

    like = be.cast(
        function(projection, be.full((1, shape[-1]), 0.0, projection.dtype), 0, False), dtype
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
    return result if len(shape) == 2 else be.xp.reshape(result, expected)


def _refuse_other_stack(model: ModelArrays, given: Input) -> None:
    stack, shape = tuple(model.components.shape[:-2]), tuple(given.data.shape)
    sizes = zip(reversed(stack), reversed(shape[:-2]), strict=False)
    if given.kind != "array" or len(shape) < 2 or any(a != b and 1 not in (a, b) for a, b in sizes):
        raise ValueError(
            f"This is a stack of {stack} models, which needs a dense array in memory of shape "
            f"{(*stack, 'n', shape[-1])}; got {shape}."
        )


def labelled(values: Array, given: Input, X: Any, columns: Names | str | None) -> Any:
    """Return a table or a series with the rows' index if `X` was a table, else the array."""
    if given.table_library is None:
        return values
    from anypca._data.frames import row_frame, row_series

    if isinstance(columns, str):
        return row_series(values, columns, X)
    return row_frame(values, columns or [f"x{index}" for index in range(values.shape[1])], X)
