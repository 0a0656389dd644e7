"""Products with the scatter matrix for the iterative solvers, and what can be judged from them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anypca._backends import Array, backend_of
from anypca._centring.operator import Centred
from anypca._ledger import as_float, fetched, if_small, on
from anypca._solvers.orthogonal import orthonormal, random_rows, without

#: Random vectors that sample what a solver has not searched; more where they must find its size.
_PROBES, _TRACE_PROBES = 4, 32
#: A measured error is one sample of the rounding, so it must be this far under what is allowed.
_SAFETY = 3
#: Fewer samples than this can all be small by chance, so they need more room still.
_ENOUGH = 8


class Products:
    """Applies ``Z.T @ Z`` or, `by_gram`, ``Z @ Z.T``, and measures the rounding of each product.

    Where many terms of a sum are equal, their rounding errors add up. So ``q·(Z.T @ (Z @ q))`` is
    compared with ``|Z @ q|²``, which is summed in the widest float.
    """

    def __init__(self, centred: Centred, by_gram: bool = False) -> None:
        self.centred, self.largest = centred, 0.0
        self._multiply = centred.apply_gram if by_gram else centred.apply
        self.quotients: list[Array] = []
        self.errors: list[Array] = []

    def apply(self, rows: Array) -> Array:
        backend, (product, quotients) = self.centred.backend, self._multiply(rows)
        if quotients is not None:
            self.quotients.append(quotients)
            self.errors.append(
                backend.dots(
                    backend.cast(product, backend.wide), backend.cast(rows, backend.wide), -1
                )
                - quotients
            )
        return product

    def within(self, span: Array) -> tuple[Array, Array, Array]:
        """Return the Ritz values, vectors and residuals of orthonormal rows, from one pass."""
        backend, product, dtype = self.centred.backend, self.apply(span), self.centred.dtype
        projected = backend.cast(product, backend.wide) @ backend.cast(span, backend.wide).T
        projected = if_small(projected, all_vectors=True)
        values, mix = backend_of(projected).top_eigh(projected, span.shape[0])
        sizes, mix = (as_float(backend, x, dtype) for x in (values, mix))
        axes = mix @ span
        return values, axes, mix @ product - sizes[:, None] * axes

    def is_spoilt(self) -> bool:
        """Tell whether the last product erred enough to spoil even the first component."""
        centred, promise = self.centred, self.centred.source.promise
        # Asking would make a GPU wait at every step. The certificate tells at the end.
        if not self.errors or centred.dtype == centred.backend.wide or centred.backend.is_remote:
            return False
        backend = centred.backend
        self.largest = max(self.largest, backend.total(self.quotients[-1]))
        slack = promise.square_slack(self.largest, self.largest)
        return bool(_SAFETY * backend.total(abs(self.errors[-1])) > slack)

    def judged(self, values: Array) -> dict[str, Any]:
        """Return the errors of these leading values, as `Eigenpairs` holds them."""
        centred, backend, xp = self.centred, self.centred.ledger, self.centred.ledger.xp
        values = backend.cast(on(backend, values), backend.wide)
        slack = centred.source.promise.square_slack
        eps = centred.backend.precision(centred.dtype).eps
        error, drift = _SAFETY * eps * xp.abs(values[:1]), 0.0
        if self.errors:
            both = on(backend, centred.backend.xp.concat([*self.quotients, *self.errors]))
            quotients, errors = both[: both.shape[0] // 2], both[both.shape[0] // 2 :]
            # Each error belongs to values of its own size, and a share of all mixes into the last.
            own = errors / (slack(xp.maximum(quotients, values[-1]), values[0]) + eps * eps)
            own = xp.linalg.vector_norm(own) * slack(values, values[0])
            safety = _SAFETY * max(1.0, _ENOUGH / errors.shape[0]) ** 2
            error = xp.maximum(error, safety * xp.maximum(own, xp.mean(errors * errors) ** 0.5))
            drift = abs(backend.total(errors))
        return {"error": error, "leftover_error": max(eps, drift)}


def leftover_sums(
    centred: Centred,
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
    backend, ledger, (searched, size) = centred.backend, backend_of(values), span.shape
    values, residuals = ledger.cast(values, ledger.wide), ledger.cast(residuals, ledger.wide)
    total = ledger.total(values[count:])
    squares = ledger.total(values[count:] ** 2 + 2 * residuals[count:] ** 2)
    probes = min(size - searched, _PROBES if trace else _TRACE_PROBES)
    if not probes:
        return total, squares
    rows = random_rows(backend, np.random.default_rng(searched), (probes, size), centred.dtype)
    rows = orthonormal(backend, rows, span, blind=backend.is_remote)
    product = backend.cast(without(apply(rows), span), backend.wide)
    sums = (backend.xp.sum(product * each) for each in (rows, product))
    sampled, second = (abs(float(each)) for each in fetched(ledger, *sums))
    rest = trace - ledger.total(values) if trace else sampled * (size - searched) / probes
    typical = second / sampled if sampled else 0.0
    return total + rest, squares + abs(rest) * min(typical, abs(rest))
