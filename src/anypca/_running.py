"""Moments that follow a stream of training batches, and the models refreshed from them."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from anypca._backends import Array, backend_of
from anypca._fit import fit_with
from anypca._model import PCAModel
from anypca._moments import Moments, moments_of
from anypca._options import Options
from anypca._statistics import Count, Statistics


def from_parts(count: Count, origin: Array, offset: Array, scatter: Array) -> Statistics:
    return Statistics(count, origin, offset, backend_of(scatter).diagonal(scatter), scatter)


def of_batch(rows: Array) -> Statistics | None:
    """Return the statistics of some rows, or None if there are none or any is not finite."""
    be = backend_of(rows)
    if not rows.shape[0] or not be.all(be.xp.isfinite(rows)):
        return None
    found = moments_of(rows, None, "raise")._statistics()
    assert found is not None
    if found.unit is not None:
        found = found.in_units(found.backend.xp.ones_like(found.unit))
        if not math.isfinite(found.backend.total(found.squares)):
            return None
    parts = (be.adopt(x, found.backend) for x in (found.origin, found.offset, found.scatter))
    return from_parts(found.count, *parts)


def of_model(model: PCAModel) -> Statistics:
    """Return the statistics of rows that would have exactly the model's covariance."""
    n, mean = model.n_samples, model.column_mean
    scatter = model.covariance() * (n - 1)
    if not model.centered:
        scatter = backend_of(mean).add_outer(scatter, -n * mean, mean)
    return from_parts(Count(n, float(n)), mean * 1, mean * 0, scatter)


def of_ranks(heads: Sequence[tuple[int, Array, Array]], scatter: Array) -> Statistics | None:
    """Merge batches, given each one's rows, origin and offset, and the sum of their scatters."""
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
    be, axes = backend_of(previous), model.components
    turned = be.xp.sum(axes * previous, axis=-1, keepdims=True) < 0
    return model._with(components=be.xp.where(turned, -axes, axes))
