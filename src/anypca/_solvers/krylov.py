"""The Krylov solver: few components of large data, from passes over it alone."""

from anypca._backends import Array
from anypca._options import Options
from anypca._solvers.costs import Operator
from anypca._solvers.lanczos import Lanczos
from anypca._solvers.orthogonal import orthonormal, without
from anypca._solvers.spectrum import Imprecise, Spectrum, Wanted
from anypca._sources.centred import Centred


def solve(
    z: Centred, wanted: Wanted, options: Options, operator: Operator, budget: float
) -> Spectrum:
    be, xp, promise = z.be, z.be.xp, z.source.promise
    eps = be.precision(z.dtype).eps
    tol = promise.relative if options.tol is None else options.tol
    lanczos = Lanczos(be, z.apply, operator, z.dtype, options.seed, budget)
    values, axes, residual, probe = lanczos.solve(wanted, tol)
    count, largest = values.shape[0], float(values[0])
    leftover = 1 - float(xp.sum(be.cast(values, be.wide))) if count < z.max_rank else 0.0
    resolved = 3 * eps * largest <= promise.square_slack(float(values[-1]), largest)
    if not (resolved and (count >= z.max_rank or promise.trusts_leftover(leftover, eps))):
        if z.dtype != be.wide:
            raise Imprecise
        values, axes = _by_deflation(z, lanczos._replace(budget=4 * budget), count)
        start = without(probe[0], axes)
        probe = (start, z.apply(start))
        if leftover < 1e3 * eps:
            leftover = float(xp.sum(without(probe[1], axes) * start)) * _probe_weight(start)
    return Spectrum(values, axes, leftover, leftover_squares(z, probe[1], axes), residual)


def _probe_weight(block: Array) -> float:
    """Return what turns a sum over random orthonormal rows into an estimate of a trace."""
    return float(block.shape[1] / block.shape[0])


def leftover_squares(z: Centred, product: Array, axes: Array) -> float:
    """Estimate the sum of the other squared eigenvalues, from the product with a random block."""
    return float(z.be.xp.sum(without(product, axes) ** 2)) * _probe_weight(product)


def _by_deflation(z: Centred, lanczos: Lanczos, count: int) -> tuple[Array, Array]:
    """Resolve a steep spectrum: set the sure components aside, and solve again without them."""
    be, xp, promise = z.be, z.be.xp, z.source.promise
    eps = be.precision(z.dtype).eps
    values, axes = be.full((0,), 0.0, z.dtype), be.full((0, z.source.shape[1]), 0.0, z.dtype)

    def deflated(rows: Array) -> Array:
        return without(z.apply(without(rows, axes)), axes)

    while values.shape[0] < count:
        found = lanczos._replace(apply=deflated).solve(Wanted(count - values.shape[0]), tol=0.0)
        level = abs(float(found.values[0]))
        largest = float(values[0]) if values.shape[0] else level
        # The second half of a product still meets the large components, and rounds with them.
        error = eps * (64 * level + 4 * (level * largest) ** 0.5)
        sure = max(1, int(xp.count_nonzero(error <= promise.square_slack(found.values, largest))))
        values = xp.concat([values, found.values[:sure]])
        axes = xp.concat([axes, orthonormal(be, found.vectors[:sure, :], axes)])
    order = xp.argsort(-values)
    return xp.take(values, order), xp.take(axes, order, axis=0)
