"""NumPy's namespace without the Python wrappers that take longer than small arrays do."""

import types
from typing import Any

import numpy as np


def _reduction(ufunc: Any) -> Any:
    reduce = ufunc.reduce
    return lambda x, axis=None, dtype=None, keepdims=False: reduce(x, axis, dtype, None, keepdims)


def _take_along_axis(x: Any, indices: Any, axis: int) -> Any:
    if x.ndim == 2 and axis == -1:
        return x[np.arange(len(x))[:, None], indices]
    return np.take_along_axis(x, indices, axis)


def _with(module: types.ModuleType, **replacements: Any) -> Any:
    copy = types.ModuleType(module.__name__)
    vars(copy).update(vars(module), **replacements)
    return copy


LEAN_NUMPY = _with(
    np,
    float32=np.dtype(np.float32),
    float64=np.dtype(np.float64),
    sum=_reduction(np.add),
    max=_reduction(np.maximum),
    any=_reduction(np.logical_or),
    all=lambda x, **options: x.all(**options) if options else np.count_nonzero(x) == x.size,
    argmax=np.ndarray.argmax,
    astype=lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    reshape=lambda x, shape: x.reshape(shape),
    take_along_axis=_take_along_axis,
    linalg=_with(np.linalg, diagonal=lambda x: x.diagonal(0, -2, -1)),
)
