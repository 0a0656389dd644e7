"""Rules that choose the number of components from the whole spectrum."""

import math

import numpy as np
import scipy.linalg
import scipy.special

from anypca._accuracy import SINGLE
from anypca._backends import HOST, Array, Backend, HostArray
from anypca._data.base import Source
from anypca._ledger import on
from anypca._options import Options

_PERCENTILE, _NARROW_RANGE = 0.95, 0.03
#: The fewest and most simulations; large spectra vary little. They share so many operations, of
#: which drawing one number is worth this many.
_DRAWS, _SIMULATED_WORK, _DRAW_WORK = (19, 999), 2e10, 1000


def by_rule(source: Source, options: Options, arrays: dict[str, Array]) -> int:
    """Return the count that a named rule chooses from all the components."""
    backend, n = source.ledger, source.count.n_samples
    deviations, std = arrays["deviations"], arrays["column_std"]
    if options.n_components == "parallel":
        return horn(source, options, arrays)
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


def horn(source: Source, options: Options, arrays: dict[str, Array]) -> int:
    """Return how many leading components exceed the 95th percentile of those of noise (1965).

    The noise has independent Gaussian columns, each as large as the data's own.
    """
    deviations, sizes, mean = (
        on(HOST, arrays[name]) for name in ("deviations", "column_std", "column_mean")
    )
    scale = np.where(sizes > 0, sizes, 1.0) if options.scale else 1.0
    sizes = (sizes if options.center else np.hypot(sizes, mean)) / scale
    roots = source.facts.layout and source.facts.layout.roots
    sizes = sizes if roots is None else sizes * roots
    rows = round(min(source.count.effective_rows, source.count.n_samples)) - options.center
    if not (rows and sizes.any()):
        return 0
    rng, unit = np.random.default_rng(options.seed), sizes.max()
    noise = _noise_spectra(rng, rows, sizes[sizes > 0] / unit, options.scale)
    levels = np.quantile(noise, _PERCENTILE, axis=0, method="weibull")[: len(deviations)]
    # The margin keeps a tie, as of one scaled column with its noise, from counting.
    above = (deviations[: len(levels)] / unit) ** 2 > levels * (1 + 4 * SINGLE.relative)
    return int(np.cumprod(above).sum())


def _noise_spectra(rng: np.random.Generator, rows: int, sizes: HostArray, scale: bool) -> HostArray:
    """Return the falling variances of many simulated fits."""
    size, width = min(rows, len(sizes)), len(sizes)
    draws = int(np.clip(_SIMULATED_WORK / (size * width * (size + _DRAW_WORK)), *_DRAWS))
    # Columns that are far apart in size leave eigenvalues that float32 would lose.
    dtype = np.float32 if sizes.min() > _NARROW_RANGE else np.float64

    def spectrum(rng: np.random.Generator) -> HostArray:
        # Bartlett's triangle has the cross product of all the rows, however many they are.
        factor = np.triu(rng.standard_normal((size, width), dtype), 1)
        np.fill_diagonal(factor, np.sqrt(rng.chisquare(rows - np.arange(size))))
        factor *= sizes / (np.linalg.norm(factor, axis=0) if scale else math.sqrt(rows))
        values: HostArray = scipy.linalg.eigvalsh(factor @ factor.T, check_finite=False)
        return values[::-1]

    with HOST.guard(size * width):
        return np.stack(HOST.threads.map(spectrum, rng.spawn(draws)))


def gavish_donoho(backend: Backend, deviations: Array, rows: int, columns: int) -> int:
    """Return the count above the optimal hard threshold for unknown noise (2014)."""
    size = min(rows, columns, deviations.shape[0])
    if not size:
        return 0
    ratio = min(rows, columns) / max(rows, columns)
    median = (deviations[(size - 1) // 2] + deviations[size // 2]) / 2
    factor = 0.56 * ratio**3 - 0.95 * ratio**2 + 1.82 * ratio + 1.43
    return int(backend.xp.count_nonzero(deviations > factor * median))
