"""Kinds of input. Each is a `Source` of blocks, which `Centred` presents to the solvers."""

import math
from typing import Any

from anypca._backends import HOST, Backend, backend_of
from anypca._data.base import Facts, Passes, Source
from anypca._data.chunked import StoreSource
from anypca._data.inputs import Input, moved, refuse_non_matrix
from anypca._data.memory import resident
from anypca._data.weights import counted, in_row_order


def as_source(
    given: Input, weights: Any = None, target: Backend | None = None, progress: bool = False
) -> Source:
    """Return the source that reads `given`, and computes on `target` if there is one."""
    data, be, dense = given.data, target or given.be, given.kind == "array"
    refuse_non_matrix(data.shape[-2:] if dense else data.shape)
    if given.kind == "dask" and any(map(math.isnan, data.shape)):
        raise ValueError("The Dask array has chunks of unknown size; call X.compute_chunk_sizes().")
    traced = dense and given.be.is_traced(data)
    traced = traced or (weights is not None and backend_of(weights).is_traced(weights))
    facts = Facts(Passes(progress and not traced), given.names, given.grain, traced)
    weights, count = counted(be, in_row_order(weights, given.index), data.shape[-2], traced)
    if given.kind == "dask":
        if target is not None:
            raise ValueError(
                "device= does not apply to Dask arrays, whose chunks stay on the workers."
            )
        from anypca._data.dask import DaskSource

        return DaskSource(given, facts, weights)
    sent = dense and data.ndim == 2 and given.be is HOST and be is not HOST and not traced
    if given.kind == "store" or sent:
        return StoreSource(be, data, facts, weights)
    return resident(be, moved(given, be), facts, weights, count=count)
