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
from anypca._data.cells import shifted
from anypca._ledger import on
from anypca._options import Options
from anypca._solvers.eigenpairs import Eigenpairs, of_iteration

MAX_ITERATIONS = 500
DEFAULT_TOL = 1e-4
#: The most variance that the components may give a column, beside that of its observed cells.
MAX_INFLATION = 2.0
#: A leap needs a rate of convergence under this, and steady to that share of what it lacks of 1.
_SLOWEST, _STEADY = 0.98, 0.15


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
    # Products are transposed so that rows are last in memory, as loops over k would be short.
    information = _outer_rows(backend, loadings.T).T @ seen.T
    information = xp.reshape(information, (count, count, -1))
    information += (noise * backend.eye(count, loadings.dtype))[..., None]
    inverse = backend.inverse_stack(xp.permute_dims(information, (2, 0, 1)))
    return xp.sum(inverse * (loadings @ deviating.T).T[:, None, :], axis=2), noise * inverse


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
    changes: list[float] = []
    previous = factors
    for _ in range(MAX_ITERATIONS):
        if rate := _steady_rate(changes):
            factors, changes = _leapt(previous, factors, rate), []
        previous = factors
        factors, spread = _step(centred, factors, floor)
        changes.append(change := _change(backend, previous, factors, floor))
        if change <= tol:
            break
    sizes, axes = backend.svd(factors.loadings)
    # The likelihood divides by n, and so does Z here; its normalisation holds the n / (n - 1).
    noise = factors.noise if factors.noise > floor else 0.0
    leftover = noise * (width - count)
    shift = factors.mean * safe_inverse(xp, centred.blocks.factor * math.sqrt(centred.count.weight))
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


def _steady_rate(changes: list[float]) -> float:
    """Return the factor by which the last three steps have shrunk, or 0 if it is not steady."""
    if len(changes) < 3:
        return 0.0
    before, rate = changes[-2] / changes[-3], changes[-1] / changes[-2]
    return rate if rate < _SLOWEST and abs(rate - before) < _STEADY * (1 - rate) else 0.0


def _leapt(old: Factors, new: Factors, rate: float) -> Factors:
    """Return where steps that go on shrinking at this rate would end (Aitken)."""
    ahead = rate / (1 - rate)
    loadings, mean = (b + ahead * (b - a) for a, b in zip(old[:2], new[:2], strict=True))
    return Factors(loadings, mean, max(new.noise + ahead * (new.noise - old.noise), new.noise / 2))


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
    backend = centred.backend
    xp = centred.backend.xp
    centring = centred.blocks
    total = centred.count.weight
    (count, width), root = factors.loadings.shape, math.sqrt(total)

    # Cells are measured from the present means, in two steps so that a large one costs no digits.
    (origin, rest, _), factor = centring.shift("dense"), centring.factor * root
    assert origin is not None
    rest = rest + factors.mean * safe_inverse(xp, factor)

    def terms(block: Block) -> tuple[Array, ...]:
        sums, shares = None, block.row_weights(backend, backend.wide) / total
        for run in runs(backend, block.data.shape[0], count):
            cells = shifted(backend, block.data[run, :], origin, centring.unit)
            seen, share = backend.cast(cells == cells, backend.wide), shares[run]
            deviating = backend.without_nan(cells)
            deviating -= seen * rest
            deviating *= factor
            scores, covariances = posterior(
                backend, deviating, seen, factors.loadings, factors.noise
            )
            seconds = _outer_rows(backend, scores) + xp.reshape(covariances, (-1, count * count))
            moments = xp.concat([seconds, scores], axis=1) * share[:, None]
            misfit = scores @ factors.loadings
            misfit *= seen
            misfit -= deviating
            tally = seen @ xp.ones_like(factors.mean)
            misfits = backend.dots(misfit, misfit, -1) / xp.where(tally > 0, tally, 1.0)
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
    observed = squares - sums * sums / present
    modelled = xp.sum(slopes @ covariance * slopes, axis=1)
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
