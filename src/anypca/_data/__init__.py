"""Kinds of input. Each is a `Source` of blocks, which `Centred` presents to the solvers."""

import math
from typing import Any

from anypca._backends import HOST, Backend, backend_of
from anypca._data.base import Facts, Passes, Source
from anypca._data.chunked import StoreSource
from anypca._data.inputs import moved, refuse_non_matrix
from anypca._data.memory import resident
from anypca._data.opened import Input, kept_names
from anypca._data.weights import counted


def as_source(
    opened: Input, weights: Any = None, target: Backend | None = None, progress: bool = False
) -> Source:
    """Return the source that reads `opened`, and computes on `target` if there is one."""
    data, backend, dense = opened.data, target or opened.backend, opened.kind == "array"
    refuse_non_matrix(data.shape[-2:] if dense else data.shape)
    if opened.kind == "dask" and any(map(math.isnan, data.shape)):
        raise ValueError("The Dask array has chunks of unknown size; call X.compute_chunk_sizes().")
    traced = dense and opened.backend.is_traced(data)
    traced = traced or (weights is not None and backend_of(weights).is_traced(weights))
    names = kept_names(opened.names, opened.layout)
    facts = Facts(Passes(progress and not traced), names, opened.grain, traced, opened.layout)
    weights, count = counted(backend, opened.per_row(weights), data.shape[-2], traced)
    if opened.kind == "dask":
        if target is not None:
            raise ValueError(
                "device= does not apply to Dask arrays, whose chunks stay on the workers."
            )
        from anypca._data.dask import DaskSource

        return DaskSource(opened, facts, weights)
    on_host = opened.backend is HOST and opened.kind != "sparse"
    sent = on_host and data.ndim == 2 and backend is not HOST and not traced
    if opened.kind == "store" or sent:
        return StoreSource(backend, data, facts, weights)
    return resident(backend, moved(opened, backend), facts, weights, count=count)
