"""A few leading eigenpairs of formed matrices, by few and large products.

This is Chebyshev-filtered subspace iteration (Zhou, Saad, Tiago and Chelikowsky, 2006), on a whole
stack at once. A matrix whose pairs are not proved to be the leading ones is decomposed directly.
The steering is done in NumPy, on a few numbers for each matrix.
"""

import math
from typing import Any

import numpy as np

from anypca._backends import HOST, Array, Backend, HostArray, backend_of
from anypca._ledger import fetched, if_small, on
from anypca._solvers.costs import subspace_block
from anypca._solvers.orthogonal import blindly_orthonormal, random_rows

_MAX_ROUNDS, _MAX_DEGREE, _MAX_SQUARINGS = 5, 16, 8
#: Products with the matrix before a random start is first looked at.
_FIRST_POWERS = 3
#: One round may filter and orthonormalise this often, which costs less than another round.
_MAX_FILTERS = 4
#: A filter may part the rows' lengths by e to this power, and raise them by e to that.
_MAX_SPREAD, _MAX_GROWTH = 16, 40
#: Early Ritz values overstate the damping. A GPU makes up for all of that, as its rounds are dear.
_OVERSHOOT, _GPU_DEGREES = 8, 2
#: The share of a stack whose needs set the degree of a filter.
_SERVED = 0.9
#: In units of the last place: a product's rounding, and the skew of orthonormal rows.
_ROUNDING, _SKEW = 4, 50


@np.errstate(all="ignore")  # A matrix of zeros gives NaN, which counts as not converged.
def leading(
    backend: Backend, matrix: Array, count: int, tol: float, start: Array | None = None
) -> tuple[Array, Array, float | None]:
    """Return the top eigenvalues, their vectors as rows, and the largest relative residual.

    The matrices are semidefinite, with a trace of 1 at the most. `start` has rows to begin with.
    """
    xp, eps, block = backend.xp, backend.precision(matrix.dtype).eps, subspace_block(count)
    rows = random_rows(backend, np.random.default_rng(0), (block, matrix.shape[-1]), matrix.dtype)
    for _ in range(_FIRST_POWERS):
        rows = rows @ matrix
    if start is not None:
        rows = xp.concat([start @ matrix, rows[start.shape[0] :, :]])
    left, going_on = np.arange(matrix.shape[0] if matrix.ndim > 2 else 1), matrix
    results: list[tuple[HostArray, Array, Array]] = []
    stragglers, residual = [], None
    for rounds_left in range(_MAX_ROUNDS)[::-1]:
        values, rows, product, *errors = _rotated(backend, going_on, rows, count)
        found, residuals, skew = (
            np.reshape(x, (len(left), -1)) for x in fetched(HOST, values, *errors)
        )
        top = abs(found[:, :count])
        sizes = top + _ROUNDING * eps / tol * top[:, :1]
        excess = np.maximum((residuals / (tol * sizes)).max(axis=1), skew[:, 0] / (_SKEW * eps))
        done = converged = excess <= 1
        if converged.any():
            pairs = [_some(x, converged) for x in (values[..., :count], rows[..., :count, :])]
            level = (top[:, -1] + tol * sizes[:, -1])[converged]
            proved = _are_leading(backend, _some(going_on, converged), pairs[0], pairs[1], level)
            done = converged.copy()
            done[converged] = proved
        if done.any():
            results.append((left[done], _some(pairs[0], proved), _some(pairs[1], proved)))
            residual = max(residual or 0.0, tol * float(excess[done].max()))

        # The filter damps all under the last Ritz value. Each degree amplifies the rest so much:
        edge = np.maximum(found[:, -1], eps * top[:, 0])
        first, last = np.arccosh(np.maximum(2 * top[:, [0, -1]].T / edge - 1, 1.0001))
        needed = np.log(_OVERSHOOT * np.maximum(excess, 1)) / last
        most = np.minimum(_MAX_SPREAD / (first - last + eps), _MAX_GROWTH / first)
        most = np.floor(np.clip(most, 1, _MAX_DEGREE))
        going = ~converged & (
            needed <= min(rounds_left, _MAX_FILTERS) * most * (1 + backend.is_remote)
        )
        stragglers.append(left[~done & ~going])
        if not going.any():
            break
        left, (going_on, rows, product) = (
            left[going],
            (_some(x, going) for x in (going_on, rows, product)),
        )
        degree = np.sort(needed[going])[int(_SERVED * going.sum())]
        degree *= _GPU_DEGREES if backend.is_remote else 1
        degrees = _degrees(math.ceil(degree), int(most[going].min()), matrix.dtype != xp.float32)
        rows = _filtered(backend, going_on, rows, product, edge[going], degrees)

    if len(rest := np.sort(np.concatenate(stragglers))):
        wanted = np.isin(np.arange(matrix.shape[0] if matrix.ndim > 2 else 1), rest)
        values, rows = backend.top_eigh(_some(matrix, wanted), count)
        results.append((rest, values[..., :count], rows[..., :count, :]))
    if len(results) == 1:
        return results[0][1], results[0][2], residual
    places, *parts = zip(*results, strict=True)
    order = backend.from_numpy(np.argsort(np.concatenate(places)))
    values, rows = (
        xp.take(xp.concat([on(backend, x) for x in each]), order, axis=0) for each in parts
    )
    return values, rows, residual


def _some(x: Array, chosen: HostArray) -> Array:
    """Return the chosen members of a stack, or the one matrix."""
    if chosen.all():
        return x
    backend = backend_of(x)
    return backend.xp.take(x, backend.from_numpy(np.flatnonzero(chosen)), axis=0)


def _orthonormal(backend: Backend, rows: Array, rounds: int) -> Array:
    if backend.is_remote:
        return blindly_orthonormal(backend, rows, rounds)
    return backend.qr(rows.mT).mT * 1


def _rotated(backend: Backend, matrix: Array, rows: Array, count: int) -> tuple[Array, ...]:
    """Return the span's Ritz values and vectors, their products, residual norms and skew."""
    xp, rows = backend.xp, _orthonormal(backend, rows, rounds=2)
    product, block = rows @ matrix, rows.shape[-2]
    projected = if_small(backend.matmul(product, rows.mT), all_vectors=True)
    holder = backend_of(projected)
    projected = holder.xp.where(holder.xp.isfinite(projected), projected, 0.0)
    values, mix = holder.top_eigh(projected, block)
    mix = on(backend, mix)
    rows, product = mix @ rows, mix @ product
    top = rows[..., :count, :]
    residuals = product[..., :count, :] - on(backend, values[..., :count, None]) * top
    skew = xp.max(xp.abs(top @ top.mT - backend.eye(count, rows.dtype)), axis=(-2, -1))
    return values, rows, product, backend.dots(residuals, residuals, -1) ** 0.5, skew


def _are_leading(
    backend: Backend, matrix: Array, values: Array, vectors: Array, level: HostArray
) -> HostArray:
    """Tell for each matrix whether, with these pairs taken out, its eigenvalues are under `level`.

    For a stack, the Frobenius norm bounds them, and each squaring brings it nearer the largest.
    """
    rest = matrix - (vectors.mT * on(backend, values)[..., None, :]) @ vectors
    if matrix.ndim == 2:
        return np.array([backend.is_definite(float(level[0]) * _identity(rest) - rest)])
    rest *= backend.from_numpy(1 / level[:, None, None])
    proved, left = np.zeros(len(level), bool), np.arange(len(level))
    for _ in range(_MAX_SQUARINGS):
        rest = rest @ rest
        flat = backend.xp.reshape(rest, (len(left), -1))
        proved[left] = small = backend.to_numpy(backend.dots(flat, flat, -1)) <= 1
        if small.all():
            break
        left, rest = left[~small], _some(rest, ~small)
    return proved


def _identity(like: Array) -> Array:
    return backend_of(like).eye(like.shape[-1], like.dtype)


def _degrees(needed: int, most: int, double: bool) -> list[int]:
    """Share a degree among few filters. Once the rows are apart, float64 bears twice as much."""
    degrees = [min(needed, most)]
    while sum(degrees) < needed and len(degrees) < _MAX_FILTERS:
        degrees.append(min(needed - sum(degrees), most * (1 + double)))
    return degrees


def _filtered(
    backend: Backend,
    matrix: Array,
    rows: Array,
    product: Array,
    edge: HostArray,
    degrees: list[int],
) -> Array:
    """Apply Chebyshev polynomials that stay within [-1, 1] from 0 to `edge`."""
    scale: Any = (
        backend.from_numpy(2 / edge[:, None, None]) if matrix.ndim > 2 else 2 / float(edge[0])
    )
    twice = matrix * (2 * scale) - 2 * _identity(matrix)
    step = product * scale - rows
    for index, degree in enumerate(degrees):
        if index:
            rows = _orthonormal(backend, rows, rounds=1)
            step = 0.5 * (rows @ twice)
        previous, rows = rows, step
        for _ in range(degree - 1):
            previous, rows = rows, rows @ twice - previous
    return rows
