"""The covariance and Gram solvers: the eigenpairs of ``Z.T @ Z`` or of ``Z @ Z.T``.

A cross product squares the condition number. The eigenvalues tell whether that mattered, and only
then is more spent: wider products for float32 data, a second look at the small end for float64.
"""

from anypca._backends import Array, Backend, DType
from anypca._options import Options
from anypca._accuracy import Precision
from anypca._solvers.costs import eigh_cost, formed
from anypca._solvers.lanczos import Lanczos
from anypca._solvers.orthogonal import orthonormal
from anypca._solvers.plan import KRYLOV_MARGIN, likely_count
from anypca._solvers.eigenpairs import Imprecise, Spectrum, Stalled, Wanted
from anypca._data.base import COLUMNS, ROWS
from anypca._centring.operator import Centred

#: Up to this size a decomposition is too cheap to be worth narrowing or iterating.
_SMALL = 48


def covariance(z: Centred, wanted: Wanted, options: Options) -> Spectrum:
    return _solve(z, wanted, options.seed, ROWS)


def gram(z: Centred, wanted: Wanted, options: Options) -> Spectrum:
    found = _solve(z, wanted, options.seed, COLUMNS)
    be, xp, values, promise = z.be, z.be.xp, found.values, z.source.promise
    rank = int(xp.count_nonzero(values > promise.floor**2 * values[0]))
    axes = z.combine(found.axes[:rank, :] / xp.sqrt(values[:rank, None]))
    if z.dtype != be.wide and not agree(be, promise, values[:rank], axes):
        raise Imprecise
    # Rounding leaks large components into small ones; orthonormalising in order removes that.
    return found._replace(axes=orthonormal(be, axes))


def agree(be: Backend, promise: Precision, values: Array, images: Array) -> bool:
    """Tell whether eigenvalues of a cross product hold for the data itself.

    `images` are the eigenvectors times the data, over their singular values, so each should have
    length 1. Equal rows or columns round alike, which the error of single entries does not show.
    """
    error = be.xp.abs(be.xp.sum(images * images, axis=-1) - 1) * values
    return be.all(2 * error <= promise.square_slack(values, values[..., :1]))


def _solve(z: Centred, wanted: Wanted, seed: int, axis: int) -> Spectrum:
    be, xp, promise = z.be, z.be.xp, z.source.promise
    matrix = z.cross(axis)
    diagonal = xp.linalg.diagonal(matrix)
    trace, entry_error = be.total(diagonal), z.entry_error(axis)
    trace_error = entry_error * float(diagonal @ diagonal) ** 0.5
    narrow = z.source.dtype != be.wide and matrix.shape[0] > _SMALL and not z.is_steep
    # Wide products of most components were chosen because the last ones may be small.
    narrow &= z.dtype != be.wide or wanted.fraction is not None or 2 * wanted.most < matrix.shape[0]
    for dtype in (z.source.dtype, be.wide) if narrow else (be.wide,):
        values, vectors, residual = _leading(be, matrix, dtype, wanted, promise.relative, seed)
        count, largest, eps = values.shape[0], float(values[0]), be.precision(dtype).eps
        leftover = trace - be.total(values) if count < z.max_rank else 0.0
        slack = promise.square_slack(values, largest)
        # An entry's rounding is relative to its own two columns, not to the whole matrix.
        product_error = entry_error * ((vectors * vectors) @ be.cast(diagonal, dtype))
        sure = count >= z.max_rank or promise.trusts_leftover(leftover, max(eps, trace_error))
        wanted.refuse_past_limit(count)
        if sure and be.all(product_error + 2 * eps * largest <= slack):
            break
        if z.dtype != be.wide and not (sure and be.all(product_error <= slack)):
            raise Imprecise
    else:
        if z.source.has_rows:
            if count < matrix.shape[0]:
                values, vectors = be.top_eigh(matrix, matrix.shape[0])
            return _refined(z, values, vectors, wanted, axis, whole=not sure)
    squares = _leftover_squares(be, matrix, values, vectors) if leftover else 0.0
    return Spectrum(values, vectors, leftover, squares, residual)


def _leading(
    be: Backend, matrix: Array, dtype: DType, wanted: Wanted, tol: float, seed: int
) -> tuple[Array, Array, float | None]:
    """Return the wanted eigenpairs: by iteration if few are wanted of many, else directly."""
    size, matrix = matrix.shape[0], be.cast(matrix, dtype)

    def apply(rows: Array) -> Array:
        return be.product(matrix, rows.T).T  # This way round, the matrix is read in memory order.

    asked = wanted.most if wanted.fraction is None else size
    if size > 2 * _SMALL:
        operator, count = formed(size, dtype != be.xp.float32, be.costs), likely_count(wanted, size)
        direct = eigh_cost(size, asked, operator.double, be.costs)
        if KRYLOV_MARGIN * operator.krylov_cost(count, operator.best_block(count)) < direct:
            try:
                found = Lanczos(be, apply, operator, dtype, seed, direct).solve(wanted, tol)
                return be.cast(found.values, be.wide), found.vectors, found.residual
            except Stalled:
                pass
    values, vectors = be.top_eigh(matrix, asked)
    values = be.cast(values, be.wide)
    count = wanted.among(be.xp, values)
    return values[:count], vectors[:count, :], None


def _leftover_squares(be: Backend, matrix: Array, values: Array, vectors: Array) -> float:
    kept = float(values @ values)
    squares = be.total(be.column_squares(matrix)) - kept
    if squares > 1e3 * be.precision(vectors.dtype).eps * kept:
        return squares
    vectors = be.cast(vectors, be.wide)
    return be.total(be.column_squares(matrix - (vectors.T * values) @ vectors))


def _refined(
    z: Centred, values: Array, vectors: Array, wanted: Wanted, axis: int, whole: bool
) -> Spectrum:
    """Project the data on the doubtful trailing vectors and solve again among them, repeatedly."""
    be, xp, promise, size = z.be, z.be.xp, z.source.promise, vectors.shape[0]
    # The margin keeps what the sure vectors leak into the others under the floor.
    error = max(256 * be.precision(z.dtype).eps, 2 * z.entry_error(axis))
    largest, done = float(values[0]), 0
    while True:
        slack = promise.square_slack(values[done:], largest)
        done += max(1, int(xp.count_nonzero(error * values[done] <= slack)))
        if done >= (z.max_rank if whole else wanted.among(xp, values)):
            break
        doubtful = vectors[done:, :]
        finer, rotation = be.top_eigh(z.cross(axis, doubtful), size - done)
        values = xp.concat([values[:done], finer])
        vectors = xp.concat([vectors[:done, :], rotation @ doubtful])
    order = xp.argsort(-values)
    return from_all(z, xp.take(values, order), xp.take(vectors, order, axis=0), wanted)


def from_all(z: Centred, values: Array, vectors: Array, wanted: Wanted) -> Spectrum:
    """Return the wanted part of a complete decomposition."""
    count = wanted.among(z.be.xp, values)
    wanted.refuse_past_limit(count)
    others = values[count : z.max_rank]
    return Spectrum(
        values[:count], vectors[:count, :], float(z.be.xp.sum(others)), float(others @ others)
    )
