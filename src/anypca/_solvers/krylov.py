"""The Krylov solver: few components of large data, from passes over it alone."""

from anypca._backends import Array
from anypca._options import Options
from anypca._solvers.costs import Operator
from anypca._solvers.lanczos import Lanczos, Ritz
from anypca._solvers.orthogonal import orthonormal, without
from anypca._solvers.products import Products, leftover_sums
from anypca._solvers.eigenpairs import Imprecise, Spectrum, Wanted
from anypca._centring.operator import Centred

#: From this multiple of the last kept value on, the rest is sampled to 0.5% of the limit of Q.
_WIDELY_SPREAD = 200


def solve(
    z: Centred, wanted: Wanted, options: Options, operator: Operator, budget: float
) -> Spectrum:
    products = Products(z)
    tol = z.source.promise.relative if options.tol is None else options.tol
    lanczos = Lanczos(z.be, products.apply, operator, z.dtype, options.seed, budget)
    found = lanczos.solve(wanted, tol)
    count, residual = found.values.shape[0], found.residual
    if products.resolve(found.values):
        leftover = _leftover(products, found) if count < z.max_rank else (0.0, 0.0)
        return Spectrum(found.values, found.vectors, *leftover, residual)
    if z.dtype != z.be.wide:
        raise Imprecise
    del found
    return _by_deflation(products, lanczos._replace(budget=4 * budget), count, residual)


def _leftover(products: Products, found: Ritz) -> tuple[float, float]:
    """Return the sums of the other eigenvalues and of their squares."""
    z, be, others = products.z, products.z.be, found.others
    total = 1 - be.total(be.cast(found.values, be.wide))
    if others is None or total < _WIDELY_SPREAD * float(found.values[-1]):
        return leftover_sums(z, products.apply, *found.search, found.values.shape[0], trace=1.0)
    # The start block has sampled so many values well enough, which spares a pass.
    shares = be.row_squares(others.starts) * others.values
    return total, total * be.total(shares * others.values) / (be.total(shares) or 1.0)


def _by_deflation(products: Products, lanczos: Lanczos, count: int, residual: float) -> Spectrum:
    """Resolve a steep spectrum: set the sure components aside, and solve again without them."""
    z = products.z
    be, xp, promise = z.be, z.be.xp, z.source.promise
    eps = be.precision(z.dtype).eps
    values, axes = be.full((0,), 0.0, z.dtype), be.full((0, z.source.shape[1]), 0.0, z.dtype)

    def deflated(rows: Array) -> Array:
        return without(products.apply(without(rows, axes)), axes)

    lanczos = lanczos._replace(apply=deflated)
    while values.shape[0] < count:
        found_values, found_vectors = lanczos.solve(Wanted(count - values.shape[0]), tol=0.0)[:2]
        level = abs(float(found_values[0]))
        largest = float(values[0]) if values.shape[0] else level
        # The second half of a product still meets the large components, and rounds with them.
        error = eps * (64 * level + 4 * (level * largest) ** 0.5)
        sure = max(1, int(xp.count_nonzero(error <= promise.square_slack(found_values, largest))))
        values = xp.concat([values, found_values[:sure]])
        lanczos = lanczos._replace(removed=largest)
        axes = xp.concat([axes, orthonormal(be, found_vectors[:sure, :], axes)])
    order = xp.argsort(-values)
    values, axes = xp.take(values, order), xp.take(axes, order, axis=0)
    if count >= z.max_rank:
        return Spectrum(values, axes, 0.0, 0.0, residual)
    # What is left may be lost in the rounding of the total. Then it is measured by itself.
    left, rest = 1 - be.total(values), lanczos.solve(Wanted(1), tol=1e-3)
    leftover = leftover_sums(z, deflated, *rest.search, 0, left if left > 1e3 * eps else None)
    return Spectrum(values, axes, *leftover, residual)
