"""Kinds of input. Each is a `Source` of blocks, which `Centred` presents to the solvers."""

import math
from typing import Any

from anypca._backends import HOST, Backend
from anypca._data.base import Source
from anypca._data.chunked import StoreSource
from anypca._data.inputs import Input, moved, refuse_non_matrix
from anypca._data.memory import resident
from anypca._data.weights import checked_weights, in_row_order


def as_source(given: Input, weights: Any = None, target: Backend | None = None) -> Source:
    """Return the source that reads `given`, and computes on `target` if there is one."""
    data, be = given.data, target or given.be
    refuse_non_matrix(data.shape)
    if given.kind == "dask" and any(map(math.isnan, data.shape)):
        raise ValueError("The Dask array has chunks of unknown size; call X.compute_chunk_sizes().")
    weights = checked_weights(be, in_row_order(weights, given.index), data.shape[0])
    source: Source
    if given.kind == "dask":
        if target is not None:
            raise ValueError(
                "device= does not apply to Dask arrays, whose chunks stay on the workers."
            )
        from anypca._data.dask import DaskSource

        source = DaskSource(given, weights)
    elif given.kind == "store" or (given.kind == "array" and given.be is HOST and be is not HOST):
        source = StoreSource(be, data, weights)
    else:
        source = resident(be, moved(given, be), weights)
    source.names, source.grain = given.names, given.grain
    return source
