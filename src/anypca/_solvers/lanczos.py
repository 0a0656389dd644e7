"""Block Lanczos with full reorthogonalisation and thick restarts. It sees only products."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anypca._backends import Array, Backend, DType
from anypca._solvers.costs import Operator, eigh_cost
from anypca._solvers.orthogonal import orthonormal
from anypca._solvers.plan import likely_count
from anypca._solvers.spectrum import Stalled, Wanted

MAX_STEPS = 2000
#: A basis up to this many numbers is kept whole, which converges sooner than restarting.
_ROOMY_BASIS = 2**24


class Ritz(NamedTuple):
    """Converged eigenpairs, and the first random block with its product."""

    values: Array
    vectors: Array
    residual: float
    probe: tuple[Array, Array]


class Lanczos(NamedTuple):
    """The leading eigenpairs of a positive semidefinite operator."""

    be: Backend
    apply: Callable[[Array], Array]
    operator: Operator
    dtype: DType
    seed: int
    #: The cost of the alternative. `Stalled` is raised once finishing looks dearer.
    budget: float = math.inf

    def solve(self, wanted: Wanted, tol: float) -> Ritz:
        """Iterate until each residual is under `tol` times its eigenvalue, or at rounding level."""
        xp, size = self.be.xp, self.operator.size
        block = min(self.operator.best_block(likely_count(wanted, size)), size)
        tie = 10 * max(tol * tol, self.be.precision(self.dtype).relative)
        while True:
            found = self._iterate(wanted, tol, block)
            values, count = found.values, found.values.shape[0]
            if count <= block:
                return found
            # A block finds only as many copies of an eigenvalue as it has vectors.
            first, last = values[: count - block + 1], values[block - 1 :]
            above_rounding = last > 16 * self.be.precision(self.dtype).eps * values[0]
            if not bool(xp.any((first - last <= tie * first) & above_rounding)):
                return found
            block = min(count, 4 * block)

    def _iterate(self, wanted: Wanted, tol: float, block: int) -> Ritz:
        be, xp, size, dtype = self.be, self.be.xp, self.operator.size, self.dtype
        rng = np.random.default_rng(self.seed)
        count = likely_count(wanted, size)
        schedule = _Schedule(
            self.operator, block, self.budget, count if wanted.fraction is None else 0
        )
        basis, projected = be.full((0, size), 0.0, dtype), be.full((0, 0), 0.0, dtype)
        rows, used, probe = orthonormal(be, be.random(rng, (block, size), dtype)), 0, None
        for _ in range(MAX_STEPS):
            start, used = used, used + rows.shape[0]
            room = min(
                size, max(3 * count + 4 * block, min(12 * count + 24 * block, _ROOMY_BASIS // size))
            )
            if used > basis.shape[0]:
                basis, projected = _grown(be, basis, projected, min(size, max(used, room + block)))
            basis = be.written(basis, (slice(start, used), ...), rows)
            product, span = self.apply(rows), basis[:used, :]
            probe = probe or (rows, product)
            along = be.product(product, span.T)
            projected = be.written(projected, (slice(start, used), slice(0, used)), along)
            projected = be.written(projected, (slice(0, used), slice(start, used)), along.T)
            beyond = product - be.product(along, span)

            restart = room <= used < size - block
            if schedule.is_due(used, count) or restart or used == size:
                keep = min(used, count + max(block, count // 2)) if restart else min(used, count)
                values, mix = be.top_eigh(
                    projected[:used, :used], used if wanted.fraction else keep
                )
                count = _count_needed(be, wanted, values, used == size)
                error = math.inf
                if count <= used:
                    ends = mix[:count, start:used]
                    residuals = xp.sqrt(xp.abs(xp.sum((ends @ (beyond @ beyond.T)) * ends, axis=1)))
                    floor = be.precision(dtype).eps * abs(float(values[0])) or 1e-30
                    error = float(xp.max(residuals / (tol * xp.abs(values[:count]) + floor)))
                    if error <= 1 or used == size:
                        relative = float(xp.max(residuals / (xp.abs(values[:count]) + 1e3 * floor)))
                        return Ritz(
                            values[:count], be.product(mix[:count, :], span), relative, probe
                        )
                schedule.record(error, used, count)
                restart = restart and count <= keep
            if used + block > size:  # The last block is whatever is left of the space.
                beyond = be.random(rng, (size - used, size), dtype)
            rows = orthonormal(be, beyond, span)
            if restart:
                basis = be.written(basis, (slice(0, keep), ...), be.product(mix[:keep, :], span))
                diagonal = be.eye(keep, dtype) * values[:keep]
                projected, used = (
                    be.written(projected, (slice(0, keep), slice(0, keep)), diagonal),
                    keep,
                )
        raise Stalled(f"it had not converged after {MAX_STEPS} steps")


def _grown(be: Backend, basis: Array, projected: Array, capacity: int) -> tuple[Array, Array]:
    old = slice(0, basis.shape[0])
    larger = be.xp.empty((capacity, basis.shape[1]), dtype=basis.dtype, device=be.device)
    square = be.full((capacity, capacity), 0.0, basis.dtype)
    return be.written(larger, (old, ...), basis), be.written(square, (old, old), projected)


def _count_needed(be: Backend, wanted: Wanted, values: Array, complete: bool) -> int:
    """Return the count wanted or, for a fraction not yet reached, an estimate of it."""
    count, found = wanted.among(be.xp, values), values.shape[0]
    if wanted.fraction is None or count <= found or complete:
        return min(count, found) if complete else count
    settled = max(1, found // 3)
    short = wanted.fraction - float(be.xp.sum(values[:settled]))
    estimate = settled + short / max(float(values[settled - 1]), 1e-30)
    return max(count, int(min(estimate, wanted.most)))


class _Schedule:
    """Decides when convergence is worth testing, and when to give up."""

    def __init__(self, operator: Operator, block: int, budget: float, count: int) -> None:
        self.operator, self.block, self.budget = operator, block, budget
        self.step, self.spent = 0, 0.0
        self.last: tuple[int, float] | None = None
        self.next_check = self._wait(0.6 * operator.steps(count, block), 3 * count + block, count)

    def _wait(self, steps: float, used: int, count: int) -> float:
        """Return the steps until the next test: up to `steps`, if tests are dear beside them."""
        operator = self.operator
        check = eigh_cost(used, count, operator.double, operator.costs) + 30 * operator.costs.call
        return min(steps, 24 * check / operator.step_cost(self.block, used))

    def is_due(self, used: int, count: int) -> bool:
        self.step += 1
        self.spent += self.operator.step_cost(self.block, used)
        return self.step >= self.next_check and (used > count or self.step % 4 == 0)

    def record(self, error: float, used: int, count: int) -> None:
        operator, block = self.operator, self.block
        expected = operator.steps(count, block)
        left = max(1.0, expected - self.step)
        if math.isfinite(error):
            left = min(left, math.log(error) / 1.5) if self.step < expected else math.log(error)
            if self.last and self.step > 0.6 * expected:
                # Convergence speeds up, so the rate so far overstates what is left.
                rate = (math.log(self.last[1]) - math.log(error)) / (self.step - self.last[0])
                left = math.log(error) / (1.3 * max(rate, 0.08))
            self.last = (self.step, error)
        to_finish = left * operator.step_cost(block, used)
        if count > used:
            to_finish = max(to_finish, operator.krylov_cost(count, block) - self.spent)
        if to_finish > self.budget or self.spent > 1.5 * self.budget:
            raise Stalled("the spectrum is too flat for it to finish sooner")
        self.next_check = self.step + self._wait(min(left, 0.5 * self.step + 1), used, count)
