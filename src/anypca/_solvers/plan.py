"""Which solver to use, and why: a pure function of the problem's size."""

import functools
import math
from typing import NamedTuple

from anypca._backends import Costs
from anypca._centring.moments import MAX_SQUARE
from anypca._solvers.costs import Operator, leading_cost
from anypca._solvers.eigenpairs import Wanted

#: The most numbers in the components, unless the data itself has more: 8 GB in float64.
MAX_RESULT = 2**30
#: Flat spectra take Krylov longer than estimated, so it has to win by this factor.
KRYLOV_MARGIN = 1.25
_FIRST_COUNT = 64


class Problem(NamedTuple):
    """All that the choice depends on."""

    rows: int
    width: int
    wanted: Wanted
    nonzeros: int | None
    double: bool
    has_rows: bool
    has_columns: bool
    fetch_cost: float
    costs: Costs

    @property
    def cells(self) -> int:
        return self.rows * self.width if self.nonzeros is None else self.nonzeros

    @property
    def operator(self) -> Operator:
        """The scatter matrix, applied by a pass over the data."""
        dense = self.nonzeros is None
        per_cell, per_vector = (0.55 * self.costs.stream, 3.2) if dense else (300, 26)
        per_pass = self.cells * (per_cell * (1 + self.double) + self.fetch_cost)
        return Operator(self.width, per_pass, self.cells * per_vector, self.double, self.costs)

    @property
    def reading_cost(self) -> float:
        """Estimate a pass that centres each block."""
        centring = self.cells * 0.8 * self.costs.stream * (1 + self.double)
        return self.operator.per_pass + centring + 35 * self.costs.call

    def direct_cost(self, size: int, length: int, passes: int) -> float:
        """Estimate a `size` x `size` cross product over `length` lines, and its decomposition."""
        product = float(length) * size**2 * (1 + self.double)
        if self.nonzeros is not None:
            product = min(2.0 * length * size**2, 3000.0 * self.nonzeros**2 / length)
        count = self.wanted.most if self.wanted.fraction is None else max(1, size // 4)
        reading = passes * self.reading_cost + 8 * self.costs.stream * size**2
        return product + reading + leading_cost(size, min(count, size), self.double, self.costs)


class Plan(NamedTuple):
    """A solver, and the direct one that takes over if it stalls."""

    solver: str
    reason: str
    fallback: str | None = None
    #: The work after which an iteration should hand over.
    budget: float = math.inf


def likely_count(wanted: Wanted, size: int) -> int:
    """Guess how many components a fraction will need; the first Krylov steps correct it."""
    return wanted.most if wanted.fraction is None else max(1, int(size**wanted.fraction / 8))


def first_count(wanted: Wanted, size: int) -> int:
    """Return the count that an iteration sets out for. No memory is staked on a guess."""
    return wanted.most if wanted.fraction is None else min(likely_count(wanted, size), _FIRST_COUNT)


def most_components(rows: int, width: int, cells: int) -> int:
    """Return the limit on the count, for data with so many stored `cells`."""
    most = max(MAX_RESULT, cells) // width
    return most if min(rows, width) <= MAX_SQUARE else min(most, MAX_SQUARE // 4)


@functools.lru_cache(maxsize=256)
def plan(problem: Problem, asked: str) -> Plan:
    """Return the solver that was `asked` for, or the cheapest; refuse what cannot be done."""
    n, d, wanted = problem.rows, problem.width, problem.wanted
    costs = {}
    if d <= MAX_SQUARE:
        costs["covariance"] = problem.direct_cost(d, n, passes=1)
    if n <= MAX_SQUARE and problem.has_columns:
        costs["gram"] = problem.direct_cost(n, d, passes=3)
    direct = min(costs, key=costs.__getitem__, default=None)
    count = likely_count(wanted, min(n, d))
    _refuse_impossible(problem, asked, list(costs))
    if asked != "auto":
        return Plan(asked, "it was asked for by name", direct)
    if not problem.has_rows:
        return Plan("covariance", "moments hold the scatter matrix already")
    operator = problem.operator
    krylov = problem.reading_cost + operator.krylov_cost(count, operator.best_block(count))
    if direct is None:
        return Plan("krylov", f"a direct solver would need a square matrix over {MAX_SQUARE} wide")
    solver = "krylov" if KRYLOV_MARGIN * krylov < costs[direct] else direct
    listed = ", ".join(f"{name} {cost:.1e}" for name, cost in {**costs, "krylov": krylov}.items())
    reason = f"the least work expected for {n} x {d} (operations: {listed})"
    return Plan(solver, reason, direct, costs[direct])


def _refuse_impossible(problem: Problem, asked: str, direct: list[str]) -> None:
    n, d, wanted = problem.rows, problem.width, problem.wanted
    if (asked == "svd" and not problem.has_rows) or (asked == "gram" and not problem.has_columns):
        raise ValueError(
            f"solver={asked!r} does not work on moments or batches; use solver='auto'."
        )
    too_square = asked in ("covariance", "gram") and asked not in direct
    if too_square or (asked == "svd" and min(n, d) * d > max(MAX_SQUARE**2, problem.cells)):
        raise ValueError(
            f"solver={asked!r} on {n} x {d} data needs a matrix above the limit of "
            f"{MAX_SQUARE} x {MAX_SQUARE} numbers. Use solver='auto' with a count of components."
        )
    if wanted.fraction is None and wanted.most > wanted.limit:
        raise ValueError(
            f"{wanted.most} components of {n} x {d} data are above the limit "
            f"({wanted.limit} for this shape). Ask for fewer."
        )
