"""The Krylov solver: few components of large data, from passes over it alone."""

from anypca._backends import Array, backend_of
from anypca._ledger import ledger_for, on
from anypca._solvers.cross_product import as_axes
from anypca._solvers.eigenpairs import Eigenpairs, Failure, Task, Wanted, of_iteration
from anypca._solvers.lanczos import Lanczos, Ritz
from anypca._solvers.orthogonal import orthonormal, without
from anypca._solvers.products import Products, leftover_sums

#: From this multiple of the last kept value on, the rest is sampled to 0.5% of the limit of Q.
_WIDELY_SPREAD = 200


def krylov(task: Task) -> Eigenpairs | Failure:
    centred, backend = task.centred, task.centred.backend
    by_gram = task.operator.size < centred.source.shape[1]
    products = Products(centred, by_gram)
    tol = centred.source.promise.relative if task.options.tol is None else task.options.tol
    rank = int(centred.ledger.total(centred.rank))
    settings = (task.operator, centred.dtype, task.options.seed, task.budget)
    lanczos = Lanczos(backend, products.apply, *settings, is_spoilt=products.is_spoilt)
    lanczos = lanczos._replace(warm=None if by_gram else task.warm_rows(backend, centred.dtype))
    ritz = lanczos.solve(task.wanted._replace(at_most=max(1, min(task.wanted.at_most, rank))), tol)
    if isinstance(ritz, Failure):
        return ritz
    judged = products.judged(ritz.values)
    leftover = _leftover(products, ritz) if ritz.values.shape[0] < rank else (0.0, 0.0)
    pairs = of_iteration(
        centred, ritz.values, ritz.vectors, leftover, residual=ritz.residual, **judged
    )
    return as_axes(task, pairs) if by_gram else pairs


def _leftover(products: Products, ritz: Ritz) -> tuple[float, float]:
    """Return the sums of the other eigenvalues and of their squares."""
    centred, backend, others = products.centred, backend_of(ritz.values), ritz.others
    total = 1 - backend.total(backend.cast(ritz.values, backend.wide))
    if others is None or total < _WIDELY_SPREAD * float(ritz.values[-1]):
        return leftover_sums(centred, products.apply, *ritz.search, ritz.values.shape[0], 1.0)
    # The start block has sampled so many values well enough, which spares a pass.
    shares = backend.dots(others.starts, others.starts, -1) * others.values
    return total, total * backend.total(shares * others.values) / (backend.total(shares) or 1.0)


def deflated_krylov(task: Task) -> Eigenpairs | Failure:
    """Resolve a steep spectrum: set the sure components aside, and solve again without them."""
    centred, start = task.centred, task.start
    backend, ledger = centred.backend, ledger_for(centred.backend)
    xp = ledger.xp
    assert start is not None
    promise = centred.source.promise
    eps = backend.precision(backend.wide).eps
    count = start.values.shape[0]
    values = ledger.full((0,), 0.0, ledger.wide)
    axes = backend.full((0, centred.source.shape[1]), 0.0, backend.wide)

    def deflated(rows: Array) -> Array:
        return without(centred.apply(without(rows, axes))[0], axes)

    operator = task.operator._replace(size=axes.shape[1])
    lanczos = Lanczos(backend, deflated, operator, backend.wide, task.options.seed, 4 * task.budget)
    while values.shape[0] < count:
        ritz = lanczos.solve(Wanted(count - values.shape[0]), tol=0.0)
        if isinstance(ritz, Failure):
            return ritz
        level = abs(float(ritz.values[0]))
        largest = float(values[0]) if values.shape[0] else level
        # The second half of a product still meets the large components, and rounds with them.
        error = eps * (64 * level + 4 * (level * largest) ** 0.5)
        sure = max(1, int(xp.count_nonzero(error <= promise.square_slack(ritz.values, largest))))
        values, lanczos = xp.concat([values, ritz.values[:sure]]), lanczos._replace(removed=largest)
        axes = backend.xp.concat([axes, orthonormal(backend, ritz.vectors[:sure, :], axes)])
        del ritz  # It holds a whole basis.
    order = xp.argsort(-values)
    values, axes = xp.take(values, order), backend.xp.take(axes, on(backend, order), axis=0)
    leftover = (0.0, 0.0)
    if count < centred.ledger.total(centred.rank):
        # What is left may be lost in the rounding of the total. Then it is measured by itself.
        left, rest = 1 - ledger.total(values), lanczos.solve(Wanted(1), tol=1e-3)
        if isinstance(rest, Failure):
            return rest
        trace = left if left > 1e3 * eps else None
        leftover = leftover_sums(centred, deflated, *rest.search, 0, trace)
    return of_iteration(centred, values, axes, leftover, residual=start.residual)
