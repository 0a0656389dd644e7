"""The one derivative rule: first-order perturbation of the leading eigenpairs.

The decomposition is made on constants. `_pullback` turns gradients of the model's arrays into the
gradient of the data, in array API calls, so it serves any autodiff and can be vectorised.
"""

from collections.abc import Sequence
from typing import NamedTuple

from anypca._at_zero import safe_inverse
from anypca._backends import Array, Backend, backend_of
from anypca._solvers.solution import Solution
from anypca._data.whole import Whole, capped

_VARYING = ("components", "deviations", "leftover", "column_mean", "column_std")


class _Saved(NamedTuple):
    """The constants of the rule, with Z as in `Whole` and C = ``Z.T @ Z``."""

    z: Array
    #: All right singular vectors as rows, and 1 over the gaps between kept and all eigenvalues.
    vectors: Array
    inverse_gaps: Array
    inverse_values: Array
    #: How `deviations` and `leftover` follow the eigenvalues of C.
    per_value: Array
    per_leftover: Array
    #: How a cell of Z follows its cell of the data, but for the root of its row's share.
    per_cell: Array
    shares: Array
    #: The centred data, and what turns a cell of it into its effect on the log of `column_std`.
    centred: Array
    per_centred: Array
    std: Array
    #: 1 for each column that Z was divided by, if any; which cells count, and their share.
    scaled: Array | None
    seen: Array | None
    present: Array | None


def attached(
    found: Solution, whole: Whole, values: Array, vectors: Array, home: Backend, x: Array
) -> Solution:
    """Return the solution in the backend of `x`, with the derivatives with respect to `x`.

    `values` are all singular values of Z, null ones at 0, and `vectors` its right vectors as rows.
    """
    be, xp, stack, dtype = whole.be, whole.be.xp, whole.stack, whole.z.dtype
    kept = values[..., : min(found.deviations.shape[-1], values.shape[-1])]
    rows, gain = x.shape[-2], whole.gain[..., 0, :]
    shares = be.full((1, 1), 1 / rows, dtype) if stack.shares is None else stack.shares
    per_variance = safe_inverse(xp, whole.std) ** 2 * (stack.size.weight / stack.size.dof)

    def narrow(constant: Array) -> Array:
        return capped(be, constant, dtype)

    saved = _Saved(
        z=whole.z,
        vectors=be.cast(vectors, dtype),
        inverse_gaps=narrow(_inverse_gaps(whole, values, kept)),
        inverse_values=narrow(safe_inverse(xp, kept * kept)[..., None]),
        per_value=narrow(0.5 * gain * safe_inverse(xp, kept)),
        per_leftover=narrow(0.5 * gain * safe_inverse(xp, found.leftover[..., None] / gain)),
        per_cell=narrow(whole.factor / whole.unit * (rows**0.5 if stack.shares is None else 1.0)),
        shares=narrow(shares),
        centred=whole.centred,
        per_centred=narrow(per_variance / whole.unit),
        std=narrow(found.column_std[..., None, :]),
        scaled=be.cast(whole.std > 0, dtype) if whole.options.scale else None,
        seen=whole.seen,
        present=None if whole.seen is None else narrow(whole.present),
    )
    constants = [None if each is None else home.adopt(each, be) for each in saved]
    arrays = [home.adopt(be.cast(getattr(found, name), dtype), be) for name in _VARYING]
    varying = home.with_gradient(arrays, home.cast(x, arrays[0].dtype), _pullback, constants)
    return found._replace(
        leftover_dof=home.adopt(found.leftover_dof, be), **dict(zip(_VARYING, varying, strict=True))
    )


def _inverse_gaps(whole: Whole, values: Array, kept: Array) -> Array:
    """Return 1 over the gap from each kept eigenvalue to every other; no other gap is divided by.

    Two values that agree within the promise count as tied, and their vectors do not turn towards
    each other. Null vectors do not turn at all.
    """
    xp, promise = whole.be.xp, whole.be.precision(whole.dtype)
    kept, others = kept[..., None], values[..., None, :]
    apart = xp.abs(kept - others) > promise.slack(kept, values[..., :1, None])
    return safe_inverse(xp, xp.where(apart & (kept > 0), (kept - others) * (kept + others), 0.0))


def _pullback(constants: Sequence[Array], gradients: Sequence[Array]) -> Array:
    """Return the gradient of the data. That of an array which was not used may be None."""
    saved, (of_axes, of_deviations, of_leftover, of_mean, of_std) = _Saved(*constants), gradients
    z, vectors, count = saved.z, saved.vectors, saved.per_value.shape[-1]
    xp, axes = backend_of(z).xp, vectors[..., :count, :]

    # The gradient of C is ``axes.T @ partners``, plus the identity times `of_trace`.
    of_trace = (
        None if of_leftover is None else (of_leftover[..., None] * saved.per_leftover)[..., None]
    )
    partners = xp.zeros_like(axes) if of_trace is None else -of_trace * axes
    if of_deviations is not None:
        partners = partners + (of_deviations[..., :count] * saved.per_value)[..., None] * axes
    if of_axes is not None:
        along = of_axes[..., :count, :] @ vectors.mT
        partners = partners + (along * saved.inverse_gaps) @ vectors
        if vectors.shape[-2] < vectors.shape[-1]:  # What `vectors` do not span has eigenvalue 0.
            partners = partners + (of_axes[..., :count, :] - along @ vectors) * saved.inverse_values
    of_z = (z @ axes.mT) @ partners
    of_z += (z @ partners.mT) @ axes
    if of_trace is not None:
        of_z = of_z + 2 * of_trace * z

    # Centring needs no term: C cannot see a shift of the mean.
    of_x = of_z * (saved.per_cell * xp.sqrt(saved.shares))
    of_spread = None if of_std is None else of_std[..., None, :] * saved.std
    if saved.scaled is not None:
        through_z = -xp.sum(of_z * z, axis=-2, keepdims=True) * saved.scaled
        of_spread = through_z if of_spread is None else of_spread + through_z
    if of_spread is not None:
        of_x = of_x + saved.centred * (of_spread * saved.per_centred * saved.shares)
    if saved.seen is None:
        return of_x if of_mean is None else of_x + saved.shares * of_mean[..., None, :]
    of_fill = xp.sum(xp.where(saved.seen, 0.0, of_x), axis=-2, keepdims=True)
    of_fill = of_fill if of_mean is None else of_fill + of_mean[..., None, :]
    return xp.where(saved.seen, of_x + saved.shares * (of_fill / saved.present), 0.0)
