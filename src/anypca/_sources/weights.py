"""Row weights: their checks, and how much data they stand for."""

from typing import Any

import numpy as np

from anypca._backends import HOST, Array, Backend, backend_of
from anypca._statistics import Count


def checked_weights(be: Backend, weights: Any, rows: int) -> Array | None:
    """Return the weights beside the data, in the widest float."""
    if weights is None:
        return None
    owner = backend_of(weights)
    if owner is HOST:
        weights = np.asarray(weights, dtype=np.float64)
        weights = np.full(rows, weights) if weights.ndim == 0 else weights
    elif owner.is_traced(weights) or owner.tracks_gradient(weights):
        raise ValueError(
            "sample_weight must be constants: detach them, or pass them from outside the traced "
            "function as a NumPy array."
        )
    if tuple(weights.shape) != (rows,):
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}; pass one weight per row, ({rows},)."
        )
    bad = ~owner.xp.isfinite(weights) | (owner.cast(weights, owner.wide) < 0)
    if bool(owner.xp.any(bad)):
        row = int(owner.xp.nonzero(bad)[0][0])
        raise ValueError(
            f"sample_weight must be finite and not negative, but row {row} has "
            f"{float(weights[row])}. Give a row the weight 0 to leave it out."
        )
    return be.cast(be.adopt(weights, owner), be.wide)


def count_of(be: Backend, weights: Array | None, rows: int) -> Count:
    if weights is None:
        return Count(rows, float(rows))
    xp = be.xp
    total = float(xp.sum(weights))
    typical = float(xp.sum(weights / total * weights)) if total else 1.0
    return Count(int(xp.count_nonzero(weights)), total, typical)


def is_extreme(count: Count) -> bool:
    """Tell whether the weights alone could take float32 products out of range."""
    return not 1e-6 < count.typical < 1e6


def refuse_too_few(count: Count) -> None:
    if not count.weight:
        raise ValueError(
            "There are 0 samples: the data has no rows, or every sample_weight is zero. "
            "PCA needs at least 2 rows with a positive weight."
        )
    if count.n_samples < 2 or count.dof <= 0:
        raise ValueError(
            "PCA needs at least 2 rows with a positive weight, but got 1 sample. "
            "If the numbers are samples of one variable, pass X.reshape(-1, 1)."
        )
