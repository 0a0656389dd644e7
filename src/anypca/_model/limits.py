"""Control limits of T² and Q for rows that were not in the fit. Scalar work, done on the host."""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy.special

from anypca._backends import HostArray

_DRAWS = 4000
#: Discarded eigenvalues are simulated in so many groups, the first ones singly.
_GROUPS = 32
#: Kept eigenvalues above this multiple of all that is discarded act as infinite ones.
_INFINITE = 1e3


class Fit(NamedTuple):
    """All that the limits depend on. Variances are in units of the variance left out."""

    kept: tuple[float, ...]
    #: The square of the sum of the discarded variances, over the sum of their squares.
    spread: float
    n_samples: int
    n_features: int
    centered: bool
    scaled: bool

    @property
    def spare(self) -> int:
        """The degrees of freedom that the mean and the axes leave over."""
        return self.n_samples - self.centered - len(self.kept)

    @property
    def directions(self) -> float:
        """The `spread` of the true variances, which is wider than that of a sample's."""
        spare, most = self.spare, max(1, self.n_features - len(self.kept))
        if spare < 2:
            return 1.0
        share = (1 / self.spread - 1 / spare) * spare**2 / ((spare - 1) * (spare + 2))
        return max(1.0, 1 / max(share, 1 / most))


def t2_limit(rank: int, n: int, alpha: float) -> float:
    """Return Hotelling's limit for a new row."""
    if not rank:
        return 0.0
    spare = max(1, n - rank)
    return float(rank * (n * n - 1) / (n * spare) * scipy.special.fdtri(rank, spare, 1 - alpha))


@functools.lru_cache(maxsize=32)
def q_limit(fit: Fit, alpha: float) -> float:
    """Return the limit of Q for a new Gaussian row, in units of the variance left out.

    Where the components stand far above the rest, this is regression on k scores: Q over its
    estimate is F / B, with F for the residual and the Beta variable B for the row's leverage.
    """
    import scipy.optimize  # It takes longer to import than all of anypca.

    n, count, spare, directions = fit.n_samples, len(fit.kept), max(1, fit.spare), fit.directions
    logits = np.linspace(-30, 15, 901)  # Nodes that reach far into the tail of high leverage.
    weights, beta = 1 / np.cosh(logits / 2) ** 2, np.ones(1)
    if count:
        beta = scipy.special.betaincinv((spare + 1) / 2, count / 2, scipy.special.expit(logits))

    def excess(log_ratio: float) -> float:
        tails = scipy.special.fdtrc(directions, spare * directions, math.exp(log_ratio) * beta)
        return float(np.sum(weights * tails) / np.sum(weights) - alpha)

    ratio = math.exp(scipy.optimize.brentq(excess, -100, 100, xtol=1e-9))
    estimate = (n - 1) / spare * (1 + fit.centered / n)
    if fit.scaled:  # A new row is divided by deviations that it had no part in.
        estimate *= (n - 1) / max(n - 3, 1)
    return estimate * ratio * (_for_weak_components(fit, alpha) if count and spare > 1 else 1.0)


def _for_weak_components(fit: Fit, alpha: float) -> float:
    """Return the factor by which the limit changes as the components are not infinitely strong.

    Given the eigenvalues S of a Gaussian sample, its rows are ``√S·u`` for random unit vectors u.
    Leaving one out is a rank-one change, so its Q as a new row can be drawn without the data: with
    ``G(t) = Σ S u² / (t - S)``, it is the integral of ``G / (1 + G)`` around the discarded values.
    """
    rng = np.random.default_rng(0)
    discarded, sizes = _discarded_spectrum(fit)
    kept, copies = _grouped(np.minimum(fit.kept, _INFINITE))
    values, copies = np.concatenate([kept, discarded]), np.concatenate([copies, sizes])
    shares = rng.chisquare(copies, (_DRAWS, len(copies)))
    shares /= (shares.sum(axis=1) + rng.chisquare(fit.spare + 1 - sizes.sum(), _DRAWS))[:, None]
    count, squares = len(kept), shares * values

    # The circle through the first discarded value parts the two groups, whichever row is left out.
    steps = np.arange(-14, 14.1, 0.5)
    nodes = discarded[0] * np.exp(2j * np.arctan(np.exp(steps)))
    secular = squares @ (1 / (nodes - values[:, None]))
    as_it_is = (secular / (1 + secular) * nodes).real @ (0.5 / np.pi / np.cosh(steps))
    if_strong = squares[:, count:].sum(axis=1) / (1 - shares[:, :count].sum(axis=1)) ** 2
    level = 1 - min(max(alpha, 0.01), 0.99)  # The draws say little beyond that.
    return float(np.quantile(as_it_is, level) / np.quantile(if_strong, level))


def _edges(count: int) -> HostArray:
    return np.unique(np.concatenate([[0], np.geomspace(1, count, _GROUPS).round()])).astype(int)


def _grouped(kept: HostArray) -> tuple[HostArray, HostArray]:
    """Return the harmonic means and sizes of groups of kept values, which are finest at the cut."""
    edges = _edges(len(kept))
    sizes = np.diff(edges)
    return sizes / np.add.reduceat(1 / kept[::-1], edges[:-1]), sizes


def _discarded_spectrum(fit: Fit) -> tuple[HostArray, HostArray]:
    """Return group means and sizes of a Beta law under the last kept value, with the known moments.

    So the limit needs only what every solver finds, and is the same for all of them.
    """
    count = max(1, min(fit.spare, fit.n_features - len(fit.kept)))
    top = min(fit.kept[-1], 1.0)
    mean = min(1 / (count * top), 1 - 1e-3)
    variance = max(count / fit.spread - 1, 1e-6) * mean**2
    concentration = max(mean * (1 - mean) / variance - 1, 1e-3)
    a, b, edges = mean * concentration, (1 - mean) * concentration, _edges(count)
    sizes, bounds = np.diff(edges), scipy.special.betaincinv(a, b, 1 - edges / count)
    # Where a group is narrower than rounding, its mass is lost but its bounds still place it.
    means = -np.diff(scipy.special.betainc(a + 1, b, bounds)) / sizes
    return np.clip(means, top * bounds[1:], top * bounds[:-1]), sizes


def ellipse(points: HostArray, share: float) -> tuple[tuple[float, float], float, float, float]:
    """Return centre, width, height and angle of what holds this `share` of a like Gaussian."""
    variances, axes = np.linalg.eigh(np.cov(points.T))
    height, width = 2 * np.sqrt(-2 * math.log1p(-share) * abs(variances))
    x, y = points.mean(axis=0).tolist()
    return (x, y), width, height, math.degrees(math.atan2(axes[1, 1], axes[0, 1]))
