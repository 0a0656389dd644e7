"""Missing cells: expectation-maximisation for probabilistic PCA (Tipping and Bishop, 1999).

Each row's scores get a posterior from its observed cells, and each column is regressed on the
scores of the rows that observe it. The noise variance regularises both. Re-standardising the
scores after each step (parameter expansion) removes plain EM's slow drift in scale.
"""

import math
import warnings
from typing import NamedTuple

from anypca._at_zero import safe_inverse
from anypca._backends import Array, Backend
from anypca._centring.operator import Centred
from anypca._data.base import Block, Walk, accumulate
from anypca._ledger import on
from anypca._options import Options
from anypca._solvers.eigenpairs import Eigenpairs, of_iteration

MAX_ITERATIONS = 500
DEFAULT_TOL = 1e-4
#: The most variance that the components may give a column, beside that of its observed cells.
MAX_INFLATION = 2.0


class Factors(NamedTuple):
    """Rows are ``mean + scores @ loadings``, plus noise of this variance in each cell."""

    loadings: Array
    mean: Array
    noise: float


def _outer_rows(backend: Backend, rows: Array) -> Array:
    return backend.xp.reshape(rows[:, :, None] * rows[:, None, :], (rows.shape[0], -1))


def posterior(
    backend: Backend, deviating: Array, seen: Array, loadings: Array, noise: Array | float
) -> tuple[Array, Array]:
    """Return the mean and covariance of each row's scores. Unseen cells must be 0."""
    xp, count = backend.xp, loadings.shape[0]
    information = xp.reshape(seen @ _outer_rows(backend, loadings.T), (-1, count, count))
    inverse = backend.inverse_stack(information + noise * backend.eye(count, loadings.dtype))
    return xp.sum(inverse * (deviating @ loadings.T)[:, None, :], axis=2), noise * inverse


def runs(backend: Backend, rows: int, count: int) -> list[slice]:
    """Split rows so that their k x k matrices stay in the cache, or fill a GPU."""
    step = max(256, max(2**17, backend.best_block // 32) // (count + 1) ** 2)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def least_noise(backend: Backend) -> float:
    """Return the share of the largest variance that keeps the posteriors well conditioned."""
    return float(backend.precision(backend.wide).eps ** 0.75)


def solve(centred: Centred, start: Eigenpairs, options: Options) -> tuple[Eigenpairs, Array, bool]:
    """Improve on the fit with means in the gaps. Return the means too, and whether it converged."""
    backend, xp, width = centred.backend, centred.backend.xp, centred.source.shape[1]
    count = min(start.values.shape[0], int(centred.ledger.total(centred.rank)))
    values = on(backend, start.values[:count])
    floor = least_noise(backend) * float(values[0])
    loadings = (
        backend.cast(on(backend, start.vectors[:count, :]), backend.wide)
        * xp.sqrt(xp.abs(values))[:, None]
    )
    factors = Factors(
        loadings,
        backend.full((width,), 0.0, backend.wide),
        max(centred.ledger.total(start.leftover) / (width - count), floor),
    )
    tol = DEFAULT_TOL if options.tol is None else options.tol
    for _ in range(MAX_ITERATIONS):
        previous = factors
        factors, spread = _step(centred, factors, floor)
        change = _change(backend, previous, factors, floor)
        if change <= tol:
            break
    sizes, axes = backend.svd(factors.loadings)
    # The likelihood divides by n, and so does Z here; its normalisation holds the n / (n - 1).
    noise = factors.noise if factors.noise > floor else 0.0
    leftover = noise * (width - count)
    shift = factors.mean * safe_inverse(
        xp, centred.blocks().factor * math.sqrt(centred.count.weight)
    )
    shift = on(centred.ledger, shift)
    mean = centred.mean + (
        shift if centred.statistics.unit is None else shift * centred.statistics.unit
    )
    # Rows with fewer cells have residuals that vary more than those of complete rows.
    spread *= (
        centred.ledger.total(centred.statistics.observed()) / centred.count.weight - count
    ) / (width - count)
    squares = leftover**2 * (max(spread, 1 / (width - count)) + 1 / centred.count.n_samples)
    if change > tol:
        warnings.warn(
            f"missing='em' did not converge in {MAX_ITERATIONS} iterations (last change "
            f"{change:.1e}). Ask for fewer components, drop nearly empty columns or raise tol.",
            RuntimeWarning,
            stacklevel=8,
        )
    pairs = of_iteration(centred, sizes * sizes + noise, axes, (leftover, squares), residual=change)
    return pairs, mean, change <= tol


def _change(backend: Backend, old: Factors, new: Factors, floor: float) -> float:
    """Return the largest relative change of the model's covariance along one of its axes."""
    xp = backend.xp
    sizes, axes = backend.svd(new.loadings)
    before = (axes @ old.loadings.T) @ old.loadings + old.noise * axes
    values = sizes * sizes + new.noise
    moved = xp.linalg.vector_norm(before - values[:, None] * axes, axis=1)
    return float(xp.max(moved / (values + 1e4 * floor)))


def _step(centred: Centred, factors: Factors, floor: float) -> tuple[Factors, float]:
    """Return the next factors, and half the squared variation of the rows' residuals."""
    backend, xp, centring, total = (
        centred.backend,
        centred.backend.xp,
        centred.blocks(),
        centred.count.weight,
    )
    (count, width), root = factors.loadings.shape, math.sqrt(total)

    def terms(block: Block) -> tuple[Array, ...]:
        cells = centring.explicit(block._replace(weights=None)) * root
        observed, shares = (
            backend.cast(~xp.isnan(block.data), backend.wide),
            block.row_weights(backend, backend.wide) / total,
        )
        sums = None
        for run in runs(backend, cells.shape[0], count):
            seen, share = observed[run, :], shares[run]
            deviating = (cells[run, :] - factors.mean) * seen
            scores, covariances = posterior(
                backend, deviating, seen, factors.loadings, factors.noise
            )
            seconds = _outer_rows(backend, scores) + xp.reshape(covariances, (-1, count * count))
            moments = xp.concat([seconds, scores], axis=1) * share[:, None]
            misfit = (deviating - scores @ factors.loadings) * seen
            tally = seen @ xp.ones_like(factors.mean)
            misfits = (
                (misfit * misfit) @ xp.ones_like(factors.mean) / xp.where(tally > 0, tally, 1.0)
            )
            parts = (
                seen.T @ moments,
                xp.sum(moments, axis=0),
                deviating.T @ moments[:, count * count :],
                share @ deviating,
                share @ (deviating * deviating),
                xp.stack([share @ misfits, share @ (misfits * misfits)]),
            )
            sums = accumulate(backend, sums, parts)
        return tuple(sums or ())

    walk = Walk(backend.wide, width * count, dense=True)
    by_column, overall, cross, sums, squares, misfits = centred.source.sum(terms, walk)
    # Regress each column on the scores, with an intercept.
    present = on(backend, centred.statistics.observed() / total)
    centre = by_column[:, count * count :] / present[:, None]
    design = by_column[:, : count * count] - present[:, None] * _outer_rows(backend, centre)
    cross = cross - sums[:, None] * centre
    design = xp.reshape(design, (width, count, count))
    design = design + 1e-3 * least_noise(backend) * backend.eye(count, backend.wide)
    slopes = xp.linalg.solve(design, cross[:, :, None])[:, :, 0]
    mean_score = overall[count * count :]
    covariance = (
        xp.reshape(overall[: count * count], (count, count)) - mean_score[:, None] * mean_score
    )
    # A column seen only in rows with small scores must not be extrapolated without bound.
    observed, modelled = (
        squares - sums * sums / present,
        xp.sum(slopes @ covariance * slopes, axis=1),
    )
    excess = modelled * present * safe_inverse(xp, MAX_INFLATION * xp.abs(observed))
    shrink = xp.where(excess > 1, excess, 1.0) ** -0.5
    unexplained = observed - shrink * (2 - shrink) * xp.sum(slopes * cross, axis=1)
    noise = max(float(xp.sum(unexplained) / xp.sum(present)), floor)
    slopes = slopes * shrink[:, None]
    # Make the scores standard again.
    mean = factors.mean + sums / present + xp.sum(slopes * (mean_score - centre), axis=1)
    loadings = (slopes @ xp.linalg.cholesky(covariance)).T
    first, second = float(misfits[0]), float(misfits[1])
    return Factors(loadings, mean, noise), 0.5 * (second / first**2 - 1) if first**2 else 0.0
