"""Count, mean and scatter of a set of rows. Two sets merge exactly."""

from dataclasses import dataclass, replace
from typing import Any

from anypca._backends import Array, Backend, backend_of
from anypca._data.weights import Count
from anypca._ledger import beside, fetched, holder_for, ledger_for, on

VECTORS = ("origin", "offset", "squares", "unit", "present", "low", "high")


@dataclass(slots=True)
class Statistics:
    """Moments of the columns, in the widest float. A missing cell counts as its column's mean.

    The mean is ``origin + offset``: one float would lose the digits that merging needs. The
    vectors are on a ledger, and the matrices may be elsewhere.
    """

    count: Count
    origin: Array
    offset: Array
    #: Each column's sum of squares about its mean.
    squares: Array
    #: The full matrix of which `squares` is the diagonal, if it was asked for.
    scatter: Array | None = None
    #: Powers of two that the columns were divided by, if their squares would leave the range.
    unit: Array | None = None
    #: Each column's weight of observed cells, if any cell is missing.
    present: Array | None = None
    #: With M the observed mask and Z the centred data, ``Z.T @ M`` and ``M.T @ M``. They say how
    #: `scatter` changes when the mean moves, which lets one pass fill gaps with the final mean.
    links: tuple[Array, Array] | None = None
    #: Values that each column's cells reach below and above, kept for when the rows are gone.
    low: Array | None = None
    high: Array | None = None

    @property
    def backend(self) -> Backend:
        return backend_of(self.origin)

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    @property
    def matrix(self) -> Array:
        """The scatter matrix, where it is known to be there."""
        assert self.scatter is not None
        return self.scatter

    def placed(self, backend: Backend) -> "Statistics":
        """Return the statistics with their arrays where a fit on `backend` keeps them."""
        width = self.origin.shape[0]
        vectors = fetched(ledger_for(backend, width), *(getattr(self, name) for name in VECTORS))
        holder = holder_for(backend, (width, width))
        links = self.links and (on(holder, self.links[0]), on(holder, self.links[1]))
        moved = dict(zip(VECTORS, vectors, strict=True))
        return replace(self, **moved, scatter=on(holder, self.scatter), links=links)

    def __add__(self, other: "Statistics") -> "Statistics":
        if not other.count.weight:
            return self
        if not self.count.weight:
            return other
        if self.unit is None and other.unit is None:
            return self._merge(other)
        unit = self.backend.xp.maximum(self._used_unit(), other._used_unit())
        unit = self.backend.xp.where(unit > 0, unit, 1.0)
        return self.in_units(unit)._merge(other.in_units(unit))

    def _used_unit(self) -> Array:
        """Return the units, with 0 for columns of zeros, which fit any unit."""
        used = (self.origin != 0) | (self.offset != 0) | (self.squares != 0)
        used = self.backend.cast(used, self.origin.dtype)
        return used if self.unit is None else used * self.unit

    def in_units(self, unit: Array) -> "Statistics":
        ratio = self._used_unit() / unit
        across = ratio if self.scatter is None else beside(self.scatter, ratio)
        return replace(
            self,
            origin=self.origin * ratio,
            offset=self.offset * ratio,
            squares=self.squares * ratio * ratio,
            scatter=None if self.scatter is None else self.scatter * across[:, None] * across,
            unit=unit,
            low=None if self.low is None else self.low * ratio,
            high=None if self.high is None else self.high * ratio,
            links=self.links and (self.links[0] * across[:, None], self.links[1]),
        )

    def take(self, order: Array) -> "Statistics":
        """Return the statistics of these columns, in this order."""

        def taken(array: Array | None) -> Any:
            for axis in range(0 if array is None else array.ndim):
                array = backend_of(array).xp.take(array, on(backend_of(array), order), axis=axis)
            return array

        arrays = {name: taken(getattr(self, name)) for name in (*VECTORS, "scatter")}
        links = self.links and (taken(self.links[0]), taken(self.links[1]))
        return replace(self, **arrays, links=links)

    def observed(self) -> Array:
        """Return each column's weight of observed cells."""
        if self.present is not None:
            return self.present
        return self.backend.full(self.origin.shape, self.count.weight, self.origin.dtype)

    def _merge(self, other: "Statistics") -> "Statistics":
        xp = self.backend.xp
        mine, theirs = self.observed(), other.observed()
        present = mine + theirs
        share = theirs / xp.where(present > 0, present, 1.0)
        # Start from the heavier side, so that the offset stays small beside the spread.
        heavier = mine >= theirs
        gap = (other.origin - self.origin) + (other.offset - self.offset)
        gap = xp.where((mine > 0) & (theirs > 0), gap, 0.0)
        merged = Statistics(
            self.count.merge(other.count),
            xp.where(heavier, self.origin, other.origin),
            xp.where(heavier, self.offset + share * gap, other.offset + (share - 1) * gap),
            self.squares + other.squares + mine * share * gap * gap,
            unit=self.unit,
            present=None if self.present is None and other.present is None else present,
        )
        if self.low is not None and other.low is not None:

            def further(pick: Any, ours: Any, others: Any) -> Array:
                return xp.where(mine > 0, xp.where(theirs > 0, pick(ours, others), ours), others)

            merged.low = further(xp.minimum, self.low, other.low)
            merged.high = further(xp.maximum, self.high, other.high)
        if self.scatter is None or other.scatter is None:
            return merged
        if merged.present is None:
            merged.scatter = plus_outer(self.scatter + other.scatter, mine * share * gap, gap)
        else:
            parts = zip(self.moved(-share * gap), other.moved((1 - share) * gap), strict=True)
            merged.scatter, cross, pairs = (a + b for a, b in parts)
            merged.links = (cross, pairs)
        return merged

    def moved(self, step: Array) -> tuple[Array, Array, Array]:
        """Return scatter and links after `step` is added to every observed cell."""
        zeros = backend_of(self.matrix).xp.zeros_like(self.matrix)
        cross, pairs = self.links or (zeros, zeros + self.count.weight)
        return move(self.matrix, cross, pairs, step)


def plus_outer(matrix: Array, left: Array, right: Array) -> Array:
    """Add the outer product of two of a ledger's vectors to a matrix, in place where it can."""
    return backend_of(matrix).add_outer(matrix, beside(matrix, left), beside(matrix, right))


def move(scatter: Array, cross: Array, pairs: Array, step: Array) -> tuple[Array, Array, Array]:
    """Return ``Z.T @ Z``, ``Z.T @ M`` and ``M.T @ M`` for ``Z + M * step``, given those for Z."""
    step = beside(scatter, step)
    moved = cross + step[:, None] * pairs
    return scatter + moved * step + (cross * step).T, moved, pairs
