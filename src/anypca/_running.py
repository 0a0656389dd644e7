"""Moments that follow a stream of training batches, and the models refreshed from them."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from anypca._backends import Array, backend_of
from anypca._centring.moments import Moments, moments_of
from anypca._centring.statistics import Statistics
from anypca._data.faults import BadCell
from anypca._data.weights import Count
from anypca._fit import fit_with
from anypca._model import PCAModel
from anypca._options import Options


def from_parts(count: Count, origin: Array, offset: Array, scatter: Array) -> Statistics:
    origin, offset, scatter = (_viewed(x) for x in (origin, offset, scatter))
    return Statistics(count, origin, offset, backend_of(scatter).diagonal(scatter), scatter)


def _viewed(x: Array) -> Array:
    """Return the array as the backend that is fastest on its memory sees it."""
    view = backend_of(x).host_view(x)
    return x if view is None else view


def of_batch(rows: Array) -> Statistics | None:
    """Return the statistics of some rows, or None if there are none or any is not finite."""
    try:
        found = moments_of(rows, None, "raise", patient=False)._statistics()
    except BadCell:
        return None
    if found is None or found.unit is None:
        return found
    with found.backend.guard():
        found = replace(found.in_units(found.backend.xp.ones_like(found.unit)), unit=None)
        return found if math.isfinite(found.backend.total(found.squares)) else None


def of_model(model: PCAModel) -> Statistics:
    """Return the statistics of rows that would have exactly the model's covariance."""
    n, mean = model.n_samples, model.column_mean
    scatter = model.covariance() * (n - 1)
    if not model.centered:
        scatter = backend_of(mean).add_outer(scatter, -n * mean, mean)
    return from_parts(Count(n, float(n)), mean * 1, mean * 0, scatter)


def of_ranks(heads: Sequence[tuple[int, Array, Array]], scatter: Array) -> Statistics | None:
    """Merge batches, given each one's rows, origin and offset, and the sum of their scatters."""
    scatter = _viewed(scatter)
    zeros = scatter * 0
    parts = [
        from_parts(Count(n, float(n)), origin, offset, zeros) for n, origin, offset in heads if n
    ]
    if not parts:
        return None
    between: Statistics = functools.reduce(operator.add, parts)
    return from_parts(between.count, between.origin, between.offset, between.scatter + scatter)


def blended(running: Statistics, batch: Statistics, momentum: float | None) -> Statistics:
    """Add a batch: as so many more rows, or as the share `momentum` of all weight."""
    if momentum is None or not running.count.weight:
        return running + batch
    return _weighing(running, 1 - momentum) + _weighing(batch, momentum)


def _weighing(found: Statistics, weight: float) -> Statistics:
    rows, before, typical = found.count
    factor = weight / before
    count = Count(rows, weight, typical * factor)
    return from_parts(count, found.origin, found.offset, found.matrix * factor)


def refreshed(
    found: Statistics, options: Options, previous: Array | None, single: bool
) -> PCAModel:
    """Fit the statistics, with each axis pointing the way that its `previous` one does.

    Components that the rows so far cannot fill are null. `single` says the data was float32.
    """
    count = found.count._replace(rows=max(found.count.rows, options.n_components))
    model, _ = fit_with(Moments._holding(replace(found, count=count), single), options)
    if previous is None:
        return model
    be, axes = backend_of(model.components), model.components
    turned = be.xp.sum(axes * _viewed(previous), axis=-1, keepdims=True) < 0
    return model._with(components=be.xp.where(turned, -axes, axes))
