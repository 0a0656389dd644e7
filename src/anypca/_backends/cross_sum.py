"""Sums of cross products, in runs so short that their rounding is known."""

from typing import TYPE_CHECKING, Any

from anypca._backends.types import Array

if TYPE_CHECKING:
    from anypca._backends.base import Backend

#: So many runs are added in their own precision, which spares a wide copy of them all.
_GROUP = 32
#: Narrower panels would not fill a GPU's tiles, and more of them would save little.
_PANEL, _MAX_PANELS = 256, 8
#: A panel must do this many small calls' worth of arithmetic.
_PANEL_CALLS = 8


def in_runs(backend: "Backend", x: Array, y: Array, run: int) -> Array:
    """Return ``x.mT @ y`` in the widest float, multiplying `run` rows at a time as a stack."""
    xp, (*leading, rows, _) = backend.xp, x.shape
    whole, total = rows - rows % run, None
    # The products of one step are no larger than the operands.
    step = run * max(1, rows // max(1, min(x.shape[-1], y.shape[-1])))
    for start in range(0, whole, step):
        stop = min(start + step, whole)
        left, right = (
            xp.reshape(z[..., start:stop, :], (*leading, (stop - start) // run, run, z.shape[-1]))
            for z in (x, y)
        )
        total = backend.accumulate(total, _summed(backend, backend.matmul(left.mT, right)))
    if whole < rows or total is None:
        total = backend.accumulate(total, backend.matmul(x[..., whole:, :].mT, y[..., whole:, :]))
    return total


def _summed(backend: "Backend", products: Array) -> Array:
    xp, (*leading, runs, height, width) = backend.xp, products.shape
    if runs == 1:
        return products[..., 0, :, :]
    if not backend.is_remote:
        return xp.sum(products, axis=-3, dtype=backend.wide)
    if runs < 4 * _GROUP:
        return xp.sum(products, axis=-3)
    whole = runs - runs % _GROUP
    groups = xp.reshape(products[..., :whole, :, :], (*leading, -1, _GROUP, height, width))
    total = xp.sum(xp.sum(groups, axis=-3), axis=-3, dtype=backend.wide)
    return total if whole == runs else total + xp.sum(products[..., whole:, :, :], axis=-3)


class CrossSum:
    """A running sum of ``block.T @ block``, kept in the widest float."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self.sum: Any = None
        #: The height of the panels, once only their parts from the diagonal on are summed.
        self.panel = 0

    def add(self, block: Array) -> None:
        backend, width = self.backend, block.shape[-1]
        run = backend.run(width, block.dtype)
        if self.sum is None:
            self.panel = self._panel(block)
        if not self.panel:
            return self.add_product(in_runs(backend, block, block, run))
        for start in range(0, width, self.panel):
            rows, columns = slice(start, min(start + self.panel, width)), slice(start, width)
            self.add_panel(rows, in_runs(backend, block[:, rows], block[:, columns], run), start)
        return None

    def _panel(self, block: Array) -> int:
        """Return the height of panels that spare a GPU most of one triangle, or 0 for none."""
        backend, (rows, width) = self.backend, block.shape[-2:]
        if block.ndim > 2 or not (backend.is_remote and backend.is_mutable):
            return 0
        if backend.is_traced(block):
            return 0
        rates = {backend.wide: backend.costs.double, backend.xp.float16: backend.costs.half}
        work = rows * width**2 * next((r for dtype, r in rates.items() if block.dtype == dtype), 1)
        count = min(width // _PANEL, int(work / (_PANEL_CALLS * backend.costs.call)), _MAX_PANELS)
        return 0 if count < 2 else -(-width // (count * 128)) * 128

    def add_product(self, product: Array) -> None:
        self.sum = self.backend.accumulate(self.sum, product)

    def add_panel(self, rows: slice, product: Array, first_column: int = 0) -> None:
        if self.sum is None:
            size = first_column + product.shape[1]
            self.sum = self.backend.full((size, size), 0.0, self.backend.wide)
        panel = self.sum[rows, first_column:]
        panel += product

    def total(self) -> Array:
        total: Array = self.sum
        for stop in range(self.panel, total.shape[0], self.panel) if self.panel else ():
            rows = slice(stop - self.panel, stop)
            total[stop:, rows] = total[rows, stop:].T
        return total
