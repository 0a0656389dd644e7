"""Moments that follow a stream of training batches, and the models refreshed from them."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from anypca._backends import Native, backend_of
from anypca._centring.moments import Moments, moments_of
from anypca._centring.statistics import Statistics
from anypca._data.faults import BadCell
from anypca._data.weights import Count
from anypca._fit import fit_with
from anypca._model import PCAModel
from anypca._options import Options


def from_parts(count: Count, origin: Native, offset: Native, scatter: Native) -> Statistics:
    origin, offset, scatter = (_viewed(x) for x in (origin, offset, scatter))
    return Statistics(count, origin, offset, backend_of(scatter).diagonal(scatter), scatter)


def _viewed(x: Native) -> Native:
    """Return the array as the backend that is fastest on its memory sees it."""
    view = backend_of(x).host_view(x)
    return x if view is None else view


def of_batch(rows: Native) -> Statistics | None:
    """Return the statistics of some rows, or None if there are none or any is not finite."""
    try:
        statistics = moments_of(rows, None, "raise", patient=False)._statistics()
    except BadCell:
        return None
    if statistics and backend_of(rows).is_remote:
        from anypca._ledger import beside

        statistics = replace(
            statistics,
            **{
                n: beside(rows, getattr(statistics, n))
                for n in ("origin", "offset", "squares", "scatter", "unit")
            },
            low=None,
            high=None,
        )
    if statistics is None or statistics.unit is None:
        return statistics
    with statistics.backend.guard():
        statistics = replace(
            statistics.in_units(statistics.backend.xp.ones_like(statistics.unit)), unit=None
        )
        return statistics if math.isfinite(statistics.backend.total(statistics.squares)) else None


def of_model(model: PCAModel) -> Statistics:
    """Return the statistics of rows that would have exactly the model's covariance."""
    n, mean = model.n_samples, model.column_mean
    scatter = model.covariance() * (n - 1)
    if not model.centered:
        scatter = backend_of(mean).add_outer(scatter, -n * mean, mean)
    return from_parts(Count(n, float(n)), mean * 1, mean * 0, scatter)


def of_ranks(heads: Sequence[tuple[int, Native, Native]], scatter: Native) -> Statistics | None:
    """Merge batches, given each one's rows, origin and offset, and the sum of their scatters."""
    scatter = _viewed(scatter)
    zeros = scatter * 0
    parts = [
        from_parts(Count(n, float(n)), origin, offset, zeros) for n, origin, offset in heads if n
    ]
    if not parts:
        return None
    with backend_of(scatter).guard(scatter.shape[0] ** 2):
        between: Statistics = functools.reduce(operator.add, parts)
    return from_parts(between.count, between.origin, between.offset, between.scatter + scatter)


def blended(running: Statistics, batch: Statistics, momentum: float | None) -> Statistics:
    """Add a batch: as so many more rows, or as the share `momentum` of all weight."""
    with batch.backend.guard(batch.origin.shape[0] ** 2):
        if momentum is None or not running.count.weight:
            return running + batch
        return _weighing(running, 1 - momentum) + _weighing(batch, momentum)


def _weighing(statistics: Statistics, weight: float) -> Statistics:
    rows, before, typical = statistics.count
    factor = weight / before
    count = Count(rows, weight, typical * factor)
    return from_parts(count, statistics.origin, statistics.offset, statistics.matrix * factor)


def refreshed(
    statistics: Statistics, options: Options, previous: Native | None, is_float32: bool
) -> PCAModel:
    """Fit the statistics, with each axis pointing the way that its `previous` one does.

    Components that the rows so far cannot fill are null. `is_float32` says the data was float32.
    """
    count = statistics.count._replace(rows=max(statistics.count.rows, options.n_components))
    model, _ = fit_with(
        Moments._holding(
            replace(statistics, count=count).placed(statistics.backend),
            statistics.backend,
            is_float32,
        ),
        options,
    )
    if previous is None:
        return model
    backend, axes = backend_of(model.components), model.components
    turned = backend.xp.sum(axes * _viewed(previous), axis=-1, keepdims=True) < 0
    return model._with(components=backend.xp.where(turned, -axes, axes))
