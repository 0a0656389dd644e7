"""From a source to a solution: plan, solve, and spend more if that was not enough."""

import math
import warnings

import numpy as np

from anypca._backends import DType
from anypca._options import Options
from anypca._solvers import cross_product, em, krylov, randomized, svd
from anypca._solvers.orthogonal import null_directions, orthonormal
from anypca._solvers.plan import Plan, Problem, most_components, plan
from anypca._solvers.solution import Report, Solution, count_to_find, is_above_floor
from anypca._solvers.eigenpairs import Imprecise, Spectrum, Stalled, Wanted
from anypca._data.base import Source
from anypca._centring.operator import Centred
from anypca._data.weights import is_extreme, refuse_too_few

SOLVERS = {
    "covariance": cross_product.covariance,
    "gram": cross_product.gram,
    "svd": svd.solve,
    "randomized": randomized.solve,
}


def solve(source: Source, options: Options) -> Solution:
    be, (rows, width) = source.be, source.shape
    refuse_too_few(source.count)
    most = count_to_find(options, source.count, width)
    if options.missing == "em":
        _refuse_impossible_em(options, min(source.count.rows - 1, width))
    cells = rows * width if source.nonzeros is None else source.nonzeros
    # Batches cannot be read by columns, so their rows being few is no help.
    limit = most_components(rows if source.has_columns else width, width, cells)
    wanted = Wanted(max(1, min(most, rows)), source.promise.beyond(options.fraction), limit)
    double = source.dtype != be.xp.float32
    facts = (source.has_rows, source.has_columns, source.fetch_cost, be.costs)
    problem = Problem(rows, width, wanted, source.nonzeros, double, *facts)
    chosen = plan(problem, options.solver)
    dtype = _first_dtype(source, chosen.solver, wanted, options)
    z = Centred(source, options, dtype, scatter=chosen.solver == "covariance")
    while True:
        try:
            spectrum = _run(z, problem, chosen, options)
            break
        except Imprecise:
            z = Centred(source, options, be.wide, scatter=chosen.solver == "covariance")
            z.is_steep = True
        except Stalled as why:
            if chosen.fallback is None:
                raise np.linalg.LinAlgError(
                    f"The Krylov solver stopped, as {why}. Pass a looser tol or another count."
                ) from None
            chosen = Plan(chosen.fallback, f"Krylov was tried first, but {why}")
            if source.nonzeros is not None:
                z = Centred(source, options, be.wide, scatter=chosen.solver == "covariance")
    if options.missing == "em" and z.found.present is not None and z.max_rank:
        spectrum = em.solve(z, spectrum, options)
        chosen = Plan("em", f"cells are missing; {chosen.solver} gave the start")
    count = most if options.fraction is None else spectrum.values.shape[0]
    return _in_data_units(z, spectrum, count, chosen)


def _first_dtype(source: Source, solver: str, wanted: Wanted, options: Options) -> DType:
    """Return float32 only where it is likely to be both enough and faster."""
    be, (rows, width) = source.be, source.shape
    direct = solver in ("covariance", "gram")
    trivial = direct and rows * width * min(rows, width) < 30 * be.costs.call
    # The last singular values of a nearly square matrix are small, whatever the data.
    to_the_end = wanted.fraction is None and wanted.most > 0.8 * max(rows, width)
    careful = (
        to_the_end or source.prefers_wide or is_extreme(source.count) or not be.float32_is_exact
    )
    careful = careful or solver == "svd" or options.missing == "em"
    return (
        be.wide if trivial or careful or (direct and source.nonzeros is not None) else source.dtype
    )


def _run(z: Centred, problem: Problem, chosen: Plan, options: Options) -> Spectrum:
    if not z.max_rank:  # Every column is constant.
        return Spectrum(
            z.be.full((1,), 0.0, z.dtype), z.be.full((1, problem.width), 0.0, z.dtype), 0, 0
        )
    wanted = problem.wanted._replace(most=min(problem.wanted.most, z.max_rank))
    if chosen.solver == "krylov":
        return krylov.solve(z, wanted, options, problem.operator, chosen.budget)
    return SOLVERS[chosen.solver](z, wanted, options)


def _in_data_units(z: Centred, found: Spectrum, count: int, chosen: Plan) -> Solution:
    """Set null components to 0, give them axes, and undo the normalisation."""
    be, xp, floor, width = z.be, z.be.xp, z.source.promise.floor, z.source.shape[1]
    values, largest = found.values, float(found.values[0])
    rank = int(xp.count_nonzero(values > floor**2 * largest))
    leftover, squares = found.leftover, found.leftover_squares
    if not count:  # One component was found all the same, to know the spread of the rest.
        rank, leftover, squares = 0, leftover + largest, squares + largest**2
    deviations = xp.sqrt(be.cast(values[:rank], be.wide)) * z.gain
    axes = found.axes[:rank, :]
    if rank < count:
        nulls = orthonormal(be, null_directions(be, rank, count, width, axes.dtype), axes)
        axes, leftover = xp.concat([axes, nulls]), 0.0
        deviations = xp.concat([deviations, be.full((count - rank,), 0.0, be.wide)])
    others = max(1, z.max_rank - count)
    leftover = leftover if is_above_floor(leftover, largest, floor, others) else 0.0
    dof = min(max(leftover**2 / squares, 1.0), others) if squares > 0 else 1.0
    mean = z.mean
    if found.mean_shift is not None:
        mean = mean + found.mean_shift * (1.0 if z.found.unit is None else z.found.unit)
    if not found.converged:
        warnings.warn(
            f"missing='em' did not converge in {em.MAX_ITERATIONS} iterations (last change "
            f"{found.residual:.1e}). Ask for fewer components, drop nearly empty columns or "
            "raise tol.",
            RuntimeWarning,
            stacklevel=5,
        )
    report = Report(chosen.solver, chosen.reason, z.source.passes, found.residual, found.converged)
    rest, spread = be.full((), math.sqrt(leftover) * z.gain, be.wide), be.full((), dof, be.wide)
    size = (z.count.n_samples, z.count.dof)
    return Solution(axes, deviations, rest, spread, mean, z.std, *size, report)


def _refuse_impossible_em(options: Options, most: int) -> None:
    if not (isinstance(options.n_components, int) and 0 < options.n_components < most):
        raise ValueError(
            f"missing='em' needs n_components as a count from 1 to {most - 1}, so that some "
            f"variance is left for the noise; got {options.n_components!r}. Or use missing='mean'."
        )
    if not options.center:
        raise ValueError("missing='em' estimates the means, so it needs center=True.")
