"""What a solver is asked for, and what it returns."""

from typing import Any, NamedTuple

from anypca._backends import Array


class Wanted(NamedTuple):
    """At `most` so many components or, given a `fraction`, the fewest that explain more than it."""

    most: int
    fraction: float | None = None

    def among(self, xp: Any, shares: Array) -> int:
        """Return how many are wanted of those with these leading shares of the variance."""
        if self.fraction is None:
            return self.most
        short = xp.count_nonzero(xp.cumulative_sum(shares) <= self.fraction)
        return min(self.most, int(short) + 1)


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
