"""The centred data, as the solvers see it: products with it, and never a copy of it."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from anypca._at_zero import safe_inverse
from anypca._backends import Array, DType, as_row
from anypca._backends.types import Namespace
from anypca._centring.blocks import HALF_UNIT, LARGEST_FACTOR, BlockCentring
from anypca._centring.constants import only_rounding
from anypca._centring.statistics import Statistics, plus_outer
from anypca._data.base import COLUMNS, ROWS, Block, Source, Walk
from anypca._data.cells import mapped, weighted
from anypca._data.faults import refuse_empty_columns
from anypca._data.sums import add_cross
from anypca._ledger import as_float, beside, on
from anypca._options import Options


class Centred:
    """The centred, scaled and weighted data Z of shape (..., n, d), whose squares sum to 1.

    A number for each matrix has shape (..., 1), and is on the ledger. Unless the statistics are
    `shared`, their scatter matrix is scaled in place.
    """

    def __init__(
        self,
        source: Source,
        statistics: Statistics,
        options: Options,
        dtype: DType,
        shared: bool,
        iterating: bool,
    ) -> None:
        ledger = source.ledger
        xp = source.ledger.xp
        count = statistics.count
        present = statistics.present
        self.source, self.statistics, self.dtype = source, statistics, dtype
        self.backend, self.ledger = source.backend, ledger
        self.center, self.count = bool(options.center), count
        self.may_read = iterating or ledger.is_plain
        mean, std = statistics.mean, xp.sqrt(xp.abs(statistics.squares) / count.dof)
        if present is not None and source.traced:
            std = xp.where(present > 0, std, math.nan)
        elif present is not None:
            refuse_empty_columns(ledger, present <= 0, source.facts.names)
            if options.missing == "em":
                std = std * xp.sqrt(count.weight / present)  # That of the observed cells.
        if options.scale:
            std = xp.where(only_rounding(source, statistics, std), 0.0, std)

        sizes = std if self.center else xp.hypot(std, mean * (count.weight / count.dof) ** 0.5)
        #: Z is the data times `factor`, and its singular values times `gain` are deviations.
        roots = source.facts.layout and source.facts.layout.roots
        self.factor, self.gain = _normalisation(
            xp, sizes, std, statistics, options, on(ledger, roots)
        )
        #: No more singular values than this can be above 0.
        varying = xp.sum(xp.astype(sizes > 0, ledger.wide), axis=-1, keepdims=True)
        self.rank = xp.where(varying < count.rows, varying, float(count.rows - self.center))
        unit = statistics.unit
        self.mean, self.std = (mean, std) if unit is None else (mean * unit, std * unit)
        self.scatter = None if statistics.scatter is None else self._scaled_scatter(shared)

    def _scaled_scatter(self, shared: bool) -> Array:
        factor, scatter = self.factor, self.statistics.matrix
        first: Array = beside(
            scatter, (factor * factor if factor.shape[-1] == 1 else factor)[..., None]
        )
        if shared:
            scatter = scatter * first
        else:
            scatter *= first
        if factor.shape[-1] > 1:
            scatter *= first.mT
        if self.center:
            return scatter
        mean = self.statistics.mean * factor * self.count.weight**0.5
        return plus_outer(scatter, mean, mean)

    @cached_property
    def blocks(self) -> BlockCentring:
        sizes = (self.statistics, self.factor, self.dtype, self.center, self.may_read)
        return BlockCentring(self.backend, *sizes)

    @property
    def overflows(self) -> bool:
        """Whether `factor` is too large for float32. Only sparse data is measured without units."""
        is_narrow = self.source.nonzeros is not None and self.dtype != self.backend.wide
        return is_narrow and not self.ledger.all(self.factor < LARGEST_FACTOR)

    def _sent(self, x: Array) -> Array:
        return as_float(self.backend, x, self.dtype)

    def finite(self, matrix: Array) -> Array:
        """Put 0 for a matrix with a bad cell, which traced code cannot refuse."""
        if not self.source.traced:
            return matrix
        return self.backend.xp.where(self.backend.xp.isfinite(self.gain)[..., None], matrix, 0.0)

    def entry_error(self, axis: int) -> float:
        """Return the relative error of an entry of `cross`, at the worst."""
        source = self.source
        by_sparse_rows = axis == COLUMNS and source.nonzeros is not None
        run = max(source.run, self.backend.run(source.shape[1 - axis], self.dtype))
        run = (source.nonzeros or 0) if by_sparse_rows else run
        return self.backend.precision(self.dtype).sum_error(min(source.shape[axis], run))

    def cross(self, axis: int) -> Array:
        """Return ``Z.T @ Z`` (by rows) or ``Z @ Z.T`` (by columns)."""
        if axis == ROWS and self.scatter is not None:
            return self.finite(self.scatter)
        if self.source.nonzeros is not None:
            return self._sparse_cross(axis)
        explicit = self.blocks.explicit
        rows = explicit if axis == ROWS else lambda block: explicit(block).mT
        return self.finite(self._sum_cross(rows, self.source.shape[1 - axis], axis))

    def rough_cross(self, axis: int) -> Array:
        """Return `cross` of dense data from its cells in float16, which tensor cores multiply."""
        halved = self.blocks.halved
        rows = halved if axis == ROWS else lambda block: halved(block).mT
        product = self._sum_cross(rows, self.source.shape[1 - axis], axis)
        product *= HALF_UNIT**-2
        return product

    def cross_within(self, basis: Array, axis: int) -> Array:
        """Return ``basis @ cross(axis) @ basis.T``, from the data times the basis."""
        blocks, basis = self.blocks, self._sent(basis)
        axes = basis * blocks.factor if axis == ROWS else basis

        def rows(block: Block) -> Array:
            parts = blocks.parts(block)
            if axis == ROWS:
                return blocks.scores(block, parts, axes)
            return (blocks.combined(block, parts, axes) * blocks.factor[block.columns]).T

        return self._sum_cross(rows, basis.shape[0], axis)

    def _sum_cross(self, rows: Callable[[Block], Any], size: int, axis: int) -> Array:
        backend = self.backend

        def visit(blocks: Iterable[Block]) -> Array:
            total = backend.cross_sum()
            for block in blocks:
                add_cross(total, rows(block))
            return total.total()

        product: Array = self.source.fold(visit, Walk(self.dtype, size * size, axis))
        return product

    def _sparse_cross(self, axis: int) -> Array:
        """Multiply the blocks as they are, and take the mean out of the product."""
        backend = self.backend
        xp = self.backend.xp
        blocks = self.blocks
        weights = self.source.weights
        size = self.source.shape[1 - axis]

        def rows(block: Block) -> Any:
            data = mapped(blocks.parts(block)[0], xp.multiply, blocks.factor[block.columns])
            data = weighted(backend, data, block.weights)
            return data if axis == ROWS else data.T

        product = self._sum_cross(rows, size, axis)
        if not self.center:
            return product
        if axis == ROWS:
            offset = blocks.shift("sparse").offset * blocks.factor
            return backend.add_outer(product, -self.count.weight * offset, offset)
        # Centring the columns projects the roots of the weights out of both sides.
        weights = backend.full((size,), 1.0, backend.wide) if weights is None else weights
        roots = xp.sqrt(weights / self.count.weight)
        along = product @ roots
        along -= 0.5 * (along @ roots) * roots
        return backend.add_outer(backend.add_outer(product, -along, roots), -roots, along)

    def apply(self, rows: Array) -> tuple[Array, Array | None]:
        """Return ``rows @ Z.T @ Z`` and, where Z is at hand, the squared lengths of ``Z @ row``."""
        backend = self.backend
        if self.scatter is not None:
            return self._sent(
                beside(self.scatter, backend.cast(rows, backend.wide)) @ self.scatter
            ), None
        blocks = self.blocks
        axes = rows * blocks.factor

        def terms(block: Block) -> tuple[Array, Array]:
            parts = blocks.parts(block, thin=True)
            scores = blocks.scores(block, parts, axes)
            wide = backend.cast(scores, backend.wide)
            return blocks.combined(block, parts, scores.T), backend.dots(wide, wide, -2)

        product, squares = self.source.sum(terms, Walk(self.dtype, math.prod(rows.shape)))
        return backend.cast(product * blocks.factor, self.dtype), squares

    def apply_gram(self, mix: Array) -> tuple[Array, Array]:
        """Return ``mix @ Z @ Z.T`` and the squared lengths of ``mix @ Z``."""
        backend, blocks = self.backend, self.blocks

        def terms(block: Block) -> tuple[Array, Array]:
            parts, factor = blocks.parts(block, thin=True), blocks.factor[block.columns]
            along = blocks.combined(block, parts, mix)
            along *= factor
            wide = backend.cast(along, backend.wide)
            return blocks.scores(block, parts, along * factor).T, backend.dots(wide, wide, -1)

        product, squares = self.source.sum(terms, Walk(self.dtype, math.prod(mix.shape), COLUMNS))
        return backend.cast(product, self.dtype), squares

    def combine(self, mix: Array) -> Array:
        """Return ``mix @ Z``."""
        blocks, mix = self.blocks, self._sent(mix)

        def visit(run: Iterable[Block]) -> list[Array]:
            return [blocks.combined(block, blocks.parts(block, thin=True), mix) for block in run]

        walk = Walk(self.dtype, mix.shape[-2] * mix.shape[-1], COLUMNS)
        panels = self.backend.xp.concat(self.source.fold(visit, walk), axis=-1)
        return self.finite(panels * as_row(blocks.factor))


def _normalisation(
    xp: Namespace, sizes: Array, std: Array, statistics: Statistics, options: Options, roots: Any
) -> tuple[Array, Array]:
    factor: Any = 1.0 if statistics.unit is None else statistics.unit
    gain: Any = 1.0
    if options.scale:
        factor = xp.where(std > 0, safe_inverse(xp, std), factor)
    if roots is not None:
        factor = factor * roots
    if options.scale or statistics.unit is not None or roots is not None or not options.center:
        # A column that adds nothing may have a factor out of all range.
        factor = xp.where(sizes > 0, factor, xp.zeros_like(sizes))
        gain = xp.max(sizes * factor, axis=-1, keepdims=True)
        factor = factor / xp.where(gain > 0, gain, 1.0)
        sizes = sizes * factor
    norm = xp.sqrt(xp.sum(sizes * sizes, axis=-1, keepdims=True))
    return factor / xp.where(norm > 0, norm * statistics.count.dof**0.5, xp.inf), gain * norm
