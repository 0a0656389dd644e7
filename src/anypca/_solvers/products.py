"""Products with the scatter matrix for the iterative solvers, and what can be judged from them."""

from collections.abc import Callable

import numpy as np

from anypca._backends import Array
from anypca._solvers.orthogonal import orthonormal, without
from anypca._solvers.eigenpairs import Imprecise
from anypca._centring.operator import Centred

#: Random vectors that sample what a solver has not searched; more where they must find its size.
_PROBES, _TRACE_PROBES = 4, 32
#: A measured error is one sample of the rounding, so it must be this far under what is allowed.
_SAFETY = 3


class Products:
    """Applies ``Z.T @ Z``, and measures the rounding of each product.

    Where many terms of a sum are equal, their rounding errors add up. So ``q·(Z.T @ (Z @ q))`` is
    compared with ``|Z @ q|²``, which is summed in the widest float.
    """

    def __init__(self, z: Centred) -> None:
        self.z, self.largest = z, 0.0
        self.quotients: list[Array] = []
        self.errors: list[Array] = []

    def apply(self, rows: Array) -> Array:
        z, be = self.z, self.z.be
        product, quotients = z.apply(rows)
        if quotients is not None:
            errors = be.xp.vecdot(be.cast(product, be.wide), be.cast(rows, be.wide)) - quotients
            self.quotients.append(quotients)
            self.errors.append(errors)
            # Errors that would spoil even the first component could keep a solver from stopping.
            self.largest = max(self.largest, be.total(quotients))
            slack = z.source.promise.square_slack(self.largest, self.largest)
            if z.dtype != be.wide and _SAFETY * be.total(abs(errors)) > slack:
                raise Imprecise
        return product

    def _are_exact_enough(self, last: float, largest: float) -> bool:
        if not self.errors:
            return True
        xp, slack = self.z.be.xp, self.z.source.promise.square_slack
        quotients, errors = xp.concat(self.quotients), _SAFETY * xp.concat(self.errors)
        # Each error belongs to values of its own size, and a share of all mixes into the last.
        own = errors / slack(xp.where(quotients > last, quotients, last), largest)
        mixed = errors / slack(last, largest)
        return bool(xp.maximum(xp.sum(own * own), xp.mean(mixed * mixed)) <= 1)

    def resolve(self, values: Array) -> bool:
        """Tell whether the products were fine enough for these leading values, and for the rest."""
        z, be, promise = self.z, self.z.be, self.z.source.promise
        eps, last, largest = be.precision(z.dtype).eps, float(values[-1]), float(values[0])
        if _SAFETY * eps * largest > promise.square_slack(last, largest):
            return False
        drift = abs(be.total(be.xp.concat(self.errors))) if self.errors else 0.0
        leftover = 1 - be.total(be.cast(values, be.wide))
        whole = values.shape[0] >= z.max_rank
        return self._are_exact_enough(last, largest) and (
            whole or promise.trusts_leftover(leftover, max(eps, drift))
        )


def leftover_sums(
    z: Centred,
    apply: Callable[[Array], Array],
    span: Array,
    values: Array,
    residuals: Array,
    count: int,
    trace: float | None,
) -> tuple[float, float]:
    """Return the sums of an operator's eigenvalues after the first `count`, and of their squares.

    `span` has been searched, and has these Ritz values and residual norms. Its share is exact. One
    more product samples the rest, which is flat enough for few vectors once the top is out of it.
    """
    be, xp, (searched, size) = z.be, z.be.xp, span.shape
    values, residuals = be.cast(values, be.wide), be.cast(residuals, be.wide)
    total = be.total(values[count:])
    squares = be.total(values[count:] ** 2 + 2 * residuals[count:] ** 2)
    probes = min(size - searched, _PROBES if trace else _TRACE_PROBES)
    if not probes:
        return total, squares
    rows = orthonormal(
        be, be.random(np.random.default_rng(searched), (probes, size), z.dtype), span
    )
    product = be.cast(without(apply(rows), span), be.wide)
    sampled = abs(be.total(product * rows))
    rest = trace - be.total(values) if trace else sampled * (size - searched) / probes
    typical = float(xp.sum(product * product)) / sampled if sampled else 0.0
    return total + rest, squares + abs(rest) * min(typical, abs(rest))
