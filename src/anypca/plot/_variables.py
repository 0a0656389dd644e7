"""How the variables make up the components."""

import math
import re
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from anypca._backends import HostArray
from anypca._model import PCAModel, analysis
from anypca._options import check_whole
from anypca.plot import _canvas, _data
from anypca.plot._canvas import COLOURS, DASHES
from anypca.plot._names import Names

#: Up to so many variables are not taken for a spectrum.
FEW = 30
_NUMBERED = re.compile(r"(\D*?)(-?\d+(?:\.\d+)?)\s*(\D*)")


def loadings(model: Any, components: Any = None, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """Draw the loadings, in the way that suits the variables.

    Two feature axes give images or maps. Over 30 variables with numeric labels or none give lines,
    as for spectra. Any others give sorted bars.

    Parameters
    ----------
    model : PCAModel or PCA
    components : int or sequence of int, optional
        By default the first six as images, three as lines, or one as bars.
    top : int
        The most bars of a component. They are its largest loadings.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> anypca.plot.loadings(anypca.fit(load_iris().data)).get_xlabel()
    'Loading on PC1 (92.5%)'
    """
    model = _data.model_of(model)
    is_image, along = _canvas.image_axes(model), spectrum_axis(model)
    usual = range(min(6 if is_image else 3 if along else 1, max(1, model.n_components)))
    chosen = _data.checked_components(model, usual if components is None else components)
    table = _data.by_variable(model, analysis.loadings)[:, chosen].T
    titles = [_canvas.titled(model, component) for component in chosen]
    if is_image:
        return _images(ax, model, table, titles)
    if along is None:
        return _bars(ax, model, table, titles, check_whole("top", top, least=1))
    ax, order = _canvas.axes(ax), np.argsort(along[0])
    lines = [
        ax.plot(
            along[0][order], row[order], c=COLOURS[at % len(COLOURS)], ls=DASHES[at % len(DASHES)]
        )[0]
        for at, row in enumerate(table)
    ]
    ax.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    ax.set_ylabel("Loading")
    _canvas.as_typed(ax.xaxis.label, along[1])
    _canvas.legend(ax, lines, titles)
    return ax


def spectrum_axis(model: PCAModel) -> tuple[HostArray, str] | None:
    """Return where many variables lie along an axis, and its title, if their labels say so."""
    names = model.feature_names
    if model.n_features <= FEW:
        return None
    if names is None:
        return np.arange(model.n_features), "Column"
    levels = getattr(names, "levels", ())
    title = str(levels[0].name) if levels and levels[0].name is not None else "Variable"
    if all(isinstance(name, Real) for name in names):
        return np.array(names, float), title
    # Text such as "900 nm" will do, if all of it differs in the number alone.
    parts = [found.groups() for name in names if (found := _NUMBERED.fullmatch(str(name)))]
    if len(parts) < len(names) or len({(before, unit) for before, _, unit in parts}) > 1:
        return None
    before, _, unit = parts[0]
    if before and not unit:  # As in "gene 12", the number is only part of a name.
        return None
    title = (before.strip(" ._") or title) + f" ({unit})" * bool(unit)
    return np.array([float(number) for _, number, _ in parts]), title


def _bars(ax: Axes | None, model: PCAModel, table: HostArray, titles: list[str], top: int) -> Axes:
    height = 1.2 + 0.25 * max(min(top, model.n_features), 6)
    panels = _canvas.panels(ax, 1, len(table), (2.4 + 4 * len(table), height))
    for panel, row, title in zip(panels, table, titles, strict=True):
        largest = np.argsort(-abs(row))[: min(top, np.isfinite(row).sum())]
        largest = largest[np.argsort(-row[largest])]
        _canvas.bars(
            panel, (_data.variable_name(model, at) for at in largest), [(title, row[largest])]
        )
        panel.set_xlabel(f"Loading on {title}")
        if len(largest) < np.isfinite(row).sum():
            note = f"The {len(largest)} largest of {model.n_features:,}"
            panel.set_title(note, loc="right", fontsize="small")
    return panels[0]


def _images(ax: Axes | None, model: PCAModel, table: HostArray, titles: list[str]) -> Axes:
    is_map = bool(model.layout and model.layout.coords)
    columns = min(len(table), math.ceil(len(table) ** 0.5))
    rows, reach = -(-len(table) // columns), np.nanmax(abs(table)) or 1.0
    panels = _canvas.panels(ax, rows, columns, (1 + (2 + is_map) * columns, 0.2 + 2.2 * rows))
    for panel, row, title in zip(panels, table, titles, strict=False):
        drawn = _canvas.image(panel, model, row, cmap="RdBu_r", vmin=-reach, vmax=reach)
        panel.set_title(title, fontsize="medium")
        panel.label_outer()
    for unused in panels[len(table) :]:
        unused.remove()
    panels[0].figure.colorbar(drawn, ax=panels[: len(table)], label="Loading", shrink=0.9)
    return panels[0]


def correlation_circle(
    model: Any, *, components: tuple[int, int] = (0, 1), top: int = 12, ax: Axes | None = None
) -> Axes:
    """Draw each variable's correlations with two components, and name the `top` strongest.

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> anypca.plot.correlation_circle(anypca.fit(load_iris().data, 2, scale=True)).get_xlabel()
    'PC1 (73.0%)'
    """
    model = _data.model_of(model)
    pair = _data.checked_components(model, components, count=2)
    ax = _canvas.plane(model, pair, ax, (5.4, 5.2))
    tips = _data.by_variable(model, analysis.correlations)[:, pair]
    ax.add_patch(Circle((0, 0), 1, fill=False, color="0.6"))
    ax.scatter(tips[:, 0], tips[:, 1], s=6, color="0.6", linewidths=0, rasterized=len(tips) > 2000)
    ticks = np.linspace(-1, 1, 5)
    ax.set(xticks=ticks, yticks=ticks, xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect="equal")
    arrows(ax, model, np.nan_to_num(tips), top)
    return ax


def arrows(ax: Axes, model: PCAModel, tips: HostArray, top: int) -> None:
    """Draw and name the longest arrows."""
    lengths = np.hypot(*tips.T)
    longest = np.argsort(-lengths, kind="stable")[
        : min(check_whole("top", top), np.count_nonzero(lengths))
    ]
    for tip in tips[longest]:
        look = {"arrowstyle": "->", "color": "0.15", "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", tuple(tip), (0, 0), arrowprops=look)
    shafts = (np.linspace(0, 1, 25)[:, None, None] * tips[longest]).reshape(-1, 2)
    Names(ax, tips[longest], [_data.variable_name(model, at) for at in longest], shafts)
