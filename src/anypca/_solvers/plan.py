"""Which solvers to try, in which precision, and why: a pure function of the problem's size."""

import functools
import math
from typing import NamedTuple

from anypca._backends import Backend, Costs
from anypca._data.base import Source
from anypca._data.weights import is_extreme, refuse_too_few
from anypca._options import MAX_SQUARE, Options
from anypca._solvers import costs
from anypca._solvers.costs import KRYLOV_MARGIN, Operator, likely_count
from anypca._solvers.eigenpairs import Wanted

#: The most numbers in the components, unless the data itself has more: 8 GB in float64.
MAX_RESULT = 2**30
#: Whole weights add null components as repeated rows would, but only up to this many in all.
_MAX_PADDED = 1024
#: Up to this size a decomposition is too cheap to be worth narrowing.
_SMALL_MATRIX = 48
#: Past this share of the longer side, the last singular values are small whatever the data.
_NEARLY_ALL = 0.8
#: Up to this ratio of the sides they mostly are past that share of the shorter one. A failed
#: decomposition then costs far more than float32 could save, unless float64 is slow.
_SQUARISH = 4
#: A copy of so many sparse cells for each column is the size of a modest Krylov basis.
_BASIS_CELLS = 100


class Attempt(NamedTuple):
    """A solver, and whether its products and its own arithmetic are in the widest float."""

    solver: str
    wide_products: bool = True
    wide_solver: bool = True
    refined: bool = False
    #: Whether the axes come from a float16 product, and only their check from those products.
    proposed: bool = False

    @property
    def iterates(self) -> bool:
        return self.solver in ("krylov", "randomized")


class Plan(NamedTuple):
    """Attempts, cheapest first. The last is taken as it is."""

    attempts: tuple[Attempt, ...]
    reason: str
    wanted: Wanted
    #: The components of the model, or None where the data decides.
    n_components: int | None
    differentiated: bool
    #: Whether direct solvers find all eigenpairs, from which a derivative follows at once.
    complete: bool
    operator: Operator
    #: The work after which an iteration should hand over.
    budget: float

    def for_stack(self) -> "Plan":
        """Refinement differs from matrix to matrix, so several at once take an SVD in its place."""
        attempts = (Attempt("svd") if each.refined else each for each in self.attempts)
        return self._replace(attempts=tuple(attempts))


class Problem(NamedTuple):
    """All that the plan depends on."""

    rows: int
    width: int
    matrices: int
    wanted: Wanted
    n_components: int | None
    nonzeros: int | None
    double: bool
    #: Whether the device has a wider float than the model's, and whether to start in it.
    can_widen: bool
    start_wide: bool
    has_rows: bool
    has_columns: bool
    traced: bool
    differentiated: bool
    may_iterate: bool
    fetches: int
    multiplies_sparse: bool
    costs: Costs

    @property
    def can_narrow(self) -> bool:
        return self.can_widen and not self.start_wide

    @property
    def iterated_size(self) -> int:
        """The side that Krylov works on: the rows, where a basis would dwarf the stored cells."""
        is_light = self.nonzeros is not None and self.nonzeros < _BASIS_CELLS * self.width
        by_gram = is_light and not self.fetches and 2 * self.rows < self.width
        return self.rows if by_gram else self.width

    @property
    def cells(self) -> int:
        return self.rows * self.width if self.nonzeros is None else self.nonzeros


def plan_for(source: Source, options: Options, derivatives: Backend | None) -> Plan:
    """Refuse what cannot be done, and plan the rest."""
    backend, (rows, width), traced = source.backend, source.shape, source.traced
    refuse_too_few(source.count)
    _refuse_options(source, options, derivatives is not None)
    at_most = options.count(source.count.n_samples, width)
    if not isinstance(options.n_components, int):
        at_most = min(at_most, max(source.count.rows, _MAX_PADDED))
    cells = rows * width if source.nonzeros is None else source.nonzeros
    # Batches cannot be read by columns, so their rows being few is no help.
    limit = most_components(rows if source.has_columns else width, width, cells)
    start_wide = traced or source.prefers_wide or options.missing == "em"
    problem = Problem(
        rows,
        width,
        math.prod(source.stack),
        Wanted(max(1, min(at_most, rows)), source.promise.beyond(options.fraction), limit),
        at_most if options.fraction is None else None,
        source.nonzeros,
        source.dtype != backend.xp.float32,
        source.dtype != backend.wide,
        start_wide or is_extreme(source.count) or not backend.float32_is_exact,
        source.has_rows,
        source.has_columns,
        traced,
        derivatives is not None,
        not traced and (derivatives is None or derivatives.calls_back),
        source.fetches,
        source.nonzeros is not None and backend.sparse.dense_product_fill > 0,
        backend.costs,
    )
    return (_plan if traced else _cached_plan)(problem, options.solver)


def most_components(rows: int, width: int, cells: int) -> int:
    """Return the limit on the count, for data with so many stored `cells`."""
    at_most = max(MAX_RESULT, cells) // width
    return at_most if min(rows, width) <= MAX_SQUARE else min(at_most, MAX_SQUARE // 4)


def _plan(problem: Problem, asked: str) -> Plan:
    n, d, wanted = problem.rows, problem.width, problem.wanted
    possible = ["covariance"] * (d <= MAX_SQUARE) + ["gram"] * (
        n <= MAX_SQUARE and problem.has_columns
    )
    _refuse_impossible(problem, asked, possible)
    operator = costs.through_data(problem)
    solver, reason, budget = asked, "it was asked for by name", math.inf
    if problem.may_iterate:
        work = {name: costs.direct(problem, name) for name in possible}
        direct = min(work, key=work.__getitem__, default=None)
        if asked == "auto":
            solver, reason, budget = _cheapest(problem, work, direct)
    else:
        direct = "gram" if n < d else "covariance"
        if asked in ("auto", "krylov", "randomized"):
            solver, reason = direct, "traced code cannot iterate, so it takes a direct solver"
    attempts = _attempts(problem, solver if problem.matrices else "svd")
    if solver == "krylov" and direct is not None:
        others = _attempts(problem, direct)
        # A formed matrix resolves a steeper spectrum in float32 than Krylov's products do.
        narrow, wide = Attempt(direct, wide_products=False), problem._replace(double=True)
        dear = problem.costs.double > 2 and work[direct] < costs.krylov(wide, wanted.at_most)
        if dear and asked == "auto" and narrow in others:
            attempts.insert(1, others.pop(others.index(narrow)))
        attempts += others
    if problem.traced:  # No verdict can be read, so this must be an attempt that cannot fail.
        attempts = [Attempt(solver if problem.can_widen else "svd")]
    complete = problem.differentiated and not (problem.matrices > 1 and attempts[0].iterates)
    sizes = (wanted, problem.n_components, problem.differentiated, complete)
    return Plan(tuple(attempts), reason, *sizes, operator, budget)


_cached_plan = functools.lru_cache(maxsize=256)(_plan)


def _cheapest(
    problem: Problem, work: dict[str, float], direct: str | None
) -> tuple[str, str, float]:
    if not problem.has_rows:
        return "covariance", "moments hold the scatter matrix already", math.inf
    if direct is None:
        return (
            "krylov",
            f"a direct solver would need a square matrix over {MAX_SQUARE} wide",
            math.inf,
        )
    krylov = costs.krylov(problem, likely_count(problem.wanted, min(problem.rows, problem.width)))
    listed = ", ".join(f"{name} {cost:.1e}" for name, cost in {**work, "krylov": krylov}.items())
    reason = f"the least work expected for {problem.rows} x {problem.width} (operations: {listed})"
    return "krylov" if KRYLOV_MARGIN * krylov < work[direct] else direct, reason, work[direct]


def _attempts(problem: Problem, solver: str) -> list[Attempt]:
    """Choose the precisions: float32 first only where it is likely to be enough, and faster."""
    n, d, wanted = problem.rows, problem.width, problem.wanted
    direct, counted = solver in ("covariance", "gram"), wanted.fraction is None
    narrow = problem.can_narrow and solver != "svd"
    squarish = max(n, d) < _SQUARISH * min(n, d) and problem.costs.double <= 2
    narrow = narrow and not (
        counted and wanted.at_most > _NEARLY_ALL * (min(n, d) if squarish else max(n, d))
    )
    if direct:
        size, arithmetic = n if solver == "gram" else d, problem.matrices * n * d * min(n, d)
        worth_it = arithmetic >= problem.costs.trivial and problem.nonzeros is None
        narrow = narrow and worth_it
        # Wide products of most components were chosen because the last ones may be small.
        narrow_solver = problem.can_widen and size > _SMALL_MATRIX
        narrow_solver = narrow_solver and (narrow or not counted or 2 * wanted.at_most < size)
        proposes = narrow and costs.saved_by_proposal(problem, solver) > 0
        attempts = [Attempt(solver, False, False, proposed=True)] * proposes
        attempts += [Attempt(solver, not narrow, False)] * narrow_solver
        attempts += [Attempt(solver, False)] * narrow
    else:
        attempts = [Attempt(solver, False, False)] * narrow
    refines = (direct and problem.has_rows) or solver == "krylov"
    return [*attempts, Attempt(solver), *[Attempt(solver, refined=True)] * refines]


def _refuse_options(source: Source, options: Options, differentiated: bool) -> None:
    wanted, (_, width) = options.n_components, source.shape
    if options.start is not None and options.start.shape[1] != width:
        raise ValueError(
            f"init has {options.start.shape[1]} features, but the data has {width}. Pass a model "
            "of the same columns, or none."
        )
    if wanted == "mle" and source.count.n_samples < width:
        raise ValueError(
            "n_components='mle' is only supported if n_samples >= n_features; "
            "n_components='threshold' works on wide data."
        )
    if options.missing == "em":
        at_most = min(source.count.rows - 1, width)
        if differentiated or source.stack or source.traced:
            raise ValueError(
                "missing='em' works on one matrix, without gradients or tracing. Detach the input, "
                "fit a stack one matrix at a time, or use missing='mean'."
            )
        if not (isinstance(wanted, int) and 0 < wanted < at_most):
            raise ValueError(
                f"missing='em' needs n_components as a count from 1 to {at_most - 1}, so that some "
                f"variance is left for the noise; got {wanted!r}. Or use missing='mean'."
            )
        if not options.center:
            raise ValueError("missing='em' estimates the means, so it needs center=True.")
    if not options.fixed_count and (source.traced or source.stack):
        raise ValueError(
            f"n_components={wanted!r} depends on the data, but a stack or a traced "
            "function needs one fixed count. Pass a whole number."
        )
    if options.solver == "randomized" and options.fraction is not None:
        raise ValueError(
            "solver='randomized' needs a count of components; a fraction needs 'auto'."
        )


def refuse_without_rows(solver: str) -> None:
    if solver in ("svd", "gram"):
        raise ValueError(
            f"solver={solver!r} does not work on moments or batches; use solver='auto'."
        )


def _refuse_impossible(problem: Problem, asked: str, direct: list[str]) -> None:
    n, d, wanted = problem.rows, problem.width, problem.wanted
    if not problem.has_rows or (asked == "gram" and not problem.has_columns):
        refuse_without_rows(asked)
    too_square = asked in ("covariance", "gram") and asked not in direct
    if too_square or (asked == "svd" and min(n, d) * d > max(MAX_SQUARE**2, problem.cells)):
        raise ValueError(
            f"solver={asked!r} on {n} x {d} data needs a matrix above the limit of "
            f"{MAX_SQUARE} x {MAX_SQUARE} numbers. Use solver='auto' with a count of components."
        )
    if wanted.fraction is None and wanted.at_most > wanted.limit:
        raise ValueError(
            f"{wanted.at_most} components of {n} x {d} data are above the limit "
            f"({wanted.limit} for this shape). Ask for fewer."
        )
