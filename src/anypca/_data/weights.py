"""Row weights: their checks, and how much data they stand for."""

import math
from typing import Any, NamedTuple

import numpy as np

from anypca._backends import HOST, Array, Backend, backend_of, is_a
from anypca._data.gaps import markers_of, with_nan
from anypca._labels import listing


class Count(NamedTuple):
    """How much data there is. Of weights that cannot be read, the sums are arrays."""

    rows: int  #: rows with a positive weight
    weight: Any
    typical: Any = 1.0  #: sum(w**2) / sum(w)

    @property
    def is_known(self) -> bool:
        return isinstance(self.typical, float)

    @property
    def dof(self) -> Any:
        """The divisor of variances: n - 1 for whole weights, scale-free for those under 1."""
        if self.is_known:
            return self.weight - min(1.0, self.typical)
        xp = backend_of(self.typical).xp
        return self.weight - xp.minimum(self.typical, xp.ones_like(self.typical))

    @property
    def n_samples(self) -> int:
        return max(self.rows, round(min(self.weight, 2.0**62))) if self.is_known else self.rows

    @property
    def effective_rows(self) -> float:
        """The independent rows that are worth as much: Kish's count, unless weights are repeats."""
        if self.typical == 1:
            return float(self.weight)
        sums = (self.weight, self.weight * self.typical)
        repeats = self.typical >= 1 and all(
            abs(math.remainder(x, 1)) < 1e-6 for x in sums if x < math.inf
        )
        return float(self.weight if repeats else self.weight / self.typical)

    def merge(self, other: "Count") -> "Count":
        weight = self.weight + other.weight
        share = other.weight / weight if weight else 0.0
        typical = self.typical + share * (other.typical - self.typical)
        return Count(self.rows + other.rows, weight, typical)


def is_labelled(values: Any) -> bool:
    return is_a(values, "pandas", "Series")


def places_of(index: Any, values: Any, name: str) -> Any:
    """Return where each row label of a table is among those of a series."""
    if not (index.is_unique and values.index.is_unique):
        problem = "has repeated labels, in another order than the table's"
    else:
        places = values.index.get_indexer(index)
        if places.min(initial=0) >= 0:
            return places
        problem = f"lacks the table's row {listing(map(repr, index[places < 0].tolist()), 3)}"
    raise ValueError(
        f"{name} is matched with the rows by label, but its index {problem}. Give it the table's "
        f"index, or pass {name}.to_numpy() to go by position."
    )


def in_row_order(values: Any, index: Any, name: str = "sample_weight") -> Any:
    """Return one value per row in the order of a table's `index`, if both have labels."""
    if (
        index is not None
        and is_a(values, "xarray", "DataArray")
        and values.ndim == len(values.indexes) == 1
    ):
        values = values.to_series()
    has_labels = is_labelled(values) or is_a(values, "pandas", "DataFrame")
    if index is None or not has_labels or len(values) != len(index):
        return values
    return values if values.index.equals(index) else values.iloc[places_of(index, values, name)]


def on_host(weights: Any) -> Any:
    """Return weights of no array library as float64, with NaN for those that are missing."""
    stored = hasattr(weights, "dimensions")  # A netCDF variable masks only what is sliced from it.
    return with_nan(weights[...] if stored else weights, markers_of(weights)).astype(np.float64)


def checked_weights(backend: Backend, weights: Any, rows: int) -> Array | None:
    """Return a copy of the weights beside the data, in the widest float."""
    if weights is None:
        return None
    owner = backend_of(weights)
    if owner is HOST:
        weights = on_host(weights)
        weights = np.full(rows, weights) if weights.ndim == 0 else weights
    weights = owner.detach(weights)
    if tuple(weights.shape) != (rows,):
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}; pass one weight per row, ({rows},)."
        )
    bad = ~owner.xp.isfinite(weights) | (owner.cast(weights, owner.wide) < 0)
    if owner.is_traced(weights):  # A bad weight cannot be refused, so it spreads as NaN.
        weights = owner.xp.where(bad, math.nan, owner.cast(weights, owner.wide))
    elif bool(owner.xp.any(bad)):
        row = int(owner.xp.nonzero(bad)[0][0])
        value = float(weights[row])
        raise ValueError(
            f"sample_weight must be finite and not negative, but row {row} has "
            f"{'a missing or masked weight (NaN)' if math.isnan(value) else value}. "
            "Give a row the weight 0 to leave it out."
        )
    return backend.cast(backend.adopt(weights, owner), backend.wide) * 1


def count_of(backend: Backend, weights: Array | None, rows: int, readable: bool = True) -> Count:
    if weights is None:
        return Count(rows, 1.0 * rows)
    xp = backend.xp
    total = xp.sum(weights)
    typical = xp.sum(weights / total * weights)
    if not readable:
        return Count(rows, total, typical)
    return Count(int(xp.count_nonzero(weights)), float(total), float(typical) if total else 1.0)


def counted(backend: Backend, weights: Any, rows: int, traced: bool) -> tuple[Array | None, Count]:
    """Return the checked weights and their count, which under a trace is taken where they lie."""
    if weights is None:
        return None, count_of(backend, None, rows)
    owner = backend_of(weights) if traced else backend
    weights = checked_weights(owner, weights, rows)
    count = count_of(owner, weights, rows, not (traced and owner.is_traced(weights)))
    return backend.adopt(weights, owner), count


def divisor_of(weights: Any) -> float:
    """Return what a fit with these weights divides its sums of squares by."""
    owner = backend_of(weights)
    weights = on_host(owner.to_numpy(weights)).ravel()
    count = counted(HOST, weights, len(weights), traced=False)[1]
    refuse_too_few(count)
    return float(count.dof)


def is_extreme(count: Count) -> bool:
    """Tell whether the weights alone could take float32 products out of range."""
    return count.is_known and not 1e-6 < count.typical < 1e6


def refuse_too_few(count: Count) -> None:
    if not count.rows:
        raise ValueError(
            "There are 0 samples: the data has no rows, or every sample_weight is zero. "
            "PCA needs at least 2 rows with a positive weight."
        )
    if count.n_samples < 2 or (count.is_known and count.dof <= 0):
        raise ValueError(
            "PCA needs at least 2 rows with a positive weight, but got 1 sample. "
            "If the numbers are samples of one variable, pass X.reshape(-1, 1)."
        )
