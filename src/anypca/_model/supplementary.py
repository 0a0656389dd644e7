"""Columns that were not fitted, set against the scores."""

import math
from typing import Any

from anypca._backends import backend_of
from anypca._data.faults import refuse_bad_cells
from anypca._data.inputs import moved
from anypca._data.uses import open_beside
from anypca._data.weights import checked_weights
from anypca._model import analysis
from anypca._model.arrays import ModelArrays
from anypca._model.rows import component_names, flat_rows, opened_flat


def correlations_with(model: ModelArrays, X: Any, others: Any, weights: Any) -> Any:
    opened, bare = opened_flat(model, X)
    given, owner = open_beside(others, opened), backend_of(model.components)
    with owner.guard():
        weights = checked_weights(owner, opened.per_row(weights), bare.shape[0])
        counted = None if weights is None else owner.cast(weights > 0, owner.wide)
        scores = flat_rows(model, analysis.standard_scores, bare, counted)[0]
        columns = moved(given, owner)
        columns = columns.dense() if given.kind == "sparse" else columns[...]
        if not (owner.is_traced(columns) or math.isfinite(owner.total(owner.detach(columns)))):
            refuse_bad_cells(owner, columns, gaps=True, names=given.names)
        table: Any = owner.cast(analysis.cross_correlations(columns, scores, weights), scores.dtype)
    if not (owner.is_plain and given.names and given.table_library):
        return table
    from anypca._data.frames import labelled_frame

    library = "pandas" if given.table_library == "xarray" else given.table_library
    by_component = dict(zip(component_names(model.n_components), table.T, strict=True))
    return labelled_frame(by_component, "variable", given.names, library)
