"""Parts input that carries derivatives into constants, which solvers see, and the live arrays."""

from dataclasses import replace
from typing import Any, NamedTuple

from anypca._backends import Array, Backend, backend_of
from anypca._data.inputs import moved, open_input
from anypca._data.opened import Input
from anypca._layout import Layout


class Live(NamedTuple):
    """Rows, and their weights if those carry derivatives too."""

    rows: Array
    weights: Array | None


def opened_apart(
    X: Any, weights: Any, target: Backend | None, layout: Layout | None
) -> tuple[Input, Any, Live | None]:
    """Return the opened input and the weights as constants, and what is live, if anything is."""
    opened = open_input(X, layout=layout)
    owner = opened.backend if weights is None else backend_of(weights)
    live_weights = weights is not None and owner.tracks_gradient(weights)
    if not (
        live_weights or (opened.kind == "array" and opened.backend.tracks_gradient(opened.data))
    ):
        return opened, weights, None
    destination = target or opened.destination
    if live_weights and (opened.kind not in ("array", "view") or owner.name != destination.name):
        raise ValueError(
            f"sample_weight carries derivatives, so X must be a dense {owner.name} array. Convert "
            "X, or detach the weights."
        )
    rows, weights = moved(opened, destination)[...], opened.per_row(weights)
    live = Live(rows, destination.adopt(weights, owner) if live_weights else None)
    weights = owner.detach(weights) if live_weights else weights
    constant = open_input(
        destination.detach(rows), view=not (live_weights and owner.is_traced(weights))
    )
    constant = replace(constant, layout=opened.layout, rows=opened.rows)
    return constant, weights, live if live_weights or destination.tracks_gradient(rows) else None
