"""The centred matrix, as the solvers see it: products with it, and never a copy of it."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from anypca._backends import Array, Backend, DType
from anypca._options import Options
from anypca._accuracy import FARTHEST_GRAINS
from anypca._data.base import COLUMNS, ROWS, Block, Request, Source, Walk
from anypca._data.cells import Sparse, add_cross, cast, filled, mapped, shifted, weighted
from anypca._data.faults import refuse_empty_columns
from anypca._centring.statistics import Statistics

#: While the squared mean is under this multiple of the variance, a product with thin vectors
#: can subtract it afterwards, which spares a shifted copy of each block.
_MILD_OFFSET = 1000.0
#: Up to this width, a fit of few rows forms the scatter matrix whatever the solver.
_NARROW = 256


class Centring:
    """Turns raw blocks into blocks of Z. It holds vectors only, so it can travel to a worker.

    ``Z = sqrt(weights) * (X / unit - mean) * factor``, with missing cells at their column's mean.
    """

    def __init__(self, be: Backend, found: Statistics, factor: Array, dtype: DType, center: bool):
        xp = be.xp
        self.be, self.dtype, self.unit = be, dtype, found.unit
        self.factor = be.cast(factor, dtype)
        mean = found.origin + found.offset
        zero = xp.zeros_like(mean)
        mild = float(xp.sum((mean * factor) ** 2)) * found.count.weight <= _MILD_OFFSET
        self.implicit = found.unit is None and (mild or not center)
        heavy = found.count.weight * mean * mean > found.squares
        # For each way to treat a block: what is subtracted first, what is left, and the fill value.
        self.shifts = {}
        for way, origin in (
            ("none", zero),
            ("dense", mean),
            ("sparse", xp.where(heavy, mean, zero)),
        ):
            origin = be.cast(origin if center else zero, dtype)
            left = be.cast((found.origin - origin) + found.offset, dtype)
            fill = None if found.present is None else left
            self.shifts[way] = (origin, left if center else xp.zeros_like(left), fill)

    def parts(self, block: Block, thin: bool = False) -> tuple[Any, Array]:
        """Return data and offset such that ``data - offset`` is the centred block."""
        be, columns, sparse = self.be, block.columns, isinstance(block.data, Sparse)
        way = "none" if thin and self.implicit else "sparse" if sparse else "dense"
        origin, offset, fill = self.shifts[way]
        if way == "none":
            data = cast(be, block.data, self.dtype)
        else:
            unit = None if self.unit is None else self.unit[columns]
            data = shifted(be, block.data, origin[columns], unit)
        return data if fill is None else filled(be, data, fill[columns]), offset[columns]

    def explicit(self, block: Block) -> Array:
        """Return a dense block of Z."""
        data, offset = self.parts(block)
        if not self.implicit:  # A mild mean leaves an offset far below the rounding of products.
            data -= offset
        data *= self.factor[block.columns]
        return weighted(self.be, data, block.weights)

    def scores(self, block: Block, parts: tuple[Any, Array], axes: Array) -> Array:
        """Return ``Z @ axes.T`` for a block of rows; `axes` already carry `factor`."""
        data, offset = parts
        return weighted(self.be, self.be.product(data, axes.T) - axes @ offset, block.weights)

    def combined(self, block: Block, parts: tuple[Any, Array], mix: Array) -> Array:
        """Return ``mix @ Z`` for a block, but for `factor`."""
        data, offset = parts
        mix = weighted(self.be, mix.T, block.weights).T
        return self.be.add_outer(self.be.product(mix, data), -self.be.xp.sum(mix, axis=1), offset)


class Centred:
    """The centred, scaled and weighted data Z, normalised so that its squares sum to 1."""

    #: Whether float32 has already proved too coarse for the wanted components.
    is_steep = False

    def __init__(self, source: Source, options: Options, dtype: DType, scatter: bool) -> None:
        be, xp = source.be, source.be.xp
        self.source, self.be, self.dtype, self.center = source, be, dtype, options.center
        gaps = options.missing != "raise"
        # With gaps, a second pass is cheaper than the three products that one pass would need.
        rows, width = source.shape
        small = source.nonzeros is None and width <= _NARROW
        trivial = small and rows * width * width < 3 * be.costs.call
        scatter = trivial or (scatter and not gaps)
        found = source.statistics(Request(dtype, scatter, gaps, options.scale))
        if found.scatter is not None and source.resumable:
            source.summed, found = found, replace(found, scatter=found.scatter * 1)
        if found.present is not None:
            refuse_empty_columns(be, found.present <= 0, source.names)
        self.found, self.count = found, found.count
        self.mean = found.origin + found.offset
        self.std = xp.sqrt(xp.abs(found.squares) / found.count.dof)
        if options.missing == "em" and found.present is not None:
            self.std = self.std * xp.sqrt(found.count.weight / found.present)  # Of observed cells.
        if options.scale:
            self.std = xp.where(self._only_rounding(), 0.0, self.std)
        self._normalise(options.scale)
        if found.unit is not None:
            self.mean, self.std = self.mean * found.unit, self.std * found.unit

    def _only_rounding(self) -> Array:
        """Tell which columns vary by a few units in their last place. Scaling must not see that."""
        be, xp, source, found = self.be, self.be.xp, self.source, self.found
        grain = be.from_numpy(np.asarray(source.grain))
        reach = grain * xp.abs(self.mean)
        suspect = (self.std > 0) & (self.std <= reach)
        if not source.has_rows or not bool(xp.any(suspect)):
            return suspect

        # Among many rows, one real step has a small deviation too.
        def far_cells(block: Block) -> tuple[Array]:
            steps = xp.abs(shifted(be, block.data, self.mean, found.unit))
            far = be.cast(steps > FARTHEST_GRAINS * reach, be.wide)
            return (block.row_weights(be, be.wide) @ far,)

        return suspect & (source.sum(far_cells, Walk(be.wide, dense=True))[0] == 0)

    def entry_error(self, axis: int) -> float:
        """Return the relative error of an entry of `cross`, at the worst."""
        source, terms = self.source, self.source.shape[axis]
        by_sparse_rows = axis == COLUMNS and source.nonzeros is not None
        run = source.nonzeros if by_sparse_rows else source.run
        return self.be.precision(self.dtype).sum_error(min(terms, run or 0))

    def _normalise(self, scale: bool) -> None:
        """Set `factor`, and `gain`, which turns singular values of Z into standard deviations."""
        xp, found = self.be.xp, self.found
        sizes, gain = self.std, 1.0
        if not self.center:
            sizes = xp.hypot(sizes, self.mean * math.sqrt(found.count.weight / found.count.dof))
        self.factor: Any = 1.0 if found.unit is None else found.unit
        if scale:
            varies = self.std > 0
            self.factor = xp.where(varies, 1 / xp.where(varies, self.std, 1.0), self.factor)
        if scale or found.unit is not None or not self.center:
            # A column that adds nothing may have a factor out of all range.
            self.factor = xp.where(sizes > 0, self.factor, xp.zeros_like(sizes))
            gain = float(xp.max(sizes * self.factor)) or 1.0
            self.factor = self.factor / gain
            sizes = sizes * self.factor
        norm = math.sqrt(float(sizes @ sizes))
        self.gain = gain * norm
        self.factor = self.factor / (norm * math.sqrt(found.count.dof)) if norm else 0.0
        self.uniform = isinstance(self.factor, float)
        #: No more singular values than this can be above 0.
        self.max_rank = min(found.count.rows - bool(self.center), int(xp.count_nonzero(sizes)))

    @functools.cached_property
    def centring(self) -> Centring:
        factor = self.factor * self.be.xp.ones_like(self.mean)
        return Centring(self.be, self.found, factor, self.dtype, self.center)

    def cross(self, axis: int, basis: Array | None = None) -> Array:
        """Return ``Z.T @ Z`` (by rows) or ``Z @ Z.T`` (by columns), within `basis` if given."""
        if basis is not None:
            return self._cross_within(basis, axis)
        if axis == ROWS and self.found.scatter is not None:
            return self._measured_scatter
        if self.source.nonzeros is not None:
            return self._sparse_scatter() if axis == ROWS else self._sparse_gram()
        explicit = self.centring.explicit
        rows = explicit if axis == ROWS else lambda block: explicit(block).T
        return self._sum_cross(rows, self.source.shape[1 - axis], axis)

    @functools.cached_property
    def _measured_scatter(self) -> Array:
        found = self.found
        scatter: Array = found.scatter
        if self.uniform:
            scatter *= self.factor**2
        else:
            scatter *= self.factor[:, None]
            scatter *= self.factor
        if self.center:
            return scatter
        mean = (found.origin + found.offset) * self.factor * math.sqrt(found.count.weight)
        return self.be.add_outer(scatter, mean, mean)

    def _sum_cross(self, rows: Callable[[Block], Any], size: int, axis: int) -> Array:
        be = self.be

        def visit(blocks: Iterable[Block]) -> Array:
            total = be.cross_sum()
            for block in blocks:
                add_cross(total, rows(block))
            return total.total()

        return self.source.fold(visit, Walk(self.dtype, size * size, axis))

    def _cross_within(self, basis: Array, axis: int) -> Array:
        z = self.centring
        axes = self.be.cast(basis, self.dtype) * (z.factor if axis == ROWS else 1.0)

        def rows(block: Block) -> Array:
            if axis == ROWS:
                return z.scores(block, z.parts(block), axes)
            return (z.combined(block, z.parts(block), axes) * z.factor[block.columns]).T

        return self._sum_cross(rows, basis.shape[0], axis)

    def _sparse_rows(self) -> Callable[[Block], Any]:
        """Return a function for blocks of Z before the offset is subtracted."""
        be, z = self.be, self.centring

        def rows(block: Block) -> Any:
            data = mapped(be, z.parts(block)[0], be.xp.multiply, z.factor[block.columns])
            return weighted(be, data, block.weights)

        return rows

    def _sparse_scatter(self) -> Array:
        offset = self.centring.shifts["sparse"][1] * self.centring.factor
        scatter = self._sum_cross(self._sparse_rows(), self.source.shape[1], ROWS)
        return self.be.add_outer(scatter, -self.count.weight * offset, offset)

    def _sparse_gram(self) -> Array:
        be, xp, rows, n = self.be, self.be.xp, self._sparse_rows(), self.source.shape[0]
        gram = self._sum_cross(lambda block: rows(block).T, n, COLUMNS)
        if not self.center:
            return gram
        # Centring the columns projects the roots of the weights out of both sides.
        weights = self.source.weights
        roots = xp.sqrt(
            (be.full((n,), 1.0, be.wide) if weights is None else weights) / self.count.weight
        )
        along = gram @ roots
        along -= 0.5 * (along @ roots) * roots
        return be.add_outer(be.add_outer(gram, -along, roots), -roots, along)

    def apply(self, rows: Array) -> tuple[Array, Array | None]:
        """Return ``rows @ Z.T @ Z`` and, where Z is at hand, the squared lengths of ``Z @ row``."""
        be = self.be
        if not self.source.has_rows:
            return rows @ self._measured_scatter, None
        z = self.centring
        axes = rows * z.factor

        def terms(block: Block) -> tuple[Array, Array]:
            parts = z.parts(block, thin=True)
            scores = z.scores(block, parts, axes)
            return z.combined(block, parts, scores.T), be.row_squares(be.cast(scores, be.wide).T)

        product, squares = self.source.sum(terms, Walk(self.dtype, math.prod(rows.shape)))
        return be.cast(product * z.factor, self.dtype), squares

    def combine(self, mix: Array) -> Array:
        """Return ``mix @ Z``."""
        z, mix = self.centring, self.be.cast(mix, self.dtype)

        def visit(blocks: Iterable[Block]) -> list[Array]:
            return [z.combined(block, z.parts(block, thin=True), mix) for block in blocks]

        walk = Walk(self.dtype, math.prod(mix.shape), COLUMNS)
        return self.be.xp.concat(self.source.fold(visit, walk), axis=1) * z.factor
