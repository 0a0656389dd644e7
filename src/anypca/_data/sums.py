"""Sums over the rows of a dense or sparse block, in which equal terms do not add up errors."""

from collections.abc import Callable
from typing import Any

from anypca._accuracy import RUN
from anypca._backends import Array, Backend
from anypca._backends.cross_sum import CrossSum
from anypca._data.cells import Sparse, mapped

#: Multiplications in one call of a sparse product: a fraction of a second.
_PANEL_WORK = 2e7
#: So many equal float64 terms leave a mean right to 2e-13 of the spread, which is under the floor.
_FLOAT64_RUN = 8 * RUN


def _in_runs(
    backend: Backend, reduce: Callable[[Array, Array], Array], left: Array, x: Array
) -> Array:
    """Apply a sum over rows to a run of them at a time, and add up in the widest float."""
    xp, rows = backend.xp, x.shape[-2]
    run = RUN if x.dtype == xp.float32 else _FLOAT64_RUN
    if rows <= run:
        return backend.cast(reduce(left, x), backend.wide)
    whole = rows - rows % run

    def of_both(cut: Callable[[Array], Array]) -> Array:
        part = cut(x)
        return reduce(part if left is x else cut(left), part)

    def runs(z: Array) -> Array:
        return xp.reshape(z[..., :whole, :], (*z.shape[:-2], whole // run, run, z.shape[-1]))

    total = xp.sum(of_both(runs), axis=-2, dtype=backend.wide)
    return total if whole == rows else total + of_both(lambda z: z[..., whole:, :])


def column_squares(backend: Backend, data: Any) -> Array:
    if isinstance(data, Sparse):
        ones = backend.full((data.shape[0],), 1.0, data.dtype)
        return column_sums(backend, ones, mapped(data, backend.xp.square))
    return _in_runs(backend, lambda left, right: backend.dots(left, right, -2), data, data)


def _split(data: Sparse) -> tuple[Sparse, Sparse]:
    """Return the first 18 bits of each float64 cell, and the rest (Veltkamp).

    A sparse product adds its terms one after another. With so few bits, like terms add exactly.
    """
    stretched = data.values * (2.0**35 + 1)
    head = stretched - (stretched - data.values)
    return data.with_values(head), data.with_values(data.values - head)


def column_sums(backend: Backend, weights: Array, data: Any, exact: bool = False) -> Array:
    """Return ``weights @ data`` in the widest float; if `exact`, with no error that adds up."""
    if not isinstance(data, Sparse):
        return _in_runs(backend, backend.weighted_sums, weights[:, None], data)
    if not exact:
        return weights @ data
    ones = backend.xp.ones_like(weights)
    cells = (
        data
        if backend.all(weights == 1)
        else data.with_values(data.values * data.per_cell(weights))
    )
    head, tail = _split(cells)
    return ones @ head + ones @ tail


def add_cross(total: CrossSum, data: Any, exact: bool = False) -> None:
    """Add ``data.T @ data`` to a running sum; if `exact`, with no sparse error that adds up."""
    if not isinstance(data, Sparse):
        total.add(data)
    elif (
        data.values.shape[0]
        >= data.backend.sparse.dense_product_fill * data.shape[0] * data.shape[1]
    ):
        for _, run in data.dense_runs():
            data.backend.threads.stop_if_abandoned()
            total.add(run)
    elif exact:
        head, tail = _split(data)
        add_cross(total, head)
        if not data.backend.all(tail.values == 0):
            middle = data.with_values(head.values + tail.values / 2)
            _add_sparse_product(total, middle, tail)
            _add_sparse_product(total, tail, middle)
    else:
        _add_sparse_product(total, data, data)


def _add_sparse_product(total: CrossSum, left: Sparse, right: Sparse) -> None:
    """Add ``left.T @ right`` a panel of rows at a time, each small and soon done."""
    backend, (rows, width), columns = left.backend, left.shape, left.T
    work = left.values.shape[0] ** 2 / max(1, rows)
    panels = max(1.0, 32 * width * width / backend.block_budget, work / _PANEL_WORK)
    step = max(1, int(width / panels))
    for start in range(0, width, step):
        backend.threads.stop_if_abandoned()
        panel = slice(start, min(start + step, width))
        product = columns.rows(panel.start, panel.stop).native @ right.native
        total.add_panel(panel, backend.sparse.dense(product))
