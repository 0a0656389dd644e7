"""Rules that choose the number of components from the whole spectrum, and the sign of each."""

import math

import numpy as np
import scipy.special

from anypca._backends import Array, Backend
from anypca._options import Options


def with_fixed_signs(backend: Backend, axes: Array, tie: float) -> Array:
    """Make each axis's largest entry positive; of those within `tie` of it, the first decides."""
    xp, sizes = backend.xp, backend.xp.abs(axes)
    level = (1 - tie) * xp.max(sizes, axis=-1, keepdims=True)
    first = xp.argmax(xp.minimum(sizes, level), axis=-1, keepdims=True)
    lead = xp.take_along_axis(axes, first, axis=-1)
    return axes * (lead / xp.abs(lead))


def by_rule(backend: Backend, options: Options, arrays: dict[str, Array], n: int) -> int:
    """Return the count that "mle" or "threshold" chooses from all the components."""
    deviations, std = arrays["deviations"], arrays["column_std"]
    if options.n_components == "mle":
        return minka(backend, deviations, n)
    varying = int(backend.xp.count_nonzero(std)) if options.center else std.shape[0]
    return gavish_donoho(backend, deviations, n - bool(options.center), varying)


def minka(backend: Backend, deviations: Array, n: int) -> int:
    """Return the count with the most evidence under probabilistic PCA (Minka, 2000)."""
    xp, d = backend.xp, deviations.shape[0]
    rank = int(xp.count_nonzero(deviations))
    if rank < d or d == 1:  # With no noise at all, the evidence for the rank is unbounded.
        return rank
    values = (deviations / deviations[0]) ** 2
    counts = backend.cast(backend.arange(d)[1:], backend.wide)
    noise = xp.flip(xp.cumulative_sum(xp.flip(values[1:]))) / (d - counts)

    def log_gaps(larger: Array, smaller: Array) -> Array:
        return xp.log(xp.maximum(larger - smaller, backend.precision(backend.wide).eps * larger))

    def running(terms: Array) -> Array:
        return xp.cumulative_sum(terms)[: d - 1]

    logs = running(xp.log(values))
    pairs = xp.triu(log_gaps(values[:, None], values), k=1)
    to_noise = xp.sum(xp.triu(log_gaps(values[:, None], noise)), axis=0)
    free = d * counts - counts * (counts + 1) / 2
    curvature = (
        running(xp.sum(pairs, axis=1) + xp.sum(pairs, axis=0))
        - (counts - 1) * logs
        + (d - counts) * (to_noise - logs - counts * xp.log(noise))
        + free * math.log(n)
    )
    halves = (d - np.arange(d)) / 2
    prior = backend.from_numpy(
        scipy.special.gammaln(halves) - halves * math.log(math.pi) - math.log(2)
    )
    evidence = (
        running(prior)
        - n / 2 * (logs + (d - counts) * xp.log(noise))
        + (free + counts) / 2 * math.log(2 * math.pi)
        - curvature / 2
        - counts / 2 * math.log(n)
    )
    return int(xp.argmax(evidence)) + 1


def gavish_donoho(backend: Backend, deviations: Array, rows: int, columns: int) -> int:
    """Return the count above the optimal hard threshold for unknown noise (2014)."""
    size = min(rows, columns, deviations.shape[0])
    if not size:
        return 0
    ratio = min(rows, columns) / max(rows, columns)
    median = (deviations[(size - 1) // 2] + deviations[size // 2]) / 2
    factor = 0.56 * ratio**3 - 0.95 * ratio**2 + 1.82 * ratio + 1.43
    return int(backend.xp.count_nonzero(deviations > factor * median))
