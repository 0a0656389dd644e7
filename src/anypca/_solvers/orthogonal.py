"""Orthonormal rows."""

import math

import numpy as np

from anypca._backends import Array, Backend, DType


def without(rows: Array, basis: Array) -> Array:
    """Return the rows less their parts along an orthonormal basis."""
    return rows - (rows @ basis.T) @ basis


def orthonormal(be: Backend, rows: Array, against: Array | None = None) -> Array:
    """Orthonormalise rows in order, and against a basis. Dependent ones get new directions.

    Cholesky QR is all large products. It loses digits with the condition number, so it is
    repeated until a round has had little to do.
    """
    xp, eps = be.xp, be.precision(rows.dtype).eps
    count = rows.shape[0]
    if not count:
        return rows
    for attempt in range(8):
        lost = 0.0
        if against is not None:
            along = be.product(rows, against.T)
            rows, lost = rows - be.product(along, against), xp.sum(along * along, axis=1)
        overlap = rows @ rows.T
        lengths = xp.sqrt(be.diagonal(overlap) + lost)
        inverse = be.inverse_cholesky(overlap)
        growth = (
            math.inf if inverse is None else float(xp.max(xp.sum((inverse * lengths) ** 2, axis=1)))
        )
        if growth * count * eps < 0.1:
            rows = be.product(inverse, rows)
            if growth < 2:
                return rows
        else:
            # Noise at rounding level keeps the span, and gives a dependent row somewhere to go.
            noise = be.random(np.random.default_rng(attempt), rows.shape, rows.dtype)
            sizes = xp.where(lengths > 0, eps * lengths, 1.0) / math.sqrt(rows.shape[1])
            rows = be.qr((rows + noise * sizes[:, None]).T)[0].T
            if against is None:
                return rows
    raise np.linalg.LinAlgError("The axes could not be made orthonormal; try solver='svd'.")


def null_directions(be: Backend, first: int, last: int, width: int, dtype: DType) -> Array:
    """Return fixed, unstructured rows, from which every solver makes the same null axes."""
    rows, columns = (be.cast(be.arange(size) + 1, be.wide) for size in (last, width))
    phases = (rows[first:, None] + 7) ** 2 * be.xp.sin(columns * columns)
    return be.cast(phases - be.xp.round(phases), dtype)
