"""Parts input that carries derivatives into constants, which solvers see, and the live arrays."""

from typing import Any, NamedTuple

from anypca._backends import Array, Backend, backend_of
from anypca._data.inputs import Input, open_input


class Live(NamedTuple):
    """Rows, and their weights if those carry derivatives too."""

    rows: Array
    weights: Array | None


def opened_apart(X: Any, weights: Any, target: Backend | None) -> tuple[Input, Any, Live | None]:
    """Return the opened input and the weights as constants, and what is live, if anything is."""
    given = open_input(X)
    owner = given.be if weights is None else backend_of(weights)
    live_weights = weights is not None and owner.tracks_gradient(weights)
    if not (live_weights or (given.kind == "array" and given.be.tracks_gradient(given.data))):
        return given, weights, None
    home = target or given.home
    if live_weights and (given.kind != "array" or owner.name != home.name):
        raise ValueError(
            f"sample_weight carries derivatives, so X must be a dense {owner.name} array. Convert "
            "X, or detach the weights."
        )
    rows = home.adopt(given.data, given.be) if given.be.name == home.name else None
    rows = home.adopt(given.data[...], given.be) if rows is None else rows
    live = Live(rows, home.adopt(weights, owner) if live_weights else None)
    weights = owner.detach(weights) if live_weights else weights
    constant = open_input(home.detach(rows), view=not (live_weights and owner.is_traced(weights)))
    return constant, weights, live if live_weights or home.tracks_gradient(rows) else None
