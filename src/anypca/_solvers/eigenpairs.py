"""What a solver is asked for, and what it returns."""

import math
import sys
from typing import Any, NamedTuple

from anypca._backends import Array, Backend
from anypca._backends.types import Namespace
from anypca._centring.operator import Centred
from anypca._ledger import on
from anypca._options import Options


class Wanted(NamedTuple):
    """`at_most` so many components or, given a `fraction`, the fewest that explain more than it."""

    at_most: int
    fraction: float | None = None
    #: The count above which a fraction is refused.
    limit: int = sys.maxsize

    def among(self, xp: Namespace, shares: Array) -> int:
        """Return how many are wanted of those with these leading shares of the variance."""
        if self.fraction is None:
            return self.at_most
        short = xp.count_nonzero(xp.cumulative_sum(shares) <= self.fraction)
        return min(self.at_most, int(short) + 1)

    def fewest_after(self, backend: Backend, leading: Array, squares: float = math.inf) -> int:
        """Return the fewest for the fraction, given the first shares and the others' `squares`."""
        short = max(
            0.0, (self.fraction or 0.0) - backend.total(backend.cast(leading, backend.wide))
        )
        more = math.ceil(max(short / max(float(leading[-1]), 1e-30), short * short / squares))
        return min(self.at_most, int(leading.shape[0]) + more)

    def refuse_past_limit(self, count: int) -> None:
        if self.fraction is not None and count > self.limit:
            raise ValueError(
                f"A fraction of {self.fraction:.4g} needs at least {count} components of this "
                f"data, which is above the limit of {self.limit}. Ask for less, or for a count."
            )


class Eigenpairs(NamedTuple):
    """Leading eigenpairs of ``Z.T @ Z``, whose trace is 1, with what the certificate judges."""

    values: Array
    #: Rows, which unlike the rest need not be on the ledger. Those of null values may be anything.
    vectors: Array
    #: The sums of the other eigenvalues and of their squares, each of shape (..., 1).
    leftover: Array
    leftover_squares: Array
    #: What rounding in the products may have done to each value, and to `leftover`.
    error: Any = 0.0
    leftover_error: Any = 0.0
    #: The precision of the decomposition, relative to the largest value.
    eps: float = 0.0
    #: The largest relative residual, where the solver iterated.
    residual: float | None = None
    is_orthonormal: bool = True
    #: The other values and vectors, where a derivative needs them and the solver has them.
    others: tuple[Array, Array] | None = None
    #: The matrix that was decomposed, and all its eigenpairs if known, for the next attempt.
    formed: tuple[Array, Array | None, Array | None] | None = None


class Failure(NamedTuple):
    """Why an iteration gave up. A proposal gives no reason, as another attempt always follows."""

    reason: str
    #: Whether finer products would help. If not, only another solver will.
    too_coarse: bool = False


class Task(NamedTuple):
    """All that a solver is given."""

    centred: Centred
    wanted: Wanted
    options: Options
    #: Whether the decomposition itself is made in the widest float.
    wide: bool
    #: Whether a direct solver should return the other eigenpairs too.
    complete: bool
    #: What the last attempt on the same products found.
    start: Eigenpairs | None
    #: An iteration's costs, and the work after which it should give up.
    operator: Any
    budget: float

    def warm_rows(self, backend: Backend, dtype: Any) -> Array | None:
        """Return the wanted axes of `init`, if there is one."""
        axes = self.options.start
        if axes is None or not axes.shape[0] or self.wanted.fraction is not None:
            return None
        rows = backend.cast(on(backend, axes[: min(axes.shape[0], self.wanted.at_most), :]), dtype)
        return backend.xp.where(backend.xp.isfinite(rows), rows, 0.0)


def sum_of(backend: Backend, x: Array) -> Array:
    return backend.xp.sum(x, axis=-1, keepdims=True)


def sum_of_squares(backend: Backend, x: Array) -> Array:
    return backend.xp.sum(x * x, axis=-1, keepdims=True)


def from_all(task: Task, values: Array, vectors: Array) -> Eigenpairs:
    """Return the wanted part of a complete decomposition that has no error to speak of."""
    backend, xp = task.centred.ledger, task.centred.ledger.xp
    values = on(backend, values)
    count = task.wanted.among(xp, values)
    task.wanted.refuse_past_limit(count)
    places = backend.cast(backend.arange(values.shape[-1]), backend.wide)
    rest = xp.where(places < task.centred.rank, values, 0.0)[..., count:]
    total, squares = sum_of(backend, rest), sum_of_squares(backend, rest)
    others = (rest, vectors[..., count:, :]) if task.complete else None
    return Eigenpairs(values[..., :count], vectors[..., :count, :], total, squares, others=others)


def of_iteration(
    centred: Centred, values: Array, vectors: Array, leftover: tuple[float, float], **judged: Any
) -> Eigenpairs:
    backend, values = centred.ledger, on(centred.ledger, values)
    total, squares = (backend.full((1,), each, backend.wide) for each in leftover)
    return Eigenpairs(backend.cast(values, backend.wide), vectors, total, squares, **judged)
