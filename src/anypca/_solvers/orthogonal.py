"""Orthonormal rows."""

import math

import numpy as np

from anypca._backends import Array, Backend, DType

#: Sums of up to so many equal terms keep axes orthonormal, and a QR within the float64 floor.
_PANEL, _QR_ROWS = 2**15, 2**12
#: Added to the diagonal, this lets Cholesky QR begin on rows with a condition number up to 1e12.
_SHIFT = 1e-11


def random_rows(
    backend: Backend, rng: np.random.Generator, shape: tuple[int, int], dtype: DType
) -> Array:
    """Return independent rows of unit variance that favour no direction.

    Drawing them all would take the host longer than a GPU takes for a pass. The fractions of large
    products are uniform, and a sum of such is small no more often than a normal number is.
    """
    if not backend.is_remote:
        return backend.random(rng, shape, dtype)
    factors = backend.from_numpy(rng.uniform(2**15, 2**16, sum(shape)))
    products = factors[: shape[0], None] * factors[shape[0] :]
    return backend.cast(products - backend.xp.round(products), dtype) * 12**0.5


def blindly_orthonormal(backend: Backend, rows: Array, rounds: int) -> Array:
    """Orthonormalise rows in order by shifted Cholesky QR (Fukaya et al., 2020), reading nothing.

    Two rounds are enough up to a condition number of 1e6. Zero rows give NaN.
    """
    wide = backend.cast(rows, backend.wide)
    for done in range(rounds):
        overlap = (backend.product if rows.ndim == 2 else backend.matmul)(wide, wide.mT)
        if not done and rounds > 1:
            overlap = overlap + _SHIFT * backend.eye(rows.shape[-2], backend.wide) * overlap
        wide = backend.over_cholesky(overlap, wide)
    return backend.cast(wide, rows.dtype)


def without(rows: Array, basis: Array) -> Array:
    """Return the rows less their parts along an orthonormal basis."""
    return rows - (rows @ basis.T) @ basis


def _overlap(backend: Backend, rows: Array) -> Array:
    """Return ``rows @ rows.T``. Axes can have long runs of equal entries, whose errors add up."""
    if rows.shape[1] <= _PANEL:
        return rows @ rows.T
    total = backend.cross_sum()
    for start in range(0, rows.shape[1], _PANEL):
        total.add(rows[:, start : min(start + _PANEL, rows.shape[1])].T)
    return backend.cast(total.total(), rows.dtype)


def orthonormal(
    backend: Backend, rows: Array, against: Array | None = None, blind: bool = False
) -> Array:
    """Orthonormalise rows in order, and against a basis. Dependent ones get new directions.

    Cholesky QR is all large products. It loses digits with the condition number, so it is
    repeated until a round has had little to do. If `blind`, it is repeated once, and dependent
    rows may come out wrong.
    """
    xp, eps = backend.xp, backend.precision(rows.dtype).eps
    count = rows.shape[0]
    if not count:
        return rows
    if blind:
        for _ in range(1 if against is None else 2):
            if against is not None:
                rows = rows - backend.product(rows, against.T) @ against
            rows = blindly_orthonormal(backend, rows, rounds=1)
        return rows
    for attempt in range(8):
        lost: Array | float = 0.0
        if against is not None:
            along = backend.product(rows, against.T)
            rows, lost = rows - backend.product(along, against), xp.sum(along * along, axis=1)
        overlap = _overlap(backend, rows)
        lengths = xp.sqrt(backend.diagonal(overlap) + lost)
        inverse = backend.inverse_cholesky(overlap)
        growth = (
            math.inf if inverse is None else float(xp.max(xp.sum((inverse * lengths) ** 2, axis=1)))
        )
        if inverse is not None and growth * count * eps < 0.1:
            rows = backend.product(inverse, rows)
            if growth < 2:
                return rows
        else:
            # Noise at rounding level keeps the span, and gives a dependent row somewhere to go.
            noise = backend.random(np.random.default_rng(attempt), rows.shape, rows.dtype)
            sizes = xp.where(lengths > 0, eps * lengths, 1.0) / math.sqrt(rows.shape[1])
            rows = backend.qr((rows + noise * sizes[:, None]).T).T
            if against is None:
                return rows
    raise np.linalg.LinAlgError("The axes could not be made orthonormal; try solver='svd'.")


def shortened(backend: Backend, rows: Array) -> Array:
    """Return few rows with the same singular values and axes, by QR of one run of them at a time.

    One factorisation of very many equal rows would add up their rounding errors.
    """
    xp, (*leading, length, width) = backend.xp, rows.shape
    run = max(_QR_ROWS, 8 * width)
    if length <= 8 * run:
        return rows
    runs = xp.reshape(rows[..., : length - length % run, :], (*leading, length // run, run, width))
    parts = [xp.reshape(backend.qr(runs, triangle=True), (*leading, length // run * width, width))]
    if length % run:
        parts.append(rows[..., length - length % run :, :])
    return shortened(backend, xp.concat(parts, axis=-2))


def completed(backend: Backend, axes: Array, live: Array | None, is_orthonormal: bool) -> Array:
    """Orthonormalise axes in order, with fixed, unstructured rows for those that are not `live`.

    So every solver makes the same null axes. Those that are live may be `is_orthonormal` already.
    """
    xp, (count, width) = backend.xp, axes.shape[-2:]
    # Cholesky QR reads a value, which is free in host memory but makes a device wait.
    if backend.is_plain and axes.ndim == 2:
        rank = count if live is None else int(xp.count_nonzero(live))
        head = axes[:rank] if is_orthonormal else orthonormal(backend, axes[:rank])
        if rank == count:
            return head
        nulls = backend.cast(_unstructured(backend, rank, count, width), axes.dtype)
        return xp.concat([head, orthonormal(backend, nulls, head if rank else None)])
    if live is not None:
        nulls = backend.cast(_unstructured(backend, 0, count, width), axes.dtype)
        axes = xp.where(live[..., None], axes, nulls)
    if backend.is_remote:  # A GPU's QR takes the matrices of a stack one by one.
        return blindly_orthonormal(backend, axes, rounds=3)
    long = width > _QR_ROWS
    return backend.cast(
        backend.qr(backend.cast(axes, backend.wide if long else axes.dtype).mT).mT, axes.dtype
    )


def _unstructured(backend: Backend, first: int, stop: int, width: int) -> Array:
    rows, columns = (backend.cast(backend.arange(size) + 1, backend.wide) for size in (stop, width))
    phases = (rows[first:, None] + 7) ** 2 * backend.xp.sin(columns * columns)
    return phases - backend.xp.round(phases)
