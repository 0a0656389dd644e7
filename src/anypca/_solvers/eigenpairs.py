"""What a solver is asked for, and what it returns."""

import math
import sys
from typing import Any, NamedTuple

from anypca._backends import Array, Backend


class Wanted(NamedTuple):
    """At `most` so many components or, given a `fraction`, the fewest that explain more than it."""

    most: int
    fraction: float | None = None
    #: The count above which a fraction is refused.
    limit: int = sys.maxsize

    def among(self, xp: Any, shares: Array) -> int:
        """Return how many are wanted of those with these leading shares of the variance."""
        if self.fraction is None:
            return self.most
        short = xp.count_nonzero(xp.cumulative_sum(shares) <= self.fraction)
        return min(self.most, int(short) + 1)

    def fewest_after(self, be: Backend, leading: Array, squares: float = math.inf) -> int:
        """Return the fewest for the fraction, given the first shares and the others' `squares`."""
        short = max(0.0, (self.fraction or 0.0) - be.total(be.cast(leading, be.wide)))
        more = math.ceil(max(short / max(float(leading[-1]), 1e-30), short * short / squares))
        return min(self.most, int(leading.shape[0]) + more)

    def refuse_past_limit(self, count: int) -> None:
        if self.fraction is not None and count > self.limit:
            raise ValueError(
                f"A fraction of {self.fraction:.4g} needs at least {count} components of this "
                f"data, which is above the limit of {self.limit}. Ask for less, or for a count."
            )


class Spectrum(NamedTuple):
    """Leading eigenpairs of ``Z.T @ Z``, whose trace is 1."""

    values: Array
    #: Orthonormal rows. Those of null values may be absent or arbitrary.
    axes: Array
    #: The sums of the other eigenvalues and of their squares.
    leftover: float
    leftover_squares: float
    #: The largest relative residual, where the solver iterated.
    residual: float | None = None
    #: Corrections to the columns' means, where the solver found better ones.
    mean_shift: Array | None = None
    converged: bool = True


class Imprecise(Exception):
    """Products in working precision cannot resolve the wanted components."""


class Stalled(Exception):
    """An iteration would not converge, or not sooner than a direct solver."""
