"""The randomized solver of Halko, Martinsson and Tropp (2011). Approximate: only on request."""

import numpy as np

from anypca._ledger import fetched
from anypca._solvers.eigenpairs import Eigenpairs, Task, of_iteration
from anypca._solvers.orthogonal import orthonormal
from anypca._solvers.products import Products, leftover_sums


def solve(task: Task) -> Eigenpairs:
    centred, options, products = task.centred, task.options, Products(task.centred)
    backend = centred.backend
    xp = centred.backend.xp
    sketch = options.sketch
    (n, d) = centred.source.shape
    count = task.wanted.at_most
    iterations = sketch.iterations
    if iterations is None:
        iterations = 7 if count < 0.1 * min(n, d) else 4
    shape = (min(count + sketch.oversamples, d), d)
    product = backend.random(np.random.default_rng(options.seed), shape, centred.dtype)
    for _ in range(iterations + 1):
        if sketch.orthogonalise:
            rows = orthonormal(backend, product)
        else:
            rows = product / xp.linalg.vector_norm(product, axis=1, keepdims=True)
        product = products.apply(rows)
    # Solving within the span makes each value the variance of its scores, and these uncorrelated.
    span = orthonormal(backend, product)
    values, axes, residuals = products.within(span)
    values, residuals = fetched(centred.ledger, values, xp.linalg.vector_norm(residuals, axis=1))
    judged, eps = products.judged(values[:count]), backend.precision(centred.dtype).eps
    # Values this small are the rounding of the products, not variance.
    values = centred.ledger.xp.where(values > 16 * eps * values[0], values, 0.0)
    leftover = (0.0, 0.0)
    if count < centred.ledger.total(centred.rank):
        leftover = leftover_sums(centred, products.apply, span, values, residuals, count, trace=1.0)
    return of_iteration(centred, values[:count], axes[:count, :], leftover, **judged)
