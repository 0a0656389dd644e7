"""Block Lanczos with full reorthogonalisation and thick restarts. It sees only products."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anypca._backends import Array, Backend, DType
from anypca._ledger import fetched, holder_for, ledger_for, on
from anypca._solvers.costs import Operator, likely_count
from anypca._solvers.eigenpairs import Failure, Wanted
from anypca._solvers.evidence import Cycle, doubt, largest_tie, most_squares
from anypca._solvers.orthogonal import orthonormal, random_rows
from anypca._solvers.schedule import Schedule

MAX_STEPS = 2000
#: A basis up to this many numbers is kept whole, which converges sooner than restarting.
_ROOMY_BASIS = 2**24
#: Eigenvalues known to this relative error are enough to bound the count that a fraction needs.
_ROUGH = 0.05
_FIRST_COUNT = 64
#: With fewer start vectors than this beside the copies of a value, another copy could hide.
_LEAST_SPARE = 2
#: The random rows beside those of a warm start.
_WARM_SPARE = 6
#: The steps of a warm start, which must still gather its evidence, beside those of a cold one.
_WARM_SHARE = 0.7
#: The error, in units of the last place, up to which a basis counts as orthonormal.
_SKEW = 100


class Ritz(NamedTuple):
    """The leading eigenpairs, and what the run learnt of the others. Only rows are on a GPU."""

    values: Array
    vectors: Array
    residual: float
    #: The orthonormal rows that were searched, and all their Ritz values and residual norms.
    search: tuple[Array, Array, Array]
    #: The Ritz pairs that were not wanted, unless the run restarted.
    others: Cycle | None


class _State(NamedTuple):
    """What a test of convergence looks at. The last of the `cycles` is the present one."""

    cycles: list[Cycle]
    residuals: Array
    overlap: Array
    rounding: float


class Lanczos(NamedTuple):
    """The leading eigenpairs of a positive semidefinite operator."""

    backend: Backend
    apply: Callable[[Array], Array]
    operator: Operator
    dtype: DType
    seed: int
    #: The cost of the alternative. It gives up once finishing looks dearer.
    budget: float = math.inf
    #: The largest eigenvalue that was taken out of the operator. Products still round with it.
    removed: float = 0.0
    #: Tells whether the products are too coarse to be worth going on with.
    is_spoilt: Callable[[], bool] = bool
    #: Rows that join the random start. They count for nothing as evidence.
    warm: Array | None = None

    @property
    def ledger(self) -> Backend:
        return ledger_for(self.backend)

    def solve(self, wanted: Wanted, tol: float) -> Ritz | Failure:
        """Iterate until each residual is under `tol` times its eigenvalue, and none is missed."""
        size = self.operator.size
        block = min(self.operator.best_block(first_count(wanted, size)), size)
        if self.warm is not None:
            cold = self.operator.krylov_cost(wanted.at_most, block)
            block = self.warm.shape[0] + _WARM_SPARE
            steps = _WARM_SHARE * self.operator.steps(block, block)
            if (
                steps * block > size
                or steps * self.operator.step_cost(block, steps * block / 2) > cold
            ):
                return self._replace(warm=None).solve(wanted, tol)
        # A GPU is not waited for between tests. Rows that turn out dependent need that care.
        blind = self.backend.is_remote
        while True:
            result = self._iterate(wanted, tol, block, blind)
            if result is None:
                blind = False
            elif isinstance(result, int):
                if self.warm is not None:
                    return self._replace(warm=None).solve(wanted, tol)
                block = min(size, 4 * block, max(result, block) + 4)
            else:
                return result

    def _iterate(
        self, wanted: Wanted, tol: float, block: int, blind: bool
    ) -> Ritz | Failure | int | None:
        """Return the eigenpairs or, if the block is too narrow for their ties, only their count.

        If it is `blind` and the basis has gone wrong, return None.
        """
        backend, xp, size, dtype = self.backend, self.ledger.xp, self.operator.size, self.dtype
        rng = np.random.default_rng(self.seed)
        count = first_count(wanted, size)
        schedule = Schedule(self.operator, block, self.budget, 0 if wanted.fraction else count)
        basis, projected = backend.full((0, size), 0.0, dtype), backend.full((0, 0), 0.0, dtype)
        rows = random_rows(backend, rng, (block, size), dtype)
        if self.warm is not None:
            rows = backend.xp.concat([self.warm, rows[self.warm.shape[0] :, :]])
        rows = orthonormal(backend, rows, blind=blind and 2 * block < size)
        used = kept = 0
        earlier: list[Cycle] = []
        for _ in range(MAX_STEPS):
            start, used, room = used, used + rows.shape[0], _room(count, block, size)
            if used > basis.shape[0]:
                basis, projected = _grown(
                    backend, basis, projected, min(size, max(used, room + block))
                )
            basis = backend.written(basis, (slice(start, used), ...), rows)
            product, span = self.apply(rows), basis[:used, :]
            if self.is_spoilt():
                return Failure("its products were too coarse", too_coarse=True)
            along = backend.product(product, span.T)
            projected = backend.written(projected, (slice(start, used), slice(0, used)), along)
            projected = backend.written(projected, (slice(0, used), slice(start, used)), along.T)
            beyond = product - backend.product(along, span)

            restart = room <= used < size - block
            if schedule.is_due(used, count) or restart or used == size:
                found = self._decomposed(projected[:used, :used], span, beyond, blind)
                if found is None:
                    return None
                values, mix, overlap = found
                cycle = Cycle(values, mix[:, kept : min(kept + block, used)], mix[:, start:used])
                state = self._state([*earlier, cycle], overlap)
                count = self._count(state, wanted, used == size)
                error = 0.0 if used == size else math.inf
                if count < used < size:
                    error, spare = self._error(state, count, tol)
                    if spare < _LEAST_SPARE:
                        return count
                if error <= 1:
                    wanted.refuse_past_limit(wanted.among(xp, values))
                    sizes = xp.abs(values[:count]) + 1e3 * state.rounding
                    relative = float(xp.max(state.residuals[:count] / sizes))
                    vectors = backend.product(on(backend, mix[:count, :]), span)
                    search, others = (span, values, state.residuals), cycle.without_leading(count)
                    return Ritz(values[:count], vectors, relative, search, None if kept else others)
                if not schedule.record(error, used, count):
                    return Failure("the spectrum is too flat for it to finish sooner")
                restart = restart and _room(count, block, size) <= used
            if used + block > size:  # The last block is whatever is left of the space.
                beyond = backend.random(rng, (size - used, size), dtype)
            rows = orthonormal(backend, beyond, span, blind)
            if restart:
                earlier.append(
                    Cycle(
                        values, cycle.starts * 1, cycle.residuals @ on(self.ledger, beyond @ rows.T)
                    )
                )
                used = kept = count + max(block, (used - count) // 4)
                basis = _rotated(backend, basis, on(backend, mix[:kept, :]))
                diagonal = backend.eye(kept, dtype) * on(backend, values[:kept])
                projected = backend.written(projected, (slice(0, kept), slice(0, kept)), diagonal)
                del (
                    found,
                    mix,
                    cycle,
                    state,
                    diagonal,
                )  # Each is as large as the next decomposition.
        return Failure(f"it had not converged after {MAX_STEPS} steps")

    def _decomposed(
        self, projected: Array, span: Array, beyond: Array, blind: bool
    ) -> list[Array] | None:
        """Return the Ritz values, their rotation and the overlap of the rows `beyond` the span."""
        backend, xp, used = self.backend, self.backend.xp, span.shape[0]
        skew = None
        if blind:
            skew = xp.max(xp.abs(backend.product(span, span.T) - backend.eye(used, self.dtype)))
            projected = xp.where(xp.isfinite(projected), projected, 0.0)
        small = holder_for(backend, projected.shape, all_vectors=True) is not backend
        parts = [projected] if small else backend.top_eigh(projected, used)
        *parts, overlap, skew = fetched(self.ledger, *parts, beyond @ beyond.T, skew)
        if blind and not skew <= _SKEW * backend.precision(self.dtype).eps:
            return None
        return [*(self.ledger.top_eigh(parts[0], used) if small else parts), overlap]

    def _state(self, cycles: list[Cycle], overlap: Array) -> _State:
        xp, (values, _, ends) = self.ledger.xp, cycles[-1]
        residuals = xp.sqrt(xp.abs(xp.sum((ends @ overlap) * ends, axis=1)))
        eps, largest = self.backend.precision(self.dtype).eps, abs(float(values[0]))
        level = max(largest, (largest * self.removed) ** 0.5, 16 * eps * self.removed)
        rounding = eps * level or 1e-30
        return _State(cycles, residuals, overlap, rounding)

    def _error(self, state: _State, count: int, tol: float) -> tuple[float, int]:
        """Return a number under 1 if the first pairs are done, and the start vectors to spare."""
        backend, xp, (*earlier, cycle) = self.ledger, self.ledger.xp, state.cycles
        values, residuals = cycle.values[:count], state.residuals[:count]
        error = float(xp.max(residuals / (tol * xp.abs(values) + state.rounding)))
        spare = cycle.starts.shape[1] if self.warm is None else _WARM_SPARE
        if error > 1:
            return error, spare
        precision = self.backend.precision(self.dtype)
        margin, noise = max(tol, precision.relative), precision.absolute / precision.eps
        level = abs(float(values[-1])) * (1 + margin) + 2 * state.rounding
        spare -= largest_tie(backend, values, residuals, level, state.rounding)
        if spare < _LEAST_SPARE:
            return math.inf, spare
        # Copies of the last value could use up the start between them, so they must give evidence.
        above = int(xp.count_nonzero(values > level))
        found = count if above + 1 >= count else above
        cycles, size = [*earlier, cycle.without_leading(found)], self.operator.size
        return doubt(
            backend, cycles, state.overlap, level, noise * state.rounding, size, spare
        ), spare

    def _count(self, state: _State, wanted: Wanted, complete: bool) -> int:
        """Return the count wanted or, for a fraction not yet reached, an estimate of it."""
        backend, xp, values = self.ledger, self.ledger.xp, state.cycles[-1].values
        count, known = wanted.among(xp, values), values.shape[0]
        if wanted.fraction is None or complete:
            return min(count, known) if complete else count
        if count > known:
            estimate = wanted.fewest_after(backend, values[: max(1, known // 3)])
            count = max(count, min(estimate, 4 * known, wanted.at_most))
            if wanted.at_most > wanted.limit:
                self._refuse_if_proved(state, wanted)
        return min(count, wanted.limit)

    def _refuse_if_proved(self, state: _State, wanted: Wanted) -> None:
        """Refuse a fraction once the values known to be the leading ones put it past the limit."""
        backend, xp, values = self.ledger, self.ledger.xp, state.cycles[-1].values
        rough = backend.cast(state.residuals > _ROUGH * values, values.dtype)
        settled = int(xp.count_nonzero(xp.cumulative_sum(rough)[:-1] == 0))
        for count in {settled, settled // 2, settled // 8, min(settled, 1)} - {0}:
            error, spare = self._error(state, count, _ROUGH)
            if error > 1 or spare < _LEAST_SPARE:
                continue
            leading, rest = values[:count] * (1 + _ROUGH), math.inf
            if len(state.cycles) == 1:
                others = state.cycles[0].without_leading(count)
                rest = most_squares(backend, others, float(leading[-1]), self.operator.size)
            wanted.refuse_past_limit(wanted.fewest_after(backend, leading, rest))


def first_count(wanted: Wanted, size: int) -> int:
    """Return the count to set out for. No more memory than this is staked on a guess."""
    return (
        wanted.at_most if wanted.fraction is None else min(likely_count(wanted, size), _FIRST_COUNT)
    )


def _room(count: int, block: int, size: int) -> int:
    """Return the rows at which the basis is restarted."""
    roomy = min(12 * count + 24 * block, _ROOMY_BASIS // size)
    return min(size, max(2 * count + 6 * block, roomy))


def _grown(backend: Backend, basis: Array, projected: Array, capacity: int) -> tuple[Array, Array]:
    old = slice(0, basis.shape[0])
    larger = backend.xp.empty((capacity, basis.shape[1]), dtype=basis.dtype, device=backend.device)
    square = backend.full((capacity, capacity), 0.0, basis.dtype)
    return backend.written(larger, (old, ...), basis), backend.written(
        square, (old, old), projected
    )


def _rotated(backend: Backend, basis: Array, mix: Array) -> Array:
    """Replace the first rows by ``mix @ rows``, in panels so that no second basis is held."""
    (kept, used), size = mix.shape, basis.shape[1]
    step = max(1, backend.block_budget // (8 * kept))
    for first in range(0, size, step):
        panel = slice(first, min(first + step, size))
        basis = backend.written(
            basis, (slice(0, kept), panel), backend.product(mix, basis[:used, panel])
        )
    return basis
