"""The randomized solver of Halko, Martinsson and Tropp (2011). Approximate: only on request."""

import numpy as np

from anypca._options import Options
from anypca._solvers.orthogonal import orthonormal
from anypca._solvers.products import Products, leftover_sums
from anypca._solvers.eigenpairs import Imprecise, Spectrum, Wanted
from anypca._centring.operator import Centred


def solve(z: Centred, wanted: Wanted, options: Options) -> Spectrum:
    be, xp, sketch, products = z.be, z.be.xp, options.sketch, Products(z)
    (n, d), count = z.source.shape, wanted.most
    if wanted.fraction is not None:
        raise ValueError(
            "solver='randomized' needs a count of components; a fraction needs 'auto'."
        )
    iterations = sketch.iterations
    if iterations is None:
        iterations = 7 if count < 0.1 * min(n, d) else 4
    shape = (min(count + sketch.oversamples, d), d)
    product = be.random(np.random.default_rng(options.seed), shape, z.dtype)
    for _ in range(iterations + 1):
        if sketch.orthogonalise:
            rows = orthonormal(be, product)
        else:
            rows = product / xp.linalg.vector_norm(product, axis=1, keepdims=True)
        product = products.apply(rows)
    # Solving within the span makes each value the variance of its scores, and these uncorrelated.
    span = orthonormal(be, product)
    product = products.apply(span)
    values, mix = be.top_eigh(be.cast(product, be.wide) @ be.cast(span, be.wide).T, shape[0])
    if z.dtype != be.wide and not products.resolve(values[:count]):
        raise Imprecise
    mix = be.cast(mix, z.dtype)
    axes = mix @ span
    residuals = xp.linalg.vector_norm(
        mix @ product - be.cast(values, z.dtype)[:, None] * axes, axis=1
    )
    # Values this small are the rounding of the products, not variance.
    values = xp.where(values > 16 * be.precision(z.dtype).eps * values[0], values, 0.0)
    leftover = (0.0, 0.0)
    if count < z.max_rank:
        leftover = leftover_sums(z, products.apply, span, values, residuals, count, trace=1.0)
    return Spectrum(values[:count], axes[:count, :], *leftover)
