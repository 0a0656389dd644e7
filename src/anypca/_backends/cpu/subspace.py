"""A few leading eigenpairs of each of many small NumPy matrices.

LAPACK would find them all, one matrix at a time. This is Chebyshev-filtered subspace iteration on
the whole stack at once (Zhou, Saad, Tiago and Chelikowsky, 2006), with LAPACK for the stragglers.
"""

import numpy as np

from anypca._accuracy import Precision
from anypca._backends.types import HostArray

_MAX_ROUNDS = 5
_MAX_DEGREE = 16
_MAX_SQUARINGS = 6


def leading_of_stack(
    stack: HostArray, count: int, precision: Precision
) -> tuple[HostArray, HostArray]:
    """Return the top eigenvalues, descending, and vectors as rows, of semidefinite matrices."""
    (matrices, size, _), block = stack.shape, count + max(5, count // 2)
    values, vectors = np.empty((matrices, count), stack.dtype), np.empty_like(stack[:, :count])
    left = np.arange(matrices)
    if 3 * block <= size and stack.size >= 2**15:
        left = _iterate(stack, block, precision, values, vectors)
    every, columns = np.linalg.eigh(stack[left] if len(left) < matrices else stack)
    values[left], vectors[left] = every[:, ::-1][:, :count], columns.mT[:, ::-1][:, :count]
    return values, vectors


def _iterate(
    stack: HostArray, block: int, precision: Precision, values: HostArray, vectors: HostArray
) -> HostArray:
    """Fill in `values` and `vectors` where the iteration converges, and return the other places."""
    count, eps = values.shape[1], precision.eps
    traces = np.einsum("mii->m", stack)[:, None]
    left, direct = np.flatnonzero(traces > 0), [np.flatnonzero(~(traces > 0))]
    stack = stack[left]
    stack /= traces[left, None]
    rows = np.random.default_rng(0).standard_normal((block, stack.shape[1]), stack.dtype)
    rows = rows @ stack @ stack @ stack
    for rounds_left in range(_MAX_ROUNDS)[::-1]:
        rows = np.ascontiguousarray(np.linalg.qr(rows.mT)[0].mT)
        product = rows @ stack
        found, mix = np.linalg.eigh(product @ rows.mT)
        found, mix = found[:, ::-1], np.ascontiguousarray(mix.mT[:, ::-1])
        rows, product, top = mix @ rows, mix @ product, found[:, :count]
        residuals = np.linalg.norm(product[:, :count] - top[..., None] * rows[:, :count], axis=2)
        excess = (residuals / (precision.relative * abs(top) + 4 * eps * top[:, :1])).max(axis=1)
        converged = excess <= 1
        done = converged.copy()
        done[converged] = _are_leading(
            stack[converged], top[converged], rows[converged, :count], precision
        )
        values[left[done]], vectors[left[done]] = (top * traces[left])[done], rows[done, :count]

        # The filter damps all under the last Ritz value. Each degree amplifies the rest so much:
        edge = np.maximum(found[:, -1], eps * top[:, 0])
        first, last = np.arccosh(np.maximum(2 * top[:, [0, -1]].T / edge - 1, 1.0001))
        needed = np.log(4 * np.maximum(excess, 1)) / last
        # Past this degree, the first vectors would swamp the last or overflow.
        most = np.clip(np.minimum(-np.log(eps) / (first - last + eps), 70 / first), 1, _MAX_DEGREE)
        going = ~converged & (needed <= rounds_left * most)
        direct.append(left[~done & ~going])
        if not going.any():
            break
        if not going.all():
            left, stack, rows, product = left[going], stack[going], rows[going], product[going]
        degree = int(min(np.ceil(needed[going].max()), most[going].min()))
        rows = _filtered(stack, rows, product, edge[going, None, None], degree)
    return np.concatenate(direct)


def _are_leading(
    rest: HostArray, values: HostArray, vectors: HostArray, precision: Precision
) -> HostArray:
    """Tell for each matrix whether it provably has no larger eigenvalue. `rest` is overwritten.

    With the pairs taken out and the last value as the unit, every eigenvalue must be under 1. The
    Frobenius norm bounds them all, and each squaring brings that bound nearer to the largest.
    """
    level = values[:, -1] * (1 + precision.relative) + 4 * precision.eps * values[:, 0]
    rest -= (vectors.mT * values[:, None, :]) @ vectors
    rest *= 1 / level[:, None, None]
    proved, left = np.zeros(len(rest), bool), np.arange(len(rest))
    for _ in range(_MAX_SQUARINGS):
        rest = rest @ rest
        flat = rest.reshape(len(rest), rest.shape[1] ** 2)
        proved[left] = small = np.vecdot(flat, flat) <= 1
        if small.all():
            break
        if small.any():
            left, rest = left[~small], rest[~small]
    return proved


def _filtered(
    stack: HostArray, rows: HostArray, product: HostArray, edge: HostArray, degree: int
) -> HostArray:
    """Apply the Chebyshev polynomial that stays within [-1, 1] from 0 to `edge`."""
    twice = stack * (4 / edge)
    np.einsum("mii->mi", twice)[...] -= 2
    previous, rows = rows, product * (2 / edge) - rows
    for _ in range(degree - 1):
        previous, rows = rows, rows @ twice - previous
    return rows
