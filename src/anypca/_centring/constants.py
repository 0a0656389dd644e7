"""Finds the columns that vary only by rounding, which scaling must not blow up."""

import numpy as np

from anypca._accuracy import FARTHEST_GRAINS
from anypca._backends import Array, as_row
from anypca._centring.statistics import Statistics
from anypca._data.base import Block, Source, Walk
from anypca._data.cells import shifted
from anypca._data.sums import column_sums


def only_rounding(source: Source, statistics: Statistics, std: Array) -> Array:
    """Tell which columns have a deviation, and every cell, within a few units of the last place."""
    grain = _grain(source, statistics)
    suspect = (std > 0) & (std <= grain)
    reach = reach_of(source, statistics, std) if source.has_rows else statistics.reach
    return suspect if reach is None else suspect & (reach <= FARTHEST_GRAINS * grain)


def reach_of(source: Source, statistics: Statistics, std: Array) -> Array:
    """Return a distance that some cell of each column reaches, exact enough to judge rounding.

    Among many rows one real step has a small deviation too, so doubtful columns take a pass.
    """
    backend, xp, farthest = (
        source.backend,
        source.backend.xp,
        FARTHEST_GRAINS * _grain(source, statistics),
    )
    if not (source.traced or bool(xp.any((std > 0) & (std <= farthest)))):
        return std

    def far_cells(block: Block) -> tuple[Array]:
        cells = shifted(backend, block.data, statistics.origin, statistics.unit)
        steps = xp.abs(cells - as_row(statistics.offset))
        far = backend.cast(steps > as_row(farthest), backend.wide)
        return (column_sums(backend, block.row_weights(backend, backend.wide), far),)

    (far,) = source.sum(far_cells, Walk(backend.wide, dense=True))
    return xp.where(far > 0, 2 * farthest, std)


def _grain(source: Source, statistics: Statistics) -> Array:
    backend, grain = source.backend, source.facts.grain
    grain = grain if type(grain) is float else backend.from_numpy(np.asarray(grain))
    return backend.xp.abs(statistics.mean) * grain
