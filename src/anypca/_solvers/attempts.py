"""Makes a plan's attempts on one matrix, or on several at once, until one is certified."""

import numpy as np

from anypca._centring.measure import Request, measure
from anypca._centring.moments import MomentsSource
from anypca._centring.operator import Centred
from anypca._data.base import Source
from anypca._options import Options
from anypca._solvers import cross_product, em, krylov, proposal, randomized, svd
from anypca._solvers.certificate import Verdict, certify
from anypca._solvers.eigenpairs import Eigenpairs, Failure, Task
from anypca._solvers.plan import Attempt, Plan
from anypca._solvers.solution import Report, Solution, in_data_units

SOLVERS = {
    "covariance": cross_product.covariance,
    "gram": cross_product.gram,
    "krylov": krylov.krylov,
    "svd": svd.solve,
    "randomized": randomized.solve,
}
#: What a solver does when the widest products are still too coarse. It continues the last attempt.
REFINED = {
    "covariance": cross_product.refined_covariance,
    "gram": cross_product.refined_gram,
    "krylov": krylov.deflated_krylov,
}
PROPOSED = {"covariance": proposal.covariance, "gram": proposal.gram}


def attempt_all(source: Source, plan: Plan, options: Options, resumable: bool) -> Solution:
    """Return the solution. If `resumable`, it has the statistics where they hold the scatter."""
    backend, made = source.backend, plan.attempts[0]
    centred: Centred | None = None
    pairs: Eigenpairs | None = None
    verdict, stalled = Verdict.NULLS, ""
    coarse: set[str] = set()  # The solvers for which float32 products have proved too coarse.
    for attempt in plan.attempts:
        if (attempt.solver in coarse and not attempt.wide_products) or (
            stalled and attempt.iterates
        ):
            continue
        if centred is None or attempt.wide_products != made.wide_products:
            centred, pairs = None, None  # Frees the last matrix before the next is formed.
            centred = _centre(source, attempt, options, resumable)
        start, made = pairs if attempt.solver == made.solver else None, attempt
        if centred.overflows:
            continue
        settings = (attempt.wide_solver, plan.complete, start, plan.operator, plan.budget)
        solver = (REFINED if attempt.refined else PROPOSED if attempt.proposed else SOLVERS)[
            attempt.solver
        ]
        result = solver(Task(centred, plan.wanted, options, *settings))
        if isinstance(result, Failure):
            coarse, pairs = coarse | {attempt.solver} if result.too_coarse else coarse, None
            stalled = "" if result.too_coarse else result.reason or stalled
            continue
        pairs = result
        verdict = Verdict.NULLS if source.traced else certify(centred, pairs)
        if verdict in (Verdict.PASSED, Verdict.NULLS):
            break
        if verdict is Verdict.COARSE_PRODUCTS and not attempt.proposed:
            coarse.add(attempt.solver)
    if centred is None or pairs is None:
        raise np.linalg.LinAlgError(
            f"The Krylov solver stopped, as {stalled}. Pass a looser tol or another count."
        )
    reason = f"Krylov was tried first, but {stalled}" if stalled else plan.reason
    reason += "; tensor cores proposed the axes" * made.proposed
    solution = _finished(centred, pairs, plan, options, made.solver, reason, verdict)
    # A decomposition that had to be wide needs a wide derivative.
    steep = made.wide_solver and (made.wide_products or made != plan.attempts[0])
    kept = centred.statistics if resumable and centred.scatter is not None else None
    return solution._replace(dtype=backend.wide if steep else source.dtype, statistics=kept)


def _centre(source: Source, attempt: Attempt, options: Options, resumable: bool) -> Centred:
    dtype = source.backend.wide if attempt.wide_products else source.dtype
    gaps, summed = options.missing != "raise", isinstance(source, MomentsSource)
    # With gaps, a second pass is cheaper than the three products that one pass would need.
    scatter = attempt.solver == "covariance" and not (gaps or attempt.proposed)
    layout = source.facts.layout
    request = Request(dtype, scatter, gaps, options.scale or bool(layout and layout.weight))
    statistics = (
        source.summed(gaps) if isinstance(source, MomentsSource) else measure(source, request)
    )
    return Centred(
        source,
        statistics,
        options,
        dtype,
        resumable or summed,
        attempt.iterates or attempt.proposed,
    )


def _finished(
    centred: Centred,
    pairs: Eigenpairs,
    plan: Plan,
    options: Options,
    solver: str,
    reason: str,
    verdict: Verdict,
) -> Solution:
    """Estimate any missing cells, starting from these pairs, and leave the solver's units."""
    mean, converged, full_rank = centred.mean, True, verdict is Verdict.PASSED
    if options.missing == "em" and centred.statistics.present is not None:
        if centred.ledger.total(centred.rank):
            pairs, mean, converged = em.solve(centred, pairs, options)
            solver, reason = "em", f"cells are missing; {solver} gave the start"
        full_rank = False
    report = Report(solver, reason, centred.source.facts.passes.count, pairs.residual, converged)
    return in_data_units(centred, pairs, plan, mean, report, full_rank)
