"""Turns raw blocks into blocks of the centred data Z. It holds vectors only, so it can travel.

``Z = sqrt(weights) * (X / unit - mean) * factor``, with missing cells at their column's mean.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from anypca._backends import Array, Backend, DType, as_row
from anypca._centring.statistics import Statistics
from anypca._data.base import Block
from anypca._data.cells import Sparse, cast, filled, shifted, weighted
from anypca._ledger import as_float, on, same_float

#: While the squared mean is under this multiple of the variance, a product with thin vectors can
#: subtract it afterwards. That spares a shifted copy of each block, for a digit and a half.
MILD_OFFSET = 1000.0
#: No cell of Z is above 1, so this puts them as high in float16's range as is safe.
HALF_UNIT = 2.0**15
#: A larger factor on a column could overflow float32 on the way through a product.
LARGEST_FACTOR = 1e30


class Shift(NamedTuple):
    """What is subtracted from a block's cells, if anything; what is left of the mean; the fill."""

    origin: Array | None
    offset: Array
    fill: Array | None


class BlockCentring:
    """With `may_read`, one value is read to see whether the mean can be subtracted afterwards."""

    def __init__(
        self,
        backend: Backend,
        statistics: Statistics,
        factor: Array,
        dtype: DType,
        center: bool,
        may_read: bool,
    ) -> None:
        ledger, mean, weight = statistics.backend, statistics.mean, statistics.count.weight
        xp, self.backend, self.dtype, self.center = ledger.xp, backend, dtype, center
        self.statistics = replace(statistics, scatter=None, links=None)
        self.unit = on(backend, statistics.unit)
        self.factor = self._sent(factor * xp.ones_like(mean))
        self.implicit = self.unit is None and not center
        # The digits that this costs are made up, where they matter, only by a wider float.
        if self.unit is None and center and may_read and ledger.wide != xp.float32:
            self.implicit = ledger.all(
                xp.sum((mean * factor) ** 2, axis=-1) * weight <= MILD_OFFSET
            )
        self._shifts: dict[str, Shift] = {}

    def _sent(self, vector: Array) -> Array:
        return as_float(self.backend, vector, self.dtype)

    def shift(self, way: str) -> Shift:
        """Return the shift for blocks that are "dense" or "sparse", or get "none" beforehand."""
        if way not in self._shifts:
            statistics, ledger = self.statistics, self.statistics.backend
            xp, mean, weight = ledger.xp, statistics.mean, statistics.count.weight
            origin = mean if self.center and way != "none" else xp.zeros_like(mean)
            if way == "sparse":
                origin = xp.where(weight * mean * mean > statistics.squares, origin, 0.0)
            origin = ledger.cast(origin, same_float(ledger, self.backend, self.dtype))
            left = self._sent((statistics.origin - origin) + statistics.offset)
            moves = way == "dense" or (way == "sparse" and bool(xp.any(origin != 0)))
            self._shifts[way] = Shift(
                on(self.backend, origin) if moves or self.unit is not None else None,
                left if self.center else self.backend.xp.zeros_like(left),
                None if statistics.present is None else left,
            )
        return self._shifts[way]

    def parts(self, block: Block, thin: bool = False) -> tuple[Any, Array]:
        """Return data and offset such that ``data - offset`` is the centred block."""
        backend = self.backend
        columns = (..., block.columns)
        sparse = isinstance(block.data, Sparse)
        way = "none" if thin and self.implicit else "sparse" if sparse else "dense"
        origin, offset, fill = self.shift(way)
        if origin is None:
            data = cast(backend, block.data, self.dtype)
        else:
            unit = None if self.unit is None else self.unit[columns]
            data = shifted(backend, block.data, origin[columns], unit)
        return data if fill is None else filled(backend, data, fill[columns]), offset[columns]

    def explicit(self, block: Block) -> Array:
        """Return a dense block of Z."""
        cells, offset = self.parts(block)
        data: Array = cells
        if not self.implicit:  # A mild mean leaves an offset far below the rounding of products.
            data -= as_row(offset)
        data *= as_row(self.factor[..., block.columns])
        return weighted(self.backend, data, block.weights)

    def halved(self, block: Block) -> Array:
        """Return a dense block of Z times `HALF_UNIT` in float16, in one pass if it is plain."""
        backend, (origin, _, fill) = self.backend, self.shift("dense")
        if block.weights is None and fill is None and self.unit is None and origin is not None:
            factor = HALF_UNIT * self.factor[block.columns]
            return backend.halved(block.data, origin[block.columns], factor)
        return backend.cast(HALF_UNIT * self.explicit(block), backend.xp.float16)

    def scores(self, block: Block, parts: tuple[Any, Array], axes: Array) -> Array:
        """Return ``Z @ axes.T`` for a block of rows; `axes` already carry `factor`."""
        data, offset = parts
        scores = self.backend.product(data, axes.mT) - as_row(offset) @ axes.mT
        return weighted(self.backend, scores, block.weights)

    def combined(self, block: Block, parts: tuple[Any, Array], mix: Array) -> Array:
        """Return ``mix @ Z`` for a block, but for `factor`."""
        (data, offset), mix = parts, weighted(self.backend, mix.mT, block.weights).mT
        return self.backend.add_outer(
            self.backend.product(mix, data), -self.backend.xp.sum(mix, axis=-1), offset
        )
