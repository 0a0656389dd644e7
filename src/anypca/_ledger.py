"""Where a fit keeps its small arrays.

A GPU takes ten times as long as NumPy to start work on a short vector, and must be waited for at
every decision. So its blocks and large matrices stay on it, while means, eigenvalues and small
matrices are fetched in one transfer and worked on by the host. Elsewhere nothing moves.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from anypca._backends import ANY_SIZE, HOST, Array, Backend, backend_of

#: Up to these sizes the host is done with a vector, or a matrix's eigenpairs, before a GPU is.
SHORT, SMALL = 2**14, 2**16
#: The same for a matrix of which all eigenvectors are wanted, by its rows.
HOST_SIZE = 128
_ON_HOST = {np.ndarray, type(None)}


def ledger_for(backend: Backend, cells: int = 0) -> Backend:
    """Return the backend for vectors of so many `cells`, if their values can be read."""
    return HOST if backend.is_remote and cells <= SHORT else backend


def holder_for(backend: Backend, shape: tuple[int, ...], all_vectors: bool = False) -> Backend:
    """Return the backend for a matrix, which may be wanted for `all_vectors`."""
    small = math.prod(shape) <= (HOST_SIZE**2 if all_vectors else SMALL)
    return HOST if backend.is_remote and small else backend


def on(backend: Backend, x: Any) -> Any:
    """Return an array of any library and device, or None, as one of `backend`."""
    if x is None:
        return None
    owner = backend_of(x)
    return x if owner is backend else backend.adopt(x, owner)


def beside(like: Array, x: Any) -> Any:
    """Return `x` where the array `like` is."""
    return x if type(x) is type(like) else on(backend_of(like), x)


def if_small(x: Array, all_vectors: bool = False) -> Array:
    """Return a matrix on the host, if it is worked on faster there."""
    backend = backend_of(x)
    if not backend.is_remote or backend.is_traced(x):
        return x
    moved: Array = on(holder_for(backend, x.shape, all_vectors), x)
    return moved


def fetched(ledger: Backend, *arrays: Any) -> list[Any]:
    """Return floating-point arrays, or Nones, on `ledger`. Those of a GPU come in one transfer."""
    if ledger.is_plain and {*map(type, arrays)} <= _ON_HOST:
        return [*arrays]
    away = [x for x in arrays if x is not None and backend_of(x).is_remote]
    if len(away) < 2 or not ledger.is_plain:
        return [on(ledger, x) for x in arrays]
    owner = backend_of(away[0])
    flat = owner.to_numpy(owner.xp.concat([owner.xp.reshape(x, (-1,)) for x in away]))
    found, start = {}, 0
    for x in away:
        part = flat[start : (start := start + math.prod(x.shape))].reshape(x.shape)
        found[id(x)] = part.astype(same_float(ledger, owner, x.dtype), copy=False)
    return [found.get(id(x), x) for x in arrays]


def same_float(backend: Backend, owner: Backend, dtype: Any) -> Any:
    """Return how `backend` spells a float32 or float64 `dtype` of `owner`."""
    return backend.xp.float32 if dtype == owner.xp.float32 else backend.wide


def as_float(backend: Backend, x: Array, dtype: Any, owner: Backend | None = None) -> Array:
    """Return `x` on `backend` in its `dtype` or an `owner`'s. Casting first may spare a GPU."""
    holder = backend_of(x)
    moved: Array = on(backend, holder.cast(x, same_float(holder, owner or backend, dtype)))
    return moved


def host_guard(backend: Backend) -> AbstractContextManager[Any]:
    """Keep BLAS from waking threads for the small matrices of a GPU's fit."""
    return HOST.guard(ANY_SIZE) if backend.is_remote else nullcontext()
