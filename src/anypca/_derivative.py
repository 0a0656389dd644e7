"""The one derivative rule: Newton steps on the invariant subspace equation ``C V = V (VᵀC V)``.

Solvers see constants. Here the steps are taken again with live data, from the solution and with a
frozen Jacobian. Each step has the value 0 and makes one more order of derivatives right. They are
plain array calls, so they serve every mode of differentiation and every transform.
`docs/mathematics.md` has the formulas.
"""

import functools
from collections.abc import Collection
from typing import Any

from anypca._at_zero import safe_inverse
from anypca._backends import Array, Backend, DType, Native, as_row, backend_of
from anypca._backends.types import Namespace
from anypca._centring.blocks import MILD_OFFSET
from anypca._data.base import Source
from anypca._data.live import Live
from anypca._data.weights import count_of
from anypca._ledger import as_float
from anypca._options import Options
from anypca._roots import bordered, root_change, spoilt_third
from anypca._solvers.solution import Solution

#: A row of weight 0 still has a derivative for that weight, up to so many deviations from the mean.
_FARTHEST_UNCOUNTED = 1e6


def with_derivatives(
    arrays: dict[str, Array],
    solution: Solution,
    source: Source,
    options: Options,
    destination: Backend,
    live: Live,
) -> dict[str, Array]:
    """Return a model's constant `arrays` as functions of the `live` rows and weights."""
    deviations, weights = arrays["deviations"], live.weights
    if weights is None and source.weights is not None:
        weights = destination.adopt(source.weights, source.backend)
    varying = {name: array for name, array in arrays.items() if name != "leftover_dof"}
    root = deviations[..., None] * destination.eye(deviations.shape[-1], deviations.dtype)
    size = deviations.shape[-1] + 1
    growth = destination.full((*deviations.shape[:-1], size, size), 0.0, deviations.dtype)
    varying |= {"basis": arrays["components"], "root": root, "growth": growth}
    roots = source.facts.layout and source.facts.layout.roots
    rule = functools.partial(
        _increments, solution, source.backend, options, roots, destination, deviations.dtype
    )
    return arrays | destination.with_derivatives(varying, rule, live.rows, weights)


def _increments(
    solution: Solution,
    solved_on: Backend,
    options: Options,
    roots: Any,
    destination: Backend,
    result_dtype: DType,
    order: int,
    needed: Collection[str],
    x: Array,
    weights: Array | None,
) -> dict[str, Array]:
    # A second derivative is taken outside any guard, where only the widest float is safe.
    dtype = destination.wide if order > 1 or solution.dtype == solved_on.wide else result_dtype
    point = _Point(solution, solved_on, destination, dtype, result_dtype)
    only_products = options.center and not {"leftover", "column_std", "growth"} & set(needed)
    data = _LiveData(point, options, x, weights, only_products and roots is None)
    if roots is not None:
        data.factor = data.factor * point.here(roots)
    zeros = {"column_mean": point.zero(data.offset)} if "column_mean" in needed else {}
    if "column_std" in needed:
        zeros["column_std"] = point.std * point.zero(data.relative_std())
    if "growth" in needed and order == 1:  # It is of the second order.
        size = point.axes.shape[-2] + 1
        zeros["growth"] = destination.full((*point.axes.shape[:-2], size, size), 0.0, dtype)
    if set(needed) - set(zeros):
        zeros |= _of_eigenpairs(point, data, order, needed)
    return {name: destination.cast(zeros[name], result_dtype) for name in needed}


class _Point:
    """The solution as constants beside the live data, in units of its largest deviation."""

    def __init__(
        self,
        solution: Solution,
        solved_on: Backend,
        destination: Backend,
        dtype: DType,
        result: DType,
    ) -> None:
        self.backend, self.solved_on = destination, solved_on
        self.solution, self.dtype = solution, dtype
        self.tie = (
            destination.precision(result).relative,
            solved_on.precision(solution.dtype).absolute,
        )
        deviations, leftover = solution.arrays["deviations"], solution.arrays["leftover"][..., None]
        #: Where the solution's vectors are. What follows from them alone is worked out there.
        self.xp = backend_of(deviations).xp
        unit = deviations[..., :1] if deviations.shape[-1] else leftover
        self.known_unit = self.xp.where(unit > 0, unit, 1.0)
        self.known_sizes = deviations / self.known_unit
        self.axes, self.mean, self.std = (
            self.here(solution.arrays[name]) for name in ("components", "column_mean", "column_std")
        )
        self.unit, self.sizes = self.here(self.known_unit), self.here(self.known_sizes)
        self.live_axes = self.without_nulls(self.axes)

    @property
    def leftover(self) -> Array:
        return self.here(self.solution.arrays["leftover"][..., None] / self.known_unit)

    @property
    def live(self) -> Array:
        """1 for each component that is not null. Null axes count among the others."""
        return self.backend.cast(self.sizes > 0, self.dtype)[..., None]

    def here(self, constant: Array) -> Array:
        return as_float(self.backend, constant, self.dtype)

    def has_mild_mean(self) -> bool:
        arrays = self.solution.arrays
        backend = backend_of(arrays["column_mean"])
        if not backend.is_plain:  # A device would have to wait for the answer.
            return False
        mean, std = arrays["column_mean"], arrays["column_std"]
        return backend.all(backend.dots(mean, mean, -1) < MILD_OFFSET * backend.dots(std, std, -1))

    def zero(self, x: Array) -> Array:
        """Return 0, with the derivatives of `x`."""
        return x - self.backend.detach(x)

    def without_nulls(self, rows: Array) -> Array:
        return rows if self.solution.full_rank else rows * self.live

    def inverse_gaps(self, others: Array) -> Array:
        """Return 1 over the gap from each kept variance to each of these; 0 where they are tied."""
        xp, kept, others = self.xp, self.known_sizes[..., None], others[..., None, :]
        apart = xp.abs(kept - others) > self.tie[0] * xp.maximum(kept, others) + self.tie[1]
        return safe_inverse(xp, xp.where(apart, (kept - others) * (kept + others), 0.0))

    def solve_outside(self, residuals: Array) -> Array:
        """Return the x outside the kept axes with ``(λ - C) x = r``, for each kept λ and row r."""
        direct = isinstance(self.solution.others, tuple)
        solve = self._in_eigenbasis if direct else self._by_iteration
        return self.backend.symmetric_map(solve, residuals, reads=not direct)

    def _in_eigenbasis(self, residuals: Array) -> Array:
        others: Any = self.solution.others
        axes, other_axes = self.live_axes, self.here(others[1])
        residuals = residuals - (residuals @ axes.mT) @ axes
        # Whatever the known axes do not span has the eigenvalue 0.
        at_zero = safe_inverse(self.xp, self.known_sizes * self.known_sizes)[..., None]
        factors = self.inverse_gaps(others[0] / self.known_unit) - at_zero
        along, at_zero = (residuals @ other_axes.mT) * self.here(factors), self.here(at_zero)
        steps = self.without_nulls(residuals * at_zero + along @ other_axes)
        return steps - (steps @ axes.mT) @ axes

    def _by_iteration(self, residuals: Array) -> Native:
        complements: Any = self.solution.others
        backend, rows = self.solved_on, self.solved_on.adopt(residuals, self.backend)
        rows = backend.xp.reshape(rows, (len(complements), *rows.shape[-2:]))
        steps = [each.solve(rows[index, ...]) for index, each in enumerate(complements)]
        return self.backend.adopt(
            backend.xp.reshape(backend.xp.stack(steps), residuals.shape), backend
        )

    def normalised(self, rows: Array) -> Array:
        """Make rows orthonormal to the second order."""
        return rows - 0.5 * self.zero(rows @ rows.mT) @ rows


class _LiveData:
    """The covariance C of the live rows, in the units of a `_Point`."""

    def __init__(
        self, point: _Point, options: Options, x: Array, weights: Array | None, only_products: bool
    ) -> None:
        backend, xp, dtype, rows = point.backend, point.backend.xp, point.dtype, x.shape[-2]
        self.point, self.center = point, options.center
        varies = point.std > 0
        #: Each column's deviation, or another length on its scale if it is constant.
        self.spread = xp.where(varies, point.std, 1.0 if options.scale else point.unit)
        # Products alone can leave a mild mean in, as they centre the scores. That spares a copy.
        plain = weights is None and options.missing == "raise" and not options.scale
        left_in = plain and only_products and point.has_mild_mean()
        cells = backend.cast(x, dtype) if left_in else backend.cast(x, dtype) - as_row(point.mean)
        self.correction: Array | float
        self.shares, self.correction = backend.full((1, rows), 1 / rows, dtype), rows / (rows - 1)
        if weights is not None:
            weights = backend.cast(weights, backend.wide)
            count = count_of(backend, weights, rows, readable=False)
            self.shares = backend.cast(weights / count.weight, dtype)[None, :]
            self.correction = backend.cast(count.weight / count.dof, dtype)
            near = xp.abs(backend.detach(cells)) < _FARTHEST_UNCOUNTED * as_row(self.spread)
            cells = xp.where((weights[:, None] > 0) | near, cells, 0.0)
        self._offset = None
        if options.missing != "raise":
            seen = ~xp.isnan(x)
            cells = xp.where(seen, cells, 0.0)
            self._offset = (self.shares @ cells) / (self.shares @ backend.cast(seen, dtype))
            cells = xp.where(seen, cells, self._offset)
        if options.scale:  # What a constant column holds beside its mean is rounding.
            cells = cells - backend.detach(cells) * as_row(backend.cast(~varies, dtype))
        self.cells, self.only_cells_vary = cells, weights is None and not options.scale
        self._variance: Array | None = None
        self.factor = 1 / point.unit
        if options.scale:
            self.factor = self.factor / self.spread / self.relative_std()

    @property
    def offset(self) -> Array:
        """The mean of `cells`."""
        if self._offset is None:
            self._offset = self.shares @ self.cells
        return self._offset[..., 0, :]

    def variance(self) -> Array:
        """Return each column's variance, in units of its `spread`."""
        if self._variance is None:
            per_spread = 1 / self.spread
            squares = (self.shares @ (self.cells * as_row(per_spread)) ** 2)[..., 0, :]
            self._variance = (squares - (self.offset * per_spread) ** 2) * self.correction
        return self._variance

    def relative_std(self) -> Array:
        """Return 1, with the derivatives of each column's deviation over its value."""
        xp, point = self.point.backend.xp, self.point
        return xp.sqrt(1 + xp.where(point.std > 0, point.zero(self.variance()), 0.0))

    def _scaled_mean(self) -> Array:
        return (self.point.mean + self.offset) * self.factor

    def trace(self) -> Array:
        squares = self.variance() * (self.spread * self.factor) ** 2
        if not self.center:
            squares = squares + self._scaled_mean() ** 2 * self.correction
        return self.point.backend.xp.sum(squares, axis=-1, keepdims=True)

    def _weighed(self, scores: Array) -> Array:
        # Centring the scores centres both sides of the product.
        return (scores - scores @ self.shares.mT) * self.shares

    def apply(self, axes: Array, order: int) -> Array:
        """Return an array with the derivatives of ``axes @ C``."""
        backend, factor = self.point.backend, as_row(self.factor)
        once = order == 1 and self.only_cells_vary
        product = backend.scatter_product(axes * factor, self.cells, self._weighed, once) * factor
        if not self.center:
            mean = self._scaled_mean()[..., None, :]
            product = product + (axes @ mean.mT) * mean
        return product * self.correction


def _of_eigenpairs(
    point: _Point, data: _LiveData, order: int, needed: Collection[str]
) -> dict[str, Array]:
    backend, xp, zero, sizes = point.backend, point.backend.xp, point.zero, point.sizes
    identity, basis = backend.eye(sizes.shape[-1], point.dtype), point.live_axes
    for step in range(order):
        product = data.apply(basis, order)
        # The change of H = VᵀC V is stationary in V, so it is right to one order more than V.
        change = product @ basis.mT
        if step + 1 < order or "components" in needed or "basis" in needed:
            # At first the basis is constant, and what lies along it is dropped by the solve.
            basis = basis + point.solve_outside(zero(product - change @ basis if step else product))
            basis = point.normalised(basis) if step + 1 < order else basis
        change = zero(change + change.mT) / 2
    if order > 1:
        poison = spoilt_third(xp, change)
        basis, change = basis + poison, change + poison
    if not point.solution.full_rank:  # Null axes only stay orthogonal to the others.
        nulls = point.axes * (1 - point.live)
        basis = point.normalised(basis + nulls - zero(nulls @ basis.mT) @ basis)
        change = change * point.live * point.live.mT
    zeros = {"basis": zero(basis)}

    if "root" in needed:
        zeros["root"] = root_change(backend, sizes, change, order) * point.unit[..., None]
    if "growth" in needed and order > 1:
        zeros["growth"] = _growth(point, data, basis, change)
    if "leftover" in needed:
        left = zero(data.trace()) - xp.linalg.trace(change)[..., None]
        zeros["leftover"] = (_of_root(xp, point.leftover, left) * point.unit)[..., 0]

    # The components are the basis, turned so that H is diagonal but for ties.
    inverse_gaps = point.here(point.inverse_gaps(point.known_sizes))
    angles = change * inverse_gaps
    turn = identity + angles
    if order > 1:
        # The turned H, expanded. As a product it would cancel terms of 1 / gap², and lose digits.
        removed = xp.where(inverse_gaps != 0, change, 0.0)
        mixed = angles @ (change - removed / 2)
        change = change - removed + mixed + mixed.mT
        turn = turn + angles @ angles / 2 + change * inverse_gaps
    zeros["components"] = zero(turn @ basis)
    if "deviations" in needed:
        zeros["deviations"] = _of_root(xp, sizes, xp.linalg.diagonal(change)) * point.unit
    return zeros


def _growth(point: _Point, data: _LiveData, basis: Array, change: Array) -> Array:
    """Return the covariance that null axes gain, and in a last corner that of a null leftover."""
    backend, xp, within = point.backend, point.backend.xp, 0 * change
    if not point.solution.full_rank:
        nulls = basis * (1 - point.live)
        within = point.zero(data.apply(nulls, order=2) @ nulls.mT)
    left = point.zero(data.trace()) - xp.linalg.trace(change + within)[..., None]
    corner = xp.where(point.leftover > 0, 0.0, left)[..., None]
    return bordered(backend, within, corner)


def _of_root(xp: Namespace, size: Array, change: Array) -> Array:
    """Return how `size` moves with this change of its square; not at all if it is 0."""
    per_size = safe_inverse(xp, size)
    return size * (xp.sqrt(1 + change * per_size * per_size) - 1)
