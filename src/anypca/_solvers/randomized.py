"""The randomized solver of Halko, Martinsson and Tropp (2011). Approximate: only on request."""

import numpy as np

from anypca._options import Options
from anypca._solvers.krylov import leftover_squares
from anypca._solvers.orthogonal import orthonormal
from anypca._solvers.spectrum import Imprecise, Spectrum, Wanted
from anypca._sources.centred import Centred


def solve(z: Centred, wanted: Wanted, options: Options) -> Spectrum:
    be, xp, sketch = z.be, z.be.xp, options.sketch
    n, d = z.source.shape
    if wanted.fraction is not None:
        raise ValueError(
            "solver='randomized' needs a count of components; a fraction needs 'auto'."
        )
    iterations = sketch.iterations
    if iterations is None:
        iterations = 7 if wanted.most < 0.1 * min(n, d) else 4
    shape = (min(wanted.most + sketch.oversamples, d), d)
    rows = orthonormal(be, be.random(np.random.default_rng(options.seed), shape, z.dtype))
    product = first = z.apply(rows)
    for _ in range(iterations):
        if sketch.orthogonalise:
            rows = orthonormal(be, product)
        else:
            rows = product / xp.linalg.vector_norm(product, axis=1, keepdims=True)
        product = z.apply(rows)
    # With Y = Z @ rows.T and Q its orthonormal basis, Q.T @ Z is (Y.T @ Y)**-0.5 @ product. That
    # spares holding Q, which is as long as the data.
    rows, product = be.cast(rows, be.wide), be.cast(product, be.wide)
    sizes, mix = be.top_eigh(product @ rows.T, shape[0])
    rank = int(xp.count_nonzero(sizes > 16 * be.precision(z.dtype).eps * sizes[0]))
    if rank < wanted.most and z.dtype != be.wide:
        raise Imprecise
    values, axes = be.svd((mix[:rank, :] / xp.sqrt(sizes[:rank, None])) @ product)
    count = min(rank, wanted.most)
    values, axes = values[:count] ** 2, axes[:count, :]
    leftover = 1 - float(xp.sum(values)) if count == wanted.most < z.max_rank else 0.0
    return Spectrum(values, axes, leftover, leftover_squares(z, be.cast(first, be.wide), axes))
