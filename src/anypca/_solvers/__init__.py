"""From a source to a solution: plan, then make the attempts on each piece of a stack."""

import math
from typing import Any

from anypca._data.base import Source
from anypca._data.faults import BadCell
from anypca._ledger import host_guard
from anypca._options import Options
from anypca._solvers.attempts import attempt_all
from anypca._solvers.plan import Plan, plan_for
from anypca._solvers.solution import Solution, joined

#: A stack is shared among threads from so many small calls' worth of arithmetic on.
_WORTH_THREADS = 20
#: The bytes that the copies and square matrices of a piece take for each of its cells.
_COPIES_BYTES = 16


def solve(source: Source, options: Options, derivatives: Any, resumable: bool) -> Solution:
    """Decompose the data. `derivatives` is the backend that will attach them, if any."""
    plan = plan_for(source, options, derivatives)
    if source.traced:
        return attempt_all(source, plan, options, resumable)
    with host_guard(source.backend):
        if source.stack:
            return _solve_stack(source, plan, options)
        return attempt_all(source, plan, options, resumable)


def _solve_stack(source: Source, plan: Plan, options: Options) -> Solution:
    backend, matrices = source.backend, math.prod(source.stack)
    # Each matrix needs its own number of steps. Direct solvers take as many as the memory allows.
    pieces = (
        backend.threads.workers()
        if source.cells * min(source.shape) > _WORTH_THREADS * backend.costs.call
        else 1
    )
    pieces *= max(1, math.ceil(_COPIES_BYTES * source.cells / backend.block_budget))
    step = 1 if plan.attempts[0].iterates else max(1, -(-matrices // pieces))
    spans = [slice(at, min(at + step, matrices)) for at in range(0, max(1, matrices), step)]
    parts = backend.threads.map(lambda span: _solve_piece(source, span, plan, options), spans)
    return joined(backend, parts, source.stack)


def _solve_piece(source: Source, span: slice, plan: Plan, options: Options) -> Solution:
    piece = source.matrices(span)
    try:
        return attempt_all(piece, plan.for_stack() if piece.stack else plan, options, False)
    except BadCell as error:
        if piece.stack:  # One matrix at a time, to name the one at fault.
            for at in range(span.start, span.stop):
                _solve_piece(source, slice(at, at + 1), plan, options)
        raise BadCell(f"In matrix {span.start} of the stack: {error}") from None
