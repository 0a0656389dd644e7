"""A finished decomposition in the data's own units, and the rules that every solver shares."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from anypca._backends import Array
from anypca._options import Options
from anypca._centring.statistics import Count

#: Whole weights add null components as repeated rows would, but only up to this many in all.
_MAX_PADDED = 1024


@dataclass(frozen=True)
class Report:
    """How a model was computed.

    Attributes
    ----------
    solver : str
    reason : str
        Why that solver was used.
    passes : int
        How many times the data was read.
    residual : float or None
        The largest relative residual of an iteration; None for a direct decomposition.
    converged : bool
        False only if ``missing="em"`` ran out of iterations.
    """

    solver: str
    reason: str
    passes: int
    residual: float | None = None
    converged: bool = True


class Solution(NamedTuple):
    """The arrays of a model, before their signs are fixed."""

    components: Array
    deviations: Array
    leftover: Array
    leftover_dof: Array
    column_mean: Array
    column_std: Array
    n_samples: int
    divisor: float
    report: Report


ARRAYS = ("components", "deviations", "leftover", "leftover_dof", "column_mean", "column_std")


def count_to_find(options: Options, count: Count, width: int) -> int:
    """Return the most components that the model may have."""
    most = options.count(count.n_samples, width)
    if options.n_components == "mle" and count.n_samples < width:
        raise ValueError(
            "n_components='mle' is only supported if n_samples >= n_features; "
            "n_components='threshold' works on wide data."
        )
    return (
        most if isinstance(options.n_components, int) else min(most, max(count.rows, _MAX_PADDED))
    )


def is_above_floor(leftover: Any, largest: Any, floor: float, others: int) -> Any:
    """Tell whether the `others` discarded components are more than null on average."""
    return leftover > floor**2 * others * largest
