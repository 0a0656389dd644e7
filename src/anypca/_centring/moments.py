"""`Moments`: all that PCA needs to know of some rows, in a form that adds up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anypca import _pickles
from anypca._backends import Array, Backend, backend_at, backend_of
from anypca._centring.constants import extremes
from anypca._centring.measure import Request, measure
from anypca._centring.statistics import Statistics
from anypca._data import as_source
from anypca._data.base import Facts, Passes, Source, add, progress_bar
from anypca._data.batches import length_of, open_batch, refuse_other_width
from anypca._data.faults import refuse_bad_cells
from anypca._data.inputs import refuse_non_matrix
from anypca._data.memory import DenseSource
from anypca._data.weights import Count
from anypca._labels import Names, column_order, from_plain_labels, plain_labels
from anypca._options import check_choice, refuse_newer

#: The widest square matrix that is ever formed: 2 GB in float64.
MAX_SQUARE = 16_384
_MAX_WAITING = 256
_STATE_VERSION = 1
_SUMS = ("origin", "offset", "squares", "scatter", "unit", "present", "links", "low", "high")


def _small_batch(backend: Backend, width: int) -> int:
    """Return the rows under which a batch waits, as each merge passes over the square matrix."""
    if backend.is_remote:  # A GPU also needs many rows to be worth the calls of a pass.
        return max(512, backend.block_budget // (16 * width))
    return max(512, min(4 * width, 2**20 // width))


def refuse_too_wide(width: int) -> None:
    if width > MAX_SQUARE:
        raise ValueError(
            f"One pass over {width} columns needs a {width} x {width} matrix "
            f"({8 * width**2 / 1e9:.1f} GB); the limit is {MAX_SQUARE} columns. Give fit or "
            "fit_batches a count of components and data that can be read again: a list of batches, "
            "a DataLoader, or a memory map, HDF5, zarr or Dask array."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """Count, mean and scatter matrix of a set of rows.

    Make them with `Moments.of`, merge them with ``+`` or `sum`, and pass them to `anypca.fit`.
    They are immutable and picklable, and their size does not grow with the rows. Their input is
    detached: no gradient flows through moments.

    Attributes
    ----------
    n_features : int
    feature_names : tuple or None
        A table's column labels.

    Examples
    --------
    >>> import anypca
    >>> moments = anypca.Moments.of([[0.0, 1.0]]) + anypca.Moments.of([[2.0, 1.0], [4.0, 1.0]])
    >>> anypca.fit(moments, 1).explained_variance.round(6)
    array([4.])
    """

    __module__ = "anypca"

    n_features: int
    feature_names: Names | None
    _table_library: str | None
    _backend: Backend
    _destination: Backend
    _is_float32: bool
    _gaps: bool
    _summed: Statistics | None = None
    _waiting: tuple[Array, ...] = ()
    #: As `Source.grain`; None for that of the dtype of a fit.
    _grain: Any = None

    @classmethod
    def of(
        cls,
        X: Any,
        sample_weight: Any = None,
        *,
        missing: str = "raise",
        device: Any = None,
        progress: bool = False,
    ) -> "Moments":
        """Sum up rows in one pass.

        Parameters
        ----------
        X : array, sparse matrix or table of shape (n, d)
            Any number of rows, even none.
        sample_weight : array of shape (n,), optional
        missing : {"raise", "mean"}
            With "mean", a missing cell takes its column's mean over all moments finally merged.
        device : optional
            Where to compute, as for `anypca.fit`.
        progress : bool
            Show a progress bar.

        Returns
        -------
        Moments
        """
        return moments_of(X, sample_weight, missing, device, progress)

    @classmethod
    def _holding(
        cls,
        statistics: Statistics,
        backend: Backend,
        is_float32: bool,
        destination: Backend | None = None,
        names: Names | None = None,
        library: str | None = None,
        grain: Any = None,
    ) -> "Moments":
        width, gaps = statistics.origin.shape[0], statistics.present is not None
        return cls(
            width,
            names,
            library,
            backend,
            destination or backend,
            is_float32,
            gaps,
            statistics,
            (),
            grain,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return plain values: sums and never rows, and for each backend an empty array of it."""
        sums, places = self._statistics(), (self._backend, self._destination)
        return {
            "version": _STATE_VERSION,
            "n_features": self.n_features,
            "feature_names": plain_labels(self.feature_names),
            "table_library": self._table_library,
            "places": [backend.token() for backend in places],
            "single": self._is_float32,
            "gaps": self._gaps,
            "grain": self._grain,
            "sums": sums and (tuple(sums.count), *(getattr(sums, name) for name in _SUMS)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _pickles.moments_state(state)
        refuse_newer(state["version"], _STATE_VERSION, "Moments")
        sums = state["sums"] and Statistics(Count(*state["sums"][0]), *state["sums"][1:])
        labels = (from_plain_labels(state["feature_names"]), state["table_library"])
        backend, destination = map(backend_of, state["places"])
        with backend.guard():
            sums = sums and sums.placed(backend)
        flags = (state["single"], state["gaps"])
        vars(self).update(
            vars(
                Moments(
                    state["n_features"],
                    *labels,
                    backend,
                    destination,
                    *flags,
                    sums,
                    (),
                    state["grain"],
                )
            )
        )

    @property
    def n_samples(self) -> int:
        """The number of rows, a whole weight counting as that many."""
        waiting = sum(batch.shape[0] for batch in self._waiting)
        return int(waiting + (self._summed.count.n_samples if self._summed else 0))

    def __repr__(self) -> str:
        return f"Moments(n_samples={self.n_samples}, n_features={self.n_features})"

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        refuse_other_width(other.n_features, self.n_features)
        if not self._destination.same_place(other._destination):
            raise TypeError(
                f"Cannot merge data of {self._destination} with data of {other._destination}. "
                "Move the batches to one place, or pass device=."
            )
        if not (self._summed or self._waiting):
            return other
        if not (other._summed or other._waiting):
            return self
        if self.feature_names and other.feature_names not in (None, self.feature_names):
            other = other._in_order(self.feature_names)
        summed = self._summed or other._summed
        if self._summed and other._summed:
            with self._backend.guard(self.n_features**2):
                summed = self._summed + other._summed
        merged = replace(
            other if other.feature_names and not self.feature_names else self,
            _is_float32=self._is_float32 and other._is_float32,
            _gaps=self._gaps or other._gaps,
            _grain=np.maximum(self._grains(), other._grains()),
            _summed=summed,
            _waiting=self._waiting + other._waiting,
        )
        rows = sum(batch.shape[0] for batch in merged._waiting)
        enough = max(2048, 2 * _small_batch(self._backend, self.n_features))
        full = rows >= enough or len(merged._waiting) >= _MAX_WAITING
        return replace(merged, _summed=merged._statistics(), _waiting=()) if full else merged

    def __radd__(self, other: int) -> "Moments":
        return self if other == 0 else NotImplemented  # The start value of `sum`.

    def _in_order(self, names: Names) -> "Moments":
        order = np.asarray(column_order(self.feature_names or (), names))
        statistics, grain = self._statistics(), np.broadcast_to(self._grains(), order.shape)[order]
        with self._backend.guard():
            statistics = statistics and statistics.take(order)
        return replace(self, feature_names=names, _summed=statistics, _waiting=(), _grain=grain)

    def _grains(self) -> Any:
        backend = self._backend
        own = self._grain is not None
        return (
            self._grain
            if own
            else backend.grain(backend.xp.float32 if self._is_float32 else backend.wide)
        )

    def _statistics(self) -> Statistics | None:
        if not self._waiting:
            return self._summed
        backend = self._backend
        with backend.guard(self.n_features * _small_batch(backend, self.n_features)):
            waiting = _measure(
                DenseSource(
                    backend, backend.xp.concat(self._waiting), Facts(Passes(), grain=self._grains())
                ),
                self._gaps,
            )
            merged: Statistics = add(self._summed, waiting)
        return merged


def _measure(source: Source, gaps: bool) -> Statistics | None:
    # Nothing can be read again and the options are not yet known, so this is the careful way.
    request = Request(source.backend.wide, scatter=True, gaps=gaps, each_column=True, final=True)
    sums = measure(source, request)
    std = (abs(sums.squares) / sums.count.weight) ** 0.5
    low, high = extremes(source, sums, std)
    return replace(sums, low=low, high=high)


def moments_of(
    X: Any,
    weights: Any,
    missing: str,
    device: Any = None,
    progress: bool = False,
    names: Names | None = None,
    patient: bool = True,
) -> Moments:
    """Do the work of `Moments.of`, taking a table's columns in the order of `names`.

    If `patient`, a small batch is kept as it is until more have joined it.
    """
    if missing == "em":
        raise ValueError(
            "missing='em' reads the data many times, which a stream cannot give. Use "
            "missing='mean', or pass the whole data or a list of batches."
        )
    check_choice("missing", missing, ("raise", "mean"))
    opened, gaps = open_batch(X, names), missing == "mean"
    refuse_non_matrix(opened.data.shape)
    rows, width = opened.data.shape
    refuse_too_wide(width)
    target = None if device is None else backend_at(device)
    backend, summed = target or opened.backend, None
    waiting: tuple[Array, ...] = ()
    waits = patient and 0 < rows < _small_batch(backend, width) and weights is None
    with backend.guard(0 if waits else rows * width):
        source = as_source(opened, weights, target, progress)
        if waits and isinstance(source, DenseSource):
            copy = backend.xp.astype(source.data[...], source.dtype, copy=True)
            if not math.isfinite(backend.total(copy)):
                refuse_bad_cells(backend, copy, gaps, names=opened.names)
            waiting = (copy,)
        elif source.count.rows:
            summed = _measure(source, gaps)
    is_float32, destination = source.dtype == backend.xp.float32, target or opened.destination
    labels = (opened.names, opened.table_library)
    return Moments(
        width, *labels, backend, destination, is_float32, gaps, summed, waiting, opened.grain
    )


def sum_batches(
    batches: Iterable[tuple[Any, int, Any]], missing: str, device: Any, progress: bool
) -> Moments:
    """Return the moments of batches, each given with its first row's index and its weights."""
    total: Moments | None = None
    with progress_bar(progress, "PCA", None, "rows") as advance:
        for index, (batch, start, weights) in enumerate(batches):
            try:
                names = total.feature_names if total else None
                part = moments_of(batch, weights, missing, device, names=names)
                total = total + part if total else part
            except ValueError as error:
                raise ValueError(
                    f"In batch {index}, which starts at row {start}: {error}"
                ) from None
            if advance:
                advance(length_of(batch))
    assert total is not None
    return total


class MomentsSource(Source):
    """Moments as the solvers' source: a scatter matrix with no rows behind it."""

    has_rows = has_columns = False
    prefers_wide = True

    def __init__(self, moments: Moments) -> None:
        backend, self.statistics = moments._backend, moments._statistics()
        count = self.statistics.count if self.statistics else Count(0, 0.0)
        facts = Facts(Passes(count=1), moments.feature_names, moments._grains())
        dtype = backend.xp.float32 if moments._is_float32 else backend.wide
        super().__init__(backend, (count.rows, moments.n_features), dtype, facts, count=count)
        self.cells = moments.n_features**2

    def summed(self, gaps: bool) -> Statistics:
        assert self.statistics is not None
        if self.statistics.present is not None and not gaps:
            raise ValueError(
                "These moments have missing cells (NaN); fit them with missing='mean'."
            )
        return self.statistics
