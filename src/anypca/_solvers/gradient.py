"""The one derivative rule: first-order perturbation of the leading eigenpairs.

The decomposition is made on constants. What is added to it here is exactly 0 in value but has the
right first derivative, so it serves any autodiff, and its vectorising and compiling too.
"""

from anypca._backends import Array, Backend
from anypca._precision import Precision
from anypca._sources.whole import safe_inverse


def perturbations(
    be: Backend, z: Array, values: Array, vectors: Array, count: int, promise: Precision
) -> tuple[Array, Array]:
    """Return the changes of the first `count` eigenvalues and eigenvectors of ``z.T @ z``.

    `values` are the singular values of z, null ones at 0, and `vectors` its right vectors as rows.
    Only gaps from a kept value are divided by. Two values that agree within the promise count as
    tied, and their vectors do not turn towards each other; null vectors do not turn at all.
    """
    xp = be.xp
    vectors, kept = be.cast(vectors, z.dtype), values[..., :count, None]
    axes, others = vectors[..., :count, :], values[..., None, :]
    product = (axes @ z.mT) @ z
    change = be.first_order_only(product - be.detach(product))

    apart = xp.abs(kept - others) > promise.slack(kept, values[..., :1, None])
    gaps = xp.where(apart & (kept > 0), (kept - others) * (kept + others), 0.0)
    along = change @ vectors.mT
    turn = (along * be.cast(safe_inverse(xp, gaps), z.dtype)) @ vectors
    if z.shape[-2] < z.shape[-1]:  # The directions that `vectors` do not span have eigenvalue 0.
        turn = turn + (change - along @ vectors) * be.cast(safe_inverse(xp, kept * kept), z.dtype)
    return xp.sum(change * axes, axis=-1), turn
