"""The covariance and Gram solvers: the eigenpairs of ``Z.T @ Z`` or of ``Z @ Z.T``.

A cross product squares the condition number. Its eigenvalues tell whether that mattered, and only
then is more spent: wider products for float32 data, or `refined` for float64.
"""

from anypca._at_zero import safe_inverse, safe_root
from anypca._backends import Array, Backend, DType
from anypca._data.base import COLUMNS, ROWS
from anypca._solvers.certificate import is_live
from anypca._solvers.costs import KRYLOV_MARGIN, eigh_cost, formed, likely_count
from anypca._solvers.eigenpairs import Eigenpairs, Task, from_all
from anypca._solvers.lanczos import Lanczos, Ritz

#: Up to this size a decomposition is too cheap to be worth iterating.
_SMALL = 96


def covariance(task: Task) -> Eigenpairs:
    return _decomposed(task, ROWS)


def gram(task: Task) -> Eigenpairs:
    return _as_axes(task, _decomposed(task, COLUMNS))


def refined_covariance(task: Task) -> Eigenpairs:
    return _refined(task, ROWS)


def refined_gram(task: Task) -> Eigenpairs:
    return _as_axes(task, _refined(task, COLUMNS))


def _as_axes(task: Task, pairs: Eigenpairs) -> Eigenpairs:
    """Turn eigenvectors of the Gram matrix into axes, which checks their values on the data."""
    centred, backend, xp = task.centred, task.centred.backend, task.centred.backend.xp
    values, vectors, count = pairs.values, pairs.vectors, pairs.values.shape[-1]
    if pairs.others is not None:
        values = xp.concat([values, pairs.others[0]], axis=-1)
        vectors = xp.concat([vectors, pairs.others[1]], axis=-2)
    live = is_live(centred, values)
    inverse = safe_inverse(xp, safe_root(xp, xp.where(live, values, 0.0)))
    every = centred.combine(vectors * backend.cast(inverse, vectors.dtype)[..., None])
    axes, error = every[..., :count, :], pairs.error
    if centred.dtype != backend.wide:
        # Equal rows round alike, which the error of single entries does not show.
        measured = 2 * xp.abs(xp.sum(axes * axes, axis=-1) - 1) * pairs.values
        error = xp.maximum(error, xp.where(live[..., :count], measured, 0.0))
    others = pairs.others and (pairs.others[0], every[..., count:, :])
    # Rounding leaks large components into small ones; orthonormalising in order removes that.
    return pairs._replace(vectors=axes, error=error, others=others, is_orthonormal=False)


def _decomposed(task: Task, axis: int) -> Eigenpairs:
    centred, backend, xp = task.centred, task.centred.backend, task.centred.backend.xp
    earlier = task.start and task.start.formed
    matrix = earlier[0] if earlier else centred.cross(axis)
    dtype = backend.wide if task.wide else centred.source.dtype
    every, rows, residual = _leading(task, backend.cast(matrix, dtype), dtype)
    every, count = backend.cast(every, backend.wide), every.shape[-1]
    count, whole = min(count, task.wanted.among(xp, every)), count == matrix.shape[-1]
    task.wanted.refuse_past_limit(count)
    values, vectors, rest = every[..., :count], rows[..., :count, :], every[..., count:]
    diagonal, entry_error = xp.linalg.diagonal(matrix), centred.entry_error(axis)
    # An entry's rounding is relative to its own two columns, not to the whole matrix.
    reach = (vectors * vectors) @ backend.cast(diagonal, dtype)[..., None]
    return Eigenpairs(
        values,
        vectors,
        _total(backend, rest) if whole else _total(backend, diagonal) - _total(backend, values),
        _squares(backend, rest) if whole else _leftover_squares(backend, matrix, values, vectors),
        entry_error * backend.cast(reach[..., 0], backend.wide),
        entry_error * xp.sqrt(_squares(backend, diagonal)),
        backend.precision(dtype).eps,
        residual,
        others=(rest, rows[..., count:, :]) if task.complete else None,
        formed=(matrix, every, rows) if whole and task.wide else (matrix, None, None),
    )


def _total(backend: Backend, x: Array) -> Array:
    return backend.xp.sum(x, axis=-1, keepdims=True)


def _squares(backend: Backend, x: Array) -> Array:
    return backend.xp.sum(x * x, axis=-1, keepdims=True)


def _leading(task: Task, matrix: Array, dtype: DType) -> tuple[Array, Array, float | None]:
    """Return at least the wanted pairs: by iteration if few are wanted of many, else directly."""
    backend, source, wanted, size = (
        task.centred.backend,
        task.centred.source,
        task.wanted,
        matrix.shape[-1],
    )
    asked = size if task.complete or wanted.fraction is not None else wanted.at_most
    if size > _SMALL and not (task.complete or source.traced or source.stack):
        operator, count = (
            formed(size, dtype != backend.xp.float32, backend.costs),
            likely_count(wanted, size),
        )
        direct = eigh_cost(size, asked, operator.double, backend.costs)
        if KRYLOV_MARGIN * operator.krylov_cost(count, operator.best_block(count)) < direct:

            def apply(rows: Array) -> Array:
                return backend.product(matrix, rows.T).T  # This reads the matrix in memory order.

            lanczos = Lanczos(backend, apply, operator, dtype, task.options.seed, direct)
            ritz = lanczos.solve(wanted, source.promise.relative)
            if isinstance(ritz, Ritz):
                return ritz.values, ritz.vectors, ritz.residual
    return *backend.top_eigh(matrix, asked), None


def _leftover_squares(backend: Backend, matrix: Array, values: Array, vectors: Array) -> Array:
    def all_squares(x: Array) -> Array:
        return backend.xp.sum(backend.dots(x, x, -1), axis=-1, keepdims=True)

    kept = _squares(backend, values)
    squares = all_squares(matrix) - kept
    if backend.all(
        squares > 1e3 * backend.precision(vectors.dtype).eps * kept
    ):  # Three digits are left.
        return squares
    vectors = backend.cast(vectors, backend.wide)
    return all_squares(matrix - (vectors.mT * values[..., None, :]) @ vectors)


def _refined(task: Task, axis: int) -> Eigenpairs:
    """Project the data on the doubtful trailing vectors and solve again among them, repeatedly."""
    centred, start = task.centred, task.start
    backend, xp = centred.backend, centred.backend.xp
    assert start is not None
    assert start.formed is not None
    (matrix, values, vectors), promise = start.formed, centred.source.promise
    size, rank = matrix.shape[0], int(backend.total(centred.rank))
    if values is None or vectors is None:
        values, vectors = backend.top_eigh(matrix, size)
    sure = backend.all(promise.trusts_leftover(start.leftover, start.leftover_error + start.eps))
    # The margin keeps what the sure vectors leak into the others under the floor.
    error = max(256 * backend.precision(centred.dtype).eps, 2 * centred.entry_error(axis))
    largest, done = float(values[0]), 0
    while True:
        slack = promise.square_slack(values[done:], largest)
        done += max(1, int(xp.count_nonzero(error * values[done] <= slack)))
        if done >= (min(rank, task.wanted.among(xp, values)) if sure else rank):
            break
        doubtful = vectors[done:, :]
        finer, rotation = backend.top_eigh(centred.cross_within(doubtful, axis), size - done)
        values = xp.concat([values[:done], finer])
        vectors = xp.concat([vectors[:done, :], rotation @ doubtful])
    order = xp.argsort(-values)
    return from_all(task, xp.take(values, order), xp.take(vectors, order, axis=0))
