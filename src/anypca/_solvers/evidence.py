"""Evidence that converged Ritz pairs are the leading ones, from the run that found them.

A small residual says that a pair is an eigenpair, and nothing of what was missed. But a unit
eigenvector v, with eigenvalue t, meets a Ritz pair (θ, y) with residual r in
``v·y = v·r / (t - θ)``. Summed over the pairs, that bounds the part of v in the start block. A
random start has about 1 / √d of every vector, so a far smaller bound rules v out. The argument is
van Dorsselaer, Hochstenbach and van der Vorst's (1999), here for blocks and restarts.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import scipy.special

from anypca._backends import Array, Backend

#: The accepted chance that the start is too nearly orthogonal to a given eigenvector to show it.
MISS_CHANCE = 1e-6
#: Eigenvalues closer than this many residuals may not have been told apart.
_TIE_RESIDUALS = 32


class Cycle(NamedTuple):
    """The Ritz pairs of the steps since the start or the last restart, by falling value."""

    values: Array
    #: Each Ritz vector's coordinates in the block that these steps began with.
    starts: Array
    #: Each residual's coordinates in the block that follows them.
    residuals: Array

    def without_leading(self, count: int) -> "Cycle":
        return Cycle(self.values[count:], self.starts[count:, :], self.residuals[count:, :])

    def transfer(self, level: float) -> Array:
        """Map an eigenvector's part in the following block to its part in the first."""
        return (self.starts.T / (level - self.values)) @ self.residuals


def largest_tie(
    backend: Backend, values: Array, residuals: Array, level: float, rounding: float
) -> int:
    """Return the size of the largest group of Ritz values above `level` that may be copies."""
    xp = backend.xp
    reach = _TIE_RESIDUALS * (residuals + rounding)
    ascending = xp.flip(values)
    above = xp.searchsorted(ascending, values + reach, side="right")
    sizes = above - xp.searchsorted(ascending, values - reach, side="left")
    # Values within rounding of 0 are null, and copies of those are of no interest.
    matters = values > max(level, _TIE_RESIDUALS * rounding)
    return int(xp.max(xp.where(matters, sizes, xp.zeros_like(sizes))))


def most_squares(backend: Backend, others: Cycle, level: float, size: int) -> float:
    """Bound the sum of the squares of eigenvalues under `level`, from the first cycle's pairs.

    The start block gives an estimate, and the lower tail of a sum of chi-squares its margin.
    """
    block = others.starts.shape[1]
    estimate = backend.total((others.values[:, None] * others.starts) ** 2) * size / block
    margin = level * math.sqrt(-math.log(MISS_CHANCE) / block)
    return (margin + math.sqrt(margin * margin + estimate)) ** 2


def doubt(
    backend: Backend,
    cycles: Sequence[Cycle],
    overlap: Array,
    level: float,
    noise: float,
    size: int,
    spare: int,
) -> float:
    """Return a number under 1 once no eigenvalue from `level` up can be left unfound.

    The last cycle must lack the pairs that count as found, and `overlap` is the Gram matrix of the
    block that follows it. Each found copy of a value uses up a start vector; `spare` are left.
    The bound cannot fall under the `noise` of the products.
    """
    chain = cycles[0].transfer(level)
    for cycle in cycles[1:]:
        chain = chain @ cycle.transfer(level)
    bound = math.sqrt(abs(backend.total((chain @ overlap) * chain)))
    least_part = math.sqrt(scipy.special.chdtri(spare, 1 - MISS_CHANCE) / size)
    return bound / max(least_part, noise / level)
