"""Names beside points, placed so that none overlaps another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patheffects import withStroke
from matplotlib.transforms import IdentityTransform

from anypca._backends import HostArray
from anypca.plot._canvas import as_typed, shortened

#: In points: the gaps between a point and its name that are tried, and the least with a line.
_GAPS, _LINE_FROM = np.array([3, 7, 13, 20, 30, 42, 58, 80]), 10
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
#: What a place costs, in points of gap: covering a point, and lying towards the origin.
_COVERING, _INWARDS = 12, 4
_MAX_AVOIDED = 500


class Names(Artist):
    """Places its texts whenever it is drawn, so that they suit the figure's final size.

    The first names get the best places. One that finds none is hidden.
    """

    def __init__(
        self, ax: Axes, points: HostArray, names: Sequence[Any], avoided: HostArray
    ) -> None:
        super().__init__()
        self.ax, self.points, self.avoided = ax, points, avoided[-_MAX_AVOIDED:]
        style: dict[str, Any] = {"fontsize": 8, "ha": "center", "va": "center", "zorder": 5}
        style |= {"textcoords": "offset points", "in_layout": False, "color": "0.1"}
        style["path_effects"] = [withStroke(linewidth=2, foreground="white")]
        self.texts = [
            as_typed(ax.annotate("", tuple(point), (0, 0), **style), shortened(name))
            for point, name in zip(points, names, strict=True)
        ]
        self.set(zorder=4, in_layout=False)
        ax.add_artist(self)

    def draw(self, renderer: Any) -> None:
        unit, to_pixels = renderer.points_to_pixels(1.0), self.ax.transData.transform
        frame, avoided = self.ax.bbox.get_points(), to_pixels(self.avoided)
        ways = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
        gaps, ways = np.repeat(_GAPS, len(ways)), np.tile(ways, (len(_GAPS), 1))
        taken, lines = np.empty((0, 4)), []
        for text, point in zip(self.texts, to_pixels(self.points), strict=True):
            text.set(visible=True, position=(0, 0))
            half = np.divide(text.get_window_extent(renderer).size, 2) + unit
            ends = point + ways * gaps[:, None] * unit
            centres = ends + half * np.clip(2 * ways, -1, 1)
            free = ((centres - half >= frame[0]) & (centres + half <= frame[1])).all(axis=1)
            free &= ~(abs(centres[:, None] - taken[:, :2]) < half + taken[:, 2:]).all(2).any(1)
            covered = (abs(centres[:, None] - avoided) < half + 2 * unit).all(2).sum(1)
            outwards = point - to_pixels((0, 0))
            outwards = np.nan_to_num(outwards / (np.hypot(*outwards) or 1))
            costs = gaps + _COVERING * np.minimum(covered, 3) - _INWARDS * ways @ outwards
            best = np.argmin(np.where(free, costs, np.inf))
            text.set(visible=bool(free[best]), position=tuple((centres[best] - point) / unit))
            if free[best]:
                taken = np.vstack([taken, [*centres[best], *half]])
                lines += [[point, ends[best]]] * int(gaps[best] >= _LINE_FROM)
        leaders = LineCollection(
            lines, colors="0.45", linewidths=0.5, transform=IdentityTransform()
        )
        leaders.set_figure(self.ax.figure)
        leaders.draw(renderer)
