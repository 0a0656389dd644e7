"""The one test of whether an attempt has kept the promise."""

from enum import Enum

from anypca._backends import Array
from anypca._centring.operator import Centred
from anypca._solvers.eigenpairs import Eigenpairs


class Verdict(Enum):
    """What the certificate says of an attempt."""

    PASSED = "the promise is kept"
    NULLS = "the promise is kept, but some components may be null"
    COARSE_SOLVER = "the products would do, but not their decomposition"
    COARSE_PRODUCTS = "the products are too coarse"


def is_live(centred: Centred, values: Array) -> Array:
    """Tell which of the leading eigenvalues are not null."""
    floor = centred.source.promise.floor
    return _can_be_positive(centred, values) & (values > floor**2 * values[..., :1])


def _can_be_positive(centred: Centred, values: Array) -> Array:
    ledger = centred.ledger
    return ledger.cast(ledger.arange(values.shape[-1]), ledger.wide) < centred.rank


def certify(centred: Centred, pairs: Eigenpairs) -> Verdict:
    """Judge all the matrices of an attempt, with one read if they pass and have full rank."""
    backend, promise, values = centred.ledger, centred.source.promise, pairs.values
    largest, count = values[..., :1], values.shape[-1]
    whole, floor = centred.rank <= count, promise.floor**2 * largest

    def holds(eps: float, slack: Array) -> Array:
        sure: Array = promise.trusts_leftover(pairs.leftover, pairs.leftover_error + eps)
        error: Array = pairs.error + 2 * eps * largest
        return (error <= slack) & (sure | whole)

    # Most attempts are within the relative part of the promise alone, far above the floor.
    if backend.all(
        holds(pairs.eps, 2 * promise.relative * values - floor) & (centred.rank >= count)
    ):
        return Verdict.PASSED
    slack = promise.square_slack(values, largest)
    slack = backend.xp.where(_can_be_positive(centred, values), slack, backend.xp.inf)
    if backend.all(holds(pairs.eps, slack)):
        return Verdict.NULLS
    return Verdict.COARSE_SOLVER if backend.all(holds(0.0, slack)) else Verdict.COARSE_PRODUCTS
