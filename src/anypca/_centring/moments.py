"""`Moments`: all that PCA needs to know of some rows, in a form that adds up."""

import functools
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
from anypca._data.batches import Batch, naming_batch, open_batch
from anypca._data.faults import refuse_bad_cells
from anypca._data.inputs import checked_layout, refuse_other_width, shards_of
from anypca._data.memory import DenseSource
from anypca._data.opened import kept_names, widened, widened_square
from anypca._data.weights import Count, refuse_too_few
from anypca._labels import Names, column_order, from_plain_labels, plain_labels
from anypca._layout import Layout, from_plain_layout, kept_width, plain_layout
from anypca._ledger import as_float, beside, on
from anypca._options import check_choice, refuse_newer, refuse_too_wide

_MAX_WAITING = 256
#: Fewer cells take less time than the calls of a pass and a merge.
_WORTH_A_PASS = 2**18
_STATE_VERSION = 2
_SUMS = ("origin", "offset", "squares", "scatter", "unit", "present", "links", "low", "high")


def _small_batch(backend: Backend, width: int) -> int:
    """Return the rows under which a batch waits, as each merge passes over the square matrix."""
    if backend.is_remote:  # A GPU also needs many rows to be worth the calls of a pass.
        return max(512, backend.block_budget // (16 * width))
    return max(512, _WORTH_A_PASS // width, min(4 * width, 2**20 // width))


def _on(backend: Backend, x: Any) -> Any:
    return tuple(on(backend, part) for part in x) if isinstance(x, tuple) else on(backend, x)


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
    #: As `Facts.grain`; None for that of the dtype of a fit.
    _grain: Any = None
    #: The sums lack the columns that this gives no weight.
    _layout: Layout | None = None

    @classmethod
    def of(
        cls,
        X: Any,
        sample_weight: Any = None,
        *,
        feature_axes: Any = None,
        feature_weight: Any = None,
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
        feature_axes, feature_weight : optional
            As for `anypca.fit`. A fit of these moments takes them over.
        missing : {"raise", "mean"}
            With "mean", a missing cell takes its column's mean over all moments finally merged.
        device : optional
            Where to compute, as for `anypca.fit`.
        progress : bool
            Show a progress bar.

        Returns
        -------
        Moments

        Examples
        --------
        >>> import anypca
        >>> anypca.Moments.of([[0.0, 1.0], [4.0, 1.0]], sample_weight=[1, 3])
        Moments(n_samples=4, n_features=2)
        """
        layout = Layout.asked(feature_axes, feature_weight)
        return moments_of(X, sample_weight, missing, device, progress, layout)

    @classmethod
    def _holding(
        cls, statistics: Statistics, backend: Backend, is_float32: bool, destination: Backend
    ) -> "Moments":
        width, gaps = statistics.origin.shape[0], statistics.present is not None
        return cls(width, None, None, backend, destination, is_float32, gaps, statistics)

    def __getstate__(self) -> dict[str, Any]:
        """Return plain values: sums and never rows, and for each backend an empty array of it."""
        sums, destination = self._statistics, self._destination
        is_viewed = not self._backend.same_place(destination)
        # `torch.load` takes tensors alone, so those stand for what NumPy holds for them.
        holder = destination if destination.wide != destination.xp.float32 else self._backend
        with holder.guard():
            arrays = [_on(holder, getattr(sums, name, None)) for name in _SUMS]
        return {
            "version": _STATE_VERSION,
            "n_features": self.n_features,
            "feature_names": plain_labels(self.feature_names),
            "table_library": self._table_library,
            "places": [None if is_viewed else self._backend.token(), destination.token()],
            "single": self._is_float32,
            "gaps": self._gaps,
            "grain": None if self._grain is None else np.asarray(self._grain).tolist(),
            "layout": plain_layout(self._layout),
            "sums": sums and (tuple(sums.count), *arrays),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _pickles.moments_state(state)
        refuse_newer(state["version"], _STATE_VERSION, "Moments")
        sums = state["sums"] and Statistics(Count(*state["sums"][0]), *state["sums"][1:])
        labels = (from_plain_labels(state["feature_names"]), state["table_library"])
        backend, destination = map(backend_of, state["places"])
        with backend.guard():
            sums = sums and sums.placed(backend)
        grain = np.array(state["grain"]) if isinstance(state["grain"], list) else state["grain"]
        rest: Any = (state["single"], state["gaps"], sums, (), grain)
        rest += (from_plain_layout(state.get("layout")),)
        vars(self).update(vars(Moments(state["n_features"], *labels, backend, destination, *rest)))

    @property
    def n_samples(self) -> int:
        """The number of rows, a whole weight counting as that many."""
        waiting = sum(batch.shape[0] for batch in self._waiting)
        return int(waiting + (self._summed.count.n_samples if self._summed else 0))

    @property
    def mean(self) -> Array:
        """Each column's mean, shape (d,). It is NaN where the column is empty or left out.

        Examples
        --------
        >>> import anypca
        >>> anypca.Moments.of([[0.0, 1.0], [4.0, 1.0]]).mean
        array([2., 1.])
        """
        sums = self._statistics
        if sums is None:
            raise ValueError("These moments hold no rows, so they have no mean. Add some first.")
        with self._backend.guard():
            mean = sums.mean if sums.unit is None else sums.mean * sums.unit
            mean = sums.backend.xp.where(sums.observed() > 0, mean, math.nan)
            return self._handed_out(widened(mean, self._layout, math.nan))

    def covariance(self) -> Array:
        """Return the (d, d) covariance of the columns, with the divisor n - 1.

        Missing cells count as their column's mean, and a column that was left out has NaN.

        Examples
        --------
        >>> import anypca
        >>> anypca.Moments.of([[0.0], [2.0], [4.0]]).covariance().round(6)
        array([[4.]])
        """
        sums = self._statistics
        refuse_too_few(sums.count if sums else Count(0, 0.0))
        assert sums is not None
        with self._backend.guard(self.n_features**2):
            matrix = sums.matrix / sums.count.dof
            if sums.unit is not None:
                unit = beside(matrix, sums.unit)
                matrix = matrix * unit[:, None] * unit
            return self._handed_out(widened_square(matrix, self._layout, math.nan))

    def _handed_out(self, x: Array) -> Array:
        destination = self._destination
        dtype = destination.float_of(self._is_float32)
        return as_float(destination, x, dtype)

    def all_reduce(self, group: Any = None) -> "Moments":
        """Return the moments of the rows of all ranks, under `torch.distributed`.

        Every rank of the group must call it, also one without rows. All get the same result.

        Parameters
        ----------
        group : torch.distributed.ProcessGroup, optional
            By default all ranks.

        Examples
        --------
        >>> model = anypca.fit(anypca.Moments.of(own_rows).all_reduce(), 8)  # doctest: +SKIP
        """
        from anypca._centring import ranks

        names, layout, link = self.feature_names, self._layout, ranks.Ranks(group)
        reorders = names is not None and not (layout and (layout.weight or layout.coords))
        own = self._in_order(tuple(sorted(names or (), key=str))) if reorders else self
        labels = list(map(str, own.feature_names or ()))
        features = (self.n_features, labels, layout and layout.coords, layout and layout.weight)
        with self._backend.guard(self.n_features**2):
            sums = own._statistics
            is_wide = sums is not None and not self._is_float32
            heads = link.agreed(features, is_wide, self._gaps, *ranks.head(sums))
            grain = np.broadcast_to(own._grains() if sums else 0.0, self._width)
            sums, grain = link.merged(sums, heads[:, 2:], grain, self._backend)
        is_wide, gaps = bool(heads[:, 0].any()), bool(heads[:, 1].any())
        total = replace(
            own, _summed=sums, _waiting=(), _grain=grain, _is_float32=not is_wide, _gaps=gaps
        )
        return total._in_order(names) if reorders and names else total

    @property
    def _width(self) -> int:
        return kept_width(self._layout, self.n_features)

    def _weighed(self, weight: Any) -> "Moments":
        """Return the moments with this `feature_weight`."""
        layout = (self._layout or Layout())._replace(weight=weight)
        layout = checked_layout(layout, self.feature_names, self.n_features)
        kept = layout.kept
        return replace(self if kept is None else self._taken(kept), _layout=layout)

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
        if not (self._layout or Layout()).merges_with(other._layout or Layout()):
            raise ValueError(
                "These moments differ in their feature_axes, feature_weight or coordinates. Give "
                "all parts the same, in the same order."
            )
        if not (self._summed or self._waiting):
            return other
        if not (other._summed or other._waiting):
            return self
        if self.feature_names and other.feature_names not in (None, self.feature_names):
            other = other._in_order(self.feature_names)
        (ours, waiting), (theirs, more) = self._parts(), other._parts()
        summed = ours or theirs
        if ours and theirs:
            with self._backend.guard(self.n_features**2, self._destination):
                summed = ours + theirs
        merged = replace(
            other if other.feature_names and not self.feature_names else self,
            _is_float32=self._is_float32 and other._is_float32,
            _gaps=self._gaps or other._gaps,
            _grain=np.maximum(self._grains(), other._grains()),
            _summed=summed,
            _waiting=waiting + more,
        )
        rows = sum(batch.shape[0] for batch in merged._waiting)
        enough = max(2048, 2 * _small_batch(self._backend, self.n_features))
        full = rows >= enough or len(merged._waiting) >= _MAX_WAITING
        return replace(merged, _summed=merged._statistics, _waiting=()) if full else merged

    def _parts(self) -> tuple[Statistics | None, tuple[Array, ...]]:
        """Return the sums and the batches that are not in them. A read has summed them all."""
        is_read = "_statistics" in vars(self)
        return (self._statistics, ()) if is_read else (self._summed, self._waiting)

    def __radd__(self, other: int) -> "Moments":
        return self if other == 0 else NotImplemented  # The start value of `sum`.

    def _in_order(self, names: Names) -> "Moments":
        order = np.asarray(column_order(self.feature_names or (), names))
        if self._layout is not None and self._layout.weight:
            raise ValueError("Moments with a feature_weight must have their columns in one order.")
        return replace(self._taken(order), feature_names=names)

    def _taken(self, columns: Any) -> "Moments":
        statistics, grain = self._statistics, np.broadcast_to(self._grains(), self._width)
        with self._backend.guard():
            statistics = statistics and statistics.take(columns)
        return replace(self, _summed=statistics, _waiting=(), _grain=grain[columns])

    def _grains(self) -> Any:
        backend, grain = self._backend, self._grain
        return backend.grain(backend.float_of(self._is_float32)) if grain is None else grain

    @functools.cached_property
    def _statistics(self) -> Statistics | None:
        if not self._waiting:
            return self._summed
        backend = self._backend
        cells = self.n_features * _small_batch(backend, self.n_features)
        with backend.guard(cells, self._destination):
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
    layout: Layout | None = None,
    patient: bool = True,
) -> Moments:
    """Do the work of `Moments.of`.

    If `patient`, a small batch is kept as it is until more have joined it.
    """
    if missing == "em":
        raise ValueError(
            "missing='em' reads the data many times, which a stream cannot give. Use "
            "missing='mean', or pass the whole data or a list of batches."
        )
    check_choice("missing", missing, ("raise", "mean"))
    if shards := shards_of(X, layout):
        from anypca._centring.ranks import failing_together

        with failing_together(shards.groups):
            weights = shards.per_row(weights)
            total = moments_of(shards.local, weights, missing, device, progress, layout)
        return functools.reduce(Moments.all_reduce, shards.groups, total)
    opened, gaps = open_batch(X, layout=layout), missing == "mean"
    rows, width = opened.data.shape
    refuse_too_wide(width)
    target = None if device is None else backend_at(device)
    backend, summed = target or opened.backend, None
    waiting: tuple[Array, ...] = ()
    waits = patient and not progress and weights is None and 0 < rows < _small_batch(backend, width)
    with backend.guard(0 if waits else rows * width, opened.destination):
        source = as_source(opened, weights, target, progress)
        if waits and isinstance(source, DenseSource):
            copy = backend.xp.astype(source.data[...], source.dtype, copy=True)
            if not math.isfinite(backend.total(copy)):
                refuse_bad_cells(backend, copy, gaps, names=source.facts.names)
            waiting = (copy,)
        elif source.count.rows:
            summed = _measure(source, gaps)
    is_float32, destination = source.dtype == backend.xp.float32, target or opened.destination
    labels = (opened.n_features, opened.names, opened.table_library)
    sums: Any = (is_float32, gaps, summed, waiting, opened.grain, opened.layout)
    return Moments(*labels, backend, destination, *sums)


def sum_batches(batches: Iterable[Batch], missing: str, device: Any, progress: bool) -> Moments:
    total: Moments | None = None
    with progress_bar(progress, "PCA", None, "rows") as advance:
        for opened, number, start, weights in batches:
            with naming_batch(number, start):
                part = moments_of(opened, weights, missing, device)
                total = total + part if total else part
            if advance:
                advance(opened.shape[0])
    assert total is not None
    return total


class MomentsSource(Source):
    """Moments as the solvers' source: a scatter matrix with no rows behind it."""

    has_rows = has_columns = False
    prefers_wide = True

    def __init__(self, moments: Moments) -> None:
        backend, self.statistics = moments._backend, moments._statistics
        count = self.statistics.count if self.statistics else Count(0, 0.0)
        names = kept_names(moments.feature_names, moments._layout)
        facts = Facts(Passes(count=1), names, moments._grains(), layout=moments._layout)
        dtype = backend.float_of(moments._is_float32)
        super().__init__(backend, (count.rows, moments._width), dtype, facts, count=count)
        self.cells = moments.n_features**2

    def summed(self, gaps: bool) -> Statistics:
        assert self.statistics is not None
        if self.statistics.present is not None and not gaps:
            raise ValueError(
                "These moments have missing cells (NaN); fit them with missing='mean'."
            )
        return self.statistics
