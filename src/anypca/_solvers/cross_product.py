"""The covariance and Gram solvers: the eigenpairs of ``Z.T @ Z`` or of ``Z @ Z.T``.

A cross product squares the condition number. Its eigenvalues tell whether that mattered, and only
then is more spent: wider products for float32 data, or `refined` for float64.
"""

import math

from anypca._at_zero import safe_inverse, safe_root
from anypca._backends import Array, Backend, backend_of
from anypca._data.base import COLUMNS, ROWS
from anypca._ledger import beside, fetched, if_small, on
from anypca._solvers import subspace
from anypca._solvers.certificate import is_live
from anypca._solvers.costs import KRYLOV_MARGIN, eigh_cost, formed, likely_count, subspace_cost
from anypca._solvers.eigenpairs import Eigenpairs, Task, from_all, sum_of, sum_of_squares
from anypca._solvers.lanczos import Lanczos, Ritz

#: Up to this size a decomposition is too cheap to be worth iterating.
_SMALL = 96


def covariance(task: Task) -> Eigenpairs:
    return _formed(task, ROWS)


def gram(task: Task) -> Eigenpairs:
    return as_axes(task, _formed(task, COLUMNS))


def refined_covariance(task: Task) -> Eigenpairs:
    return _refined(task, ROWS)


def refined_gram(task: Task) -> Eigenpairs:
    return as_axes(task, _refined(task, COLUMNS))


def as_axes(task: Task, pairs: Eigenpairs) -> Eigenpairs:
    """Turn eigenvectors of the Gram matrix into axes, which checks their values on the data."""
    centred, ledger, xp = task.centred, task.centred.ledger, task.centred.ledger.xp
    values, vectors, count = pairs.values, pairs.vectors, pairs.values.shape[-1]
    holder = backend_of(vectors)
    if pairs.others is not None:
        values = xp.concat([values, pairs.others[0]], axis=-1)
        vectors = holder.xp.concat([vectors, pairs.others[1]], axis=-2)
    live = is_live(centred, values)
    inverse = on(holder, safe_inverse(xp, safe_root(xp, xp.where(live, values, 0.0))))
    every = centred.combine(vectors * holder.cast(inverse, vectors.dtype)[..., None])
    axes, error = if_small(every[..., :count, :]), pairs.error
    if centred.dtype != centred.backend.wide:
        # Equal rows round alike, which the error of single entries does not show.
        holder = backend_of(axes)
        lengths = on(ledger, holder.xp.sum(axes * axes, axis=-1, dtype=holder.wide))
        measured = 2 * xp.abs(lengths - 1) * pairs.values
        error = xp.maximum(error, xp.where(live[..., :count], measured, 0.0))
    others = pairs.others and (pairs.others[0], every[..., count:, :])
    # Rounding leaks large components into small ones; orthonormalising in order removes that.
    return pairs._replace(vectors=axes, error=error, others=others, is_orthonormal=False)


def _formed(task: Task, axis: int) -> Eigenpairs:
    earlier = task.start and task.start.formed
    matrix = earlier[0] if earlier else task.centred.cross(axis)
    return decomposed(task, matrix, axis, task.centred.entry_error(axis))


def decomposed(task: Task, matrix: Array, axis: int, entry_error: float) -> Eigenpairs:
    """Return the wanted eigenpairs of a matrix whose entries have this relative error."""
    ledger, xp, matrix = task.centred.ledger, task.centred.ledger.xp, if_small(matrix)
    holder = backend_of(matrix)
    dtype = holder.wide if task.wide else holder.xp.float32
    every, rows, residual = _leading(task, holder, holder.cast(matrix, dtype), axis)
    whole = every.shape[-1] == matrix.shape[-1]
    count = min(every.shape[-1], task.wanted.among(backend_of(every).xp, every))
    task.wanted.refuse_past_limit(count)
    vectors, diagonal = rows[..., :count, :], holder.xp.linalg.diagonal(matrix)
    # An entry's rounding is relative to its own two columns, not to the whole matrix.
    reach = (vectors * vectors) @ holder.cast(diagonal, dtype)[..., None]
    all_squares = None if whole else _all_squares(matrix)
    every, reach, diagonal, all_squares = fetched(ledger, every, reach, diagonal, all_squares)
    every = ledger.cast(every, ledger.wide)
    values, rest, eps = every[..., :count], every[..., count:], holder.precision(dtype).eps
    if whole:
        leftover, squares = sum_of(ledger, rest), sum_of_squares(ledger, rest)
    else:
        leftover, kept = (
            sum_of(ledger, diagonal) - sum_of(ledger, values),
            sum_of_squares(ledger, values),
        )
        squares = all_squares - kept
        if not ledger.all(squares > 1e3 * eps * kept):  # Under three digits are left.
            wide = holder.cast(vectors, holder.wide)
            found = (wide.mT * on(holder, values)[..., None, :]) @ wide
            squares = on(ledger, _all_squares(matrix - found))
    return Eigenpairs(
        values,
        vectors,
        leftover,
        squares,
        entry_error * ledger.cast(reach[..., 0], ledger.wide),
        entry_error * xp.sqrt(sum_of_squares(ledger, diagonal)),
        eps,
        residual,
        others=(rest, rows[..., count:, :]) if task.complete else None,
        formed=(matrix, every, rows) if whole and task.wide else (matrix, None, None),
    )


def _all_squares(matrix: Array) -> Array:
    backend = backend_of(matrix)
    return sum_of(backend, backend.dots(matrix, matrix, -1))


def _leading(
    task: Task, backend: Backend, matrix: Array, axis: int
) -> tuple[Array, Array, float | None]:
    """Return at least the wanted pairs: by iteration if few are wanted of many, else directly."""
    source, wanted, size, costs = task.centred.source, task.wanted, matrix.shape[-1], backend.costs
    asked = size if task.complete or wanted.fraction is not None else wanted.at_most
    if task.complete or source.traced or (size <= _SMALL and not source.stack):
        return *backend.top_eigh(matrix, asked), None
    matrices, double = math.prod(source.stack), matrix.dtype != backend.xp.float32
    direct = eigh_cost(size, size if source.stack else asked, double, costs, matrices)
    # Lanczos needs fewer products, and subspace iteration far fewer calls.
    start = task.warm_rows(backend, matrix.dtype) if axis == ROWS and not source.stack else None
    if source.stack or (backend.is_remote and wanted.fraction is None):
        if subspace_cost(size, asked, double, costs, matrices) < direct:
            return subspace.leading(backend, matrix, asked, source.promise.relative, start)
        return *backend.top_eigh(matrix, asked), None
    operator, count = formed(size, double, costs), likely_count(wanted, size)
    if KRYLOV_MARGIN * operator.krylov_cost(count, operator.best_block(count)) < direct:

        def apply(rows: Array) -> Array:
            return backend.product(matrix, rows.T).T  # This reads the matrix in memory order.

        lanczos = Lanczos(backend, apply, operator, matrix.dtype, task.options.seed, direct)
        ritz = lanczos._replace(warm=start).solve(wanted, source.promise.relative)
        if isinstance(ritz, Ritz):
            return ritz.values, ritz.vectors, ritz.residual
    return *backend.top_eigh(matrix, asked), None


def _refined(task: Task, axis: int) -> Eigenpairs:
    """Project the data on the doubtful trailing vectors and solve again among them, repeatedly."""
    centred, start = task.centred, task.start
    assert start is not None
    assert start.formed is not None
    (matrix, values, vectors), promise = start.formed, centred.source.promise
    backend, ledger, xp = backend_of(matrix), centred.ledger, backend_of(matrix).xp
    size, rank, values = matrix.shape[0], int(ledger.total(centred.rank)), on(backend, values)
    if values is None or vectors is None:
        values, vectors = backend.top_eigh(matrix, size)
    sure = ledger.all(promise.trusts_leftover(start.leftover, start.leftover_error + start.eps))
    # The margin keeps what the sure vectors leak into the others under the floor.
    error = max(256 * centred.backend.precision(centred.dtype).eps, 2 * centred.entry_error(axis))
    largest, done = float(values[0]), 0
    while True:
        slack = promise.square_slack(values[done:], largest)
        done += max(1, int(xp.count_nonzero(error * values[done] <= slack)))
        if done >= (min(rank, task.wanted.among(xp, values)) if sure else rank):
            break
        doubtful = vectors[done:, :]
        within = beside(matrix, centred.cross_within(doubtful, axis))
        finer, rotation = backend.top_eigh(within, size - done)
        values = xp.concat([values[:done], finer])
        vectors = xp.concat([vectors[:done, :], rotation @ doubtful])
    order = xp.argsort(-values)
    return from_all(task, xp.take(values, order), xp.take(vectors, order, axis=0))
