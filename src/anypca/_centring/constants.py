"""Finds the columns that vary only by rounding, which scaling must not blow up."""

from collections.abc import Iterable

import numpy as np

from anypca._accuracy import WIDEST_GRAINS
from anypca._backends import Array, as_row
from anypca._centring.statistics import Statistics
from anypca._data.base import Block, Source, Walk
from anypca._data.cells import shifted
from anypca._ledger import fetched, on


def only_rounding(source: Source, statistics: Statistics, std: Array) -> Array:
    """Tell which columns have a deviation, and a range, of a few units in their last place."""
    grain = _grain(source, statistics)
    suspect = (std > 0) & (std <= grain)
    low, high = statistics.low, statistics.high
    if source.has_rows:
        low, high = extremes(source, statistics, std)
    return (
        suspect if low is None or high is None else suspect & (high - low <= WIDEST_GRAINS * grain)
    )


def extremes(source: Source, statistics: Statistics, std: Array) -> tuple[Array, Array]:
    """Return each column's lowest and highest cell, or inner bounds where those settle the matter.

    Among many rows one real step has a small deviation too, so doubtful columns take a pass.
    """
    backend, xp, mean = source.backend, source.backend.xp, statistics.mean
    doubtful = (std > 0) & (2 * std <= WIDEST_GRAINS * _grain(source, statistics))
    if not (source.traced or bool(source.ledger.xp.any(doubtful))):
        return mean - std, mean + std
    mean, unit = on(backend, mean), on(backend, statistics.unit)

    def of_block(block: Block) -> tuple[Array, Array]:
        cells = shifted(backend, block.data, xp.zeros_like(mean), unit)
        counted = ~xp.isnan(cells) & (block.row_weights(backend, backend.wide)[:, None] > 0)
        cells = xp.where(counted, cells, as_row(mean))
        return xp.min(cells, axis=-2), xp.max(cells, axis=-2)

    def visit(blocks: Iterable[Block]) -> list[Array]:
        low = high = mean
        for block in blocks:
            least, greatest = of_block(block)
            low, high = xp.minimum(low, least), xp.maximum(high, greatest)
        return [low, high]

    bounds = xp.stack(source.fold(visit, Walk(backend.wide, dense=True)))
    low, high = fetched(source.ledger, xp.min(bounds, axis=0), xp.max(bounds, axis=0))
    return low, high


def _grain(source: Source, statistics: Statistics) -> Array:
    backend, grain = source.ledger, source.facts.grain
    grain = grain if type(grain) is float else backend.from_numpy(np.asarray(grain))
    return backend.xp.abs(statistics.mean) * grain
