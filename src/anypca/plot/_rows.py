"""The rows on two components."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.dates import date2num
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.patches import Ellipse
from matplotlib.patheffects import withStroke

from anypca._backends import HostArray
from anypca._model import analysis, limits
from anypca._model.rows import flat_rows
from anypca.plot import _canvas, _data
from anypca.plot._canvas import COLOURS, DASHES, MARKERS
from anypca.plot._names import Names
from anypca.plot._variables import arrows

_MAX_GROUPS, _MAX_NAMES = 20, 60
#: A group of up to so many rows is drawn whole in a sample.
_RARE = 200


def scores(
    model: Any,
    X: Any,
    labels: Any = None,
    *,
    components: tuple[int, int] = (0, 1),
    names: Any = None,
    ellipses: bool | float = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the rows of `X` on two components.

    Above 20,000 rows a sample is drawn, which keeps far outliers and the rare labels.

    Parameters
    ----------
    model : PCAModel or PCA
    X : rows of shape (n, d)
    labels : array of shape (n,), optional
        Groups to colour by. Fractions, and over 20 numbers or dates, get a colour bar.
    components : pair of int
    names : True or array of shape (n,), optional
        The rows' names; with True, a table's index. Up to 60 are written, from the outside in.
    ellipses : bool or float
        Draw the ellipse that holds 95%, or this share, of a Gaussian like each group.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> anypca.plot.scores(anypca.fit(X, 2), X, species, ellipses=True).get_xlabel()
    'PC1 (92.5%)'
    """
    model, level = _data.model_of(model), 0.95 if ellipses is True else float(ellipses)
    pair = _data.checked_components(model, components, count=2)
    if not 0 <= level < 1:
        raise ValueError(f"ellipses must be True, False or a share such as 0.9; got {ellipses!r}.")
    every, opened = flat_rows(model, analysis.drawn_scores, X)
    points = _data.on_host(every)[:, pair]
    values = (
        np.zeros(len(points), int) if labels is None else _data.per_row(opened, labels, "labels")
    )
    groups, group_names = _groups(
        values, getattr(getattr(labels, "dtype", None), "categories", None)
    )
    name_of = None if names is None or names is False else _data.namer(opened, names)
    title, ax = getattr(labels, "name", None), _canvas.plane(model, pair, ax)
    shown = _data.sample(points, (np.bincount(groups) <= _RARE)[groups])
    _data.note_sample(ax, len(shown), len(points))
    style = _canvas.dot_style(len(shown))
    if group_names is None:
        is_time, palette = values.dtype.kind == "M", colormaps["viridis"].with_extremes(bad="0.7")
        shades = date2num(values[shown]) if is_time else values[shown]  # type: ignore[no-untyped-call]
        style |= {"c": shades, "cmap": palette}
        dots = ax.scatter(points[shown, 0], points[shown, 1], plotnonfinite=True, **style)
        bar = ax.figure.colorbar(dots, ax=ax)
        if is_time:
            bar.ax.yaxis_date()
        _canvas.as_typed(bar.ax.yaxis.label, "Label" if title is None else title)
        bar.solids.set_alpha(1)  # type: ignore[union-attr]
    else:
        keys = _draw_groups(ax, points[shown], groups[shown], len(group_names), style)
        if labels is not None:
            _canvas.legend(ax, keys, group_names, title)
    for group in range(groups.max(initial=0) + 1) if level else ():
        if np.count_nonzero(groups == group) > 2:
            centre, width, height, angle = limits.ellipse(points[groups == group], level)
            look: Any = {"color": COLOURS[group % len(COLOURS)], "ls": DASHES[group % len(DASHES)]}
            look["path_effects"] = [withStroke(linewidth=2.5, foreground="white")]
            ax.add_patch(Ellipse(centre, width, height, angle=angle, fill=False, **look))
    ax.margins(0.08)
    if name_of:
        named = np.argsort(-_data.distances(points))[:_MAX_NAMES]
        Names(ax, points[named], list(map(name_of, named)), points[shown])
    return ax


def _draw_groups(ax: Axes, points: HostArray, groups: HostArray, count: int, style: Any) -> Any:
    """Draw each group in a colour and a shape of its own, and return the keys to them."""
    colours, shapes = (np.resize(each, count) for each in (COLOURS, MARKERS))
    dots = ax.scatter(points[:, 0], points[:, 1], c=to_rgba_array(colours)[groups], **style)
    paths = [
        (m := MarkerStyle(str(shape))).get_path().transformed(m.get_transform()) for shape in shapes
    ]
    dots.set_paths([paths[group] for group in groups] if count > 1 else paths)
    return [
        Line2D([], [], marker=str(m), ls="", color=c) for c, m in zip(colours, shapes, strict=True)
    ]


def _groups(labels: HostArray, categories: Any) -> tuple[HostArray, list[str] | None]:
    """Return each row's group and the groups' names. A continuous label makes one, with no name."""
    if categories is None and labels.dtype.kind in "fiubM":
        names, groups = np.unique(labels, return_inverse=True)
        if len(names) > _MAX_GROUPS or (names.dtype.kind == "f" and np.nansum(names % 1)):
            return np.zeros(len(labels), int), None
        short = np.datetime_as_string(names, "auto") if names.dtype.kind == "M" else names
        return groups, [str(name).removesuffix(".0") for name in short]
    texts = list(map(str, labels.tolist() if labels.dtype.kind in "OU" else labels))
    sizes = Counter(texts)
    many = len(sizes) > _MAX_GROUPS
    order = {} if categories is None else {str(name): at for at, name in enumerate(categories)}
    named = [text for text, _ in sizes.most_common(_MAX_GROUPS - many)]
    named.sort(key=lambda text: (order.get(text, len(order)), text))
    places = dict.fromkeys(sizes, len(named)) | {text: place for place, text in enumerate(named)}
    return np.fromiter(map(places.get, texts), int, len(texts)), named + ["(other)"] * many


def biplot(
    model: Any,
    X: Any,
    labels: Any = None,
    *,
    components: tuple[int, int] = (0, 1),
    top: int = 10,
    ellipses: bool | float = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw `scores`, and over them the `top` longest loadings as arrows on a common scale.

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> anypca.plot.biplot(anypca.fit(X, 2), X, species).get_ylabel()
    'PC2 (5.3%)'
    """
    ax = scores(model, X, labels, components=components, ellipses=ellipses, ax=ax)
    model = _data.model_of(model)
    tips = np.nan_to_num(_data.by_variable(model, analysis.loadings)[:, list(components)])
    reach = np.quantile(np.hypot(*np.asarray(ax.collections[-1].get_offsets()).T), 0.98)
    tips = tips * (reach / (np.hypot(*tips.T).max() or 1.0))
    ax.update_datalim(1.2 * tips)
    ax.set_aspect("equal", adjustable="datalim")
    ax.autoscale_view()
    arrows(ax, model, tips, top)
    return ax
