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
    be, xp, farthest = source.be, source.be.xp, FARTHEST_GRAINS * _grain(source, statistics)
    if not (source.traced or bool(xp.any((std > 0) & (std <= farthest)))):
        return std

    def far_cells(block: Block) -> tuple[Array]:
        steps = xp.abs(shifted(be, block.data, statistics.mean, statistics.unit))
        far = be.cast(steps > as_row(farthest), be.wide)
        return (column_sums(be, block.row_weights(be, be.wide), far),)

    (far,) = source.sum(far_cells, Walk(be.wide, dense=True))
    return xp.where(far > 0, 2 * farthest, std)


def _grain(source: Source, statistics: Statistics) -> Array:
    be, grain = source.be, source.facts.grain
    grain = grain if type(grain) is float else be.from_numpy(np.asarray(grain))
    return be.xp.abs(statistics.mean) * grain
