"""Turns raw blocks into blocks of the centred data Z. It holds vectors only, so it can travel.

``Z = sqrt(weights) * (X / unit - mean) * factor``, with missing cells at their column's mean.
"""

from typing import Any

from anypca._backends import Array, Backend, DType, as_row
from anypca._centring.statistics import Statistics
from anypca._data.base import Block
from anypca._data.cells import Sparse, cast, filled, shifted, weighted

#: While the squared mean is under this multiple of the variance, a product with thin vectors can
#: subtract it afterwards. That spares a shifted copy of each block, for a digit and a half.
MILD_OFFSET = 1000.0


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
        xp, mean, weight = backend.xp, statistics.mean, statistics.count.weight
        self.backend, self.dtype, self.unit = backend, dtype, statistics.unit
        self.factor, zero = backend.cast(factor * xp.ones_like(mean), dtype), xp.zeros_like(mean)
        self.implicit = self.unit is None and not center
        # The digits that this costs are made up, where they matter, only by a wider float.
        if self.unit is None and center and may_read and backend.wide != xp.float32:
            self.implicit = backend.all(
                xp.sum((mean * factor) ** 2, axis=-1) * weight <= MILD_OFFSET
            )
        heavy = weight * mean * mean > statistics.squares
        #: For each way to treat a block: what is subtracted first, what is left, and the fill.
        self.shifts = {}
        for way, origin in (
            ("none", zero),
            ("dense", mean),
            ("sparse", xp.where(heavy, mean, 0.0)),
        ):
            origin = backend.cast(origin if center else zero, dtype)
            left = backend.cast((statistics.origin - origin) + statistics.offset, dtype)
            fill = None if statistics.present is None else left
            self.shifts[way] = (origin, left if center else xp.zeros_like(left), fill)

    def parts(self, block: Block, thin: bool = False) -> tuple[Any, Array]:
        """Return data and offset such that ``data - offset`` is the centred block."""
        backend, columns, sparse = (
            self.backend,
            (..., block.columns),
            isinstance(block.data, Sparse),
        )
        way = "none" if thin and self.implicit else "sparse" if sparse else "dense"
        origin, offset, fill = self.shifts[way]
        if way == "none":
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
