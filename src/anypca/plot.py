"""Plots of a model, with matplotlib. Each draws on `ax`, or on a new figure, and returns the axes.

Components are counted from 0, as in ``model.components``; the axis labels say PC1, PC2 and so on.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator

from anypca._backends import HostArray, backend_of
from anypca._data.inputs import host_rows
from anypca._data.weights import in_row_order
from anypca._model import PCAModel, analysis

__all__ = ["biplot", "correlation_circle", "reconstruction", "scores", "scree"]

#: More points than this only make a blot, so a sample is drawn.
_MAX_POINTS = 20_000
_MAX_GROUPS = 20
_ARROW = "0.15"


def scree(model: PCAModel, *, threshold: float | None = 0.95, ax: Axes | None = None) -> Axes:
    """Draw each component's share of the variance, and the cumulative share.

    Parameters
    ----------
    model : PCAModel
    threshold : float or None
        The share at which a line is drawn, with the count of components that passes it.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import anypca
    >>> anypca.plot.scree(anypca.fit([[0.0, 1.0], [3.0, 4.0], [6.0, 8.0]])).get_ylabel()
    'Share of variance (%)'
    """
    if threshold is not None and not 0 < threshold < 1:
        raise ValueError(f"threshold is a share between 0 and 1, such as 0.95; got {threshold!r}.")
    table, ax = model.summary(), _axes(ax)
    numbers, few = np.arange(1, model.n_components + 1), model.n_components <= 60
    if few:
        ax.bar(numbers, table.percent, color="C0", label="each component")
    else:
        ax.stairs(
            table.percent, np.arange(len(numbers) + 1) + 0.5, fill=True, label="each component"
        )
    ax.plot(
        numbers, table.cumulative, color="C1", marker="o" if few else "", ms=4, label="cumulative"
    )
    if threshold is not None:
        precision = backend_of(model.components).precision(model.components.dtype)
        passed = numbers[table.cumulative / 100 > (precision.beyond(threshold) or 0.0)]
        label = f"{100 * threshold:g}%" + (f", passed at {passed[0]}" if len(passed) else "")
        ax.axhline(100 * threshold, color="0.4", linestyle="--", linewidth=1, label=label)
    ax.set(xlabel="Component", ylabel="Share of variance (%)", ylim=(0, 104))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(loc="center right", frameon=False)
    return ax


def scores(
    model: PCAModel,
    X: Any,
    labels: Any = None,
    *,
    components: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Draw the rows of `X` on two components.

    Above 20,000 rows a sample is drawn, which keeps far outliers and the rare labels.

    Parameters
    ----------
    model : PCAModel
    X : rows of shape (n, d)
    labels : array of shape (n,), optional
        Groups to colour by. Numbers with more than 20 values get a colour bar.
    components : pair of int
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> anypca.plot.scores(anypca.fit(X, 2), X, species).get_xlabel()
    'PC1 (92.5%)'
    """
    _check_pair(model, components)
    unrotated = model._with(whiten=True) if model.whiten == "zca" else model
    points = _on_host(unrotated.transform(X)).reshape(-1, model.n_components)[:, list(components)]
    labels = in_row_order(labels, X.index if hasattr(X, "iloc") else None, "labels")
    colours, names = (None, None) if labels is None else _groups(labels, len(points))
    ax = _plane(model, components, ax)
    shown = _sample(points, None if names is None else colours)
    if len(shown) < len(points):
        ax.set_title(f"{len(shown):,} of {len(points):,} rows", loc="right", fontsize="small")
    (x, y), style = points[shown].T, _dot_style(len(shown))
    if colours is None:
        ax.scatter(x, y, **style)
    elif names is None:
        ax.figure.colorbar(ax.scatter(x, y, c=colours[shown], **style), ax=ax)
    else:
        palette = plt.get_cmap("tab10" if len(names) <= 10 else "tab20")
        ax.scatter(x, y, c=palette(colours[shown]), **style)
        dots = [
            Line2D([], [], marker="o", linestyle="", color=palette(i)) for i in range(len(names))
        ]
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        place: dict[str, Any] = beside if len(names) > 5 else {"loc": "best"}
        legend = ax.legend(dots, [" "] * len(names), fontsize="small", **place)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=name, parse_math=False, usetex=False)
    return ax


def biplot(
    model: PCAModel,
    X: Any,
    labels: Any = None,
    *,
    components: tuple[int, int] = (0, 1),
    top: int = 10,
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
    ax = scores(model, X, labels, components=components, ax=ax)
    tips = _variables(model, analysis.loadings)[:, list(components)]
    points = np.asarray(ax.collections[-1].get_offsets())
    reach = np.quantile(np.hypot(*points.T), 0.98)
    tips = tips * (reach / (np.hypot(*tips.T).max() or 1.0))
    ax.update_datalim(1.1 * tips)
    ax.set_aspect("equal", adjustable="datalim")
    ax.autoscale_view()
    _arrows(ax, model, tips, top)
    return ax


def correlation_circle(
    model: PCAModel, *, components: tuple[int, int] = (0, 1), top: int = 12, ax: Axes | None = None
) -> Axes:
    """Draw each variable's correlations with two components, and name the `top` strongest.

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> anypca.plot.correlation_circle(anypca.fit(load_iris().data, 2, scale=True)).get_xlabel()
    'PC1 (73.0%)'
    """
    _check_pair(model, components)
    ax = _plane(model, components, ax)
    tips = _variables(model, analysis.correlations)[:, list(components)]
    ax.add_patch(Circle((0, 0), 1, fill=False, color="0.6"))
    ax.scatter(tips[:, 0], tips[:, 1], s=6, color="0.6", linewidths=0)
    ax.set_aspect("equal", adjustable="datalim")
    ax.autoscale_view()
    _arrows(ax, model, tips, top)
    return ax


def reconstruction(
    model: PCAModel, X: Any, *, row: int | None = None, ax: Axes | None = None
) -> Axes:
    """Draw data against what the components keep of it.

    Two columns are drawn as two clouds of points. For more, each cell is drawn against its
    reconstruction, both centred and scaled. With `row`, that row is drawn along the columns.

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> X = load_iris().data
    >>> anypca.plot.reconstruction(anypca.fit(X, 2), X).get_ylabel()
    'Reconstruction from 2 components (97.8%)'
    """
    table, count = model.summary(), model.n_components
    kept = f"Reconstruction from {count} component{'s' * (count != 1)} ({table.percent.sum():.1f}%)"
    model = model.to(np.empty(0))
    most = _MAX_POINTS // (1 if model.n_features == 2 else model.n_features) + 1
    original = host_rows(X, model.feature_names, most, row)
    rebuilt, ax = model.inverse_transform(model.transform(original)), _axes(ax)
    if row is not None:
        ax.plot(original[0], color="0.5", label=f"Row {row}")
        ax.plot(rebuilt[0], color="C1", label=kept)
        ax.set(xlabel="Column", ylabel="Value")
        if model.feature_names and model.n_features <= 30:
            ticks = range(model.n_features)
            names = [_name(model, column) for column in ticks]
            ax.set_xticks(ticks, names, rotation=90, parse_math=False, usetex=False)
    elif model.n_features == 2:
        ax.scatter(*original.T, color="0.6", label="Original", **_dot_style(len(original)))
        ax.scatter(*rebuilt.T, color="C1", label=kept, **_dot_style(len(original)))
        ax.set_xlabel(_name(model, 0), parse_math=False, usetex=False)
        ax.set_ylabel(_name(model, 1), parse_math=False, usetex=False)
    else:
        cells = [((part - model.mean) / model.scale).ravel() for part in (original, rebuilt)]
        ax.scatter(*cells, **_dot_style(original.size))
        ax.axline((0, 0), slope=1, color="0.4", linewidth=1, label="exact")
        ax.set(xlabel="Original, centred" + " and scaled" * model.scaled, ylabel=kept)
    ax.legend(loc="best", fontsize="small")
    return ax


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _on_host(values: Any) -> HostArray:
    return np.asarray(backend_of(values).to_numpy(values))


def _variables(model: PCAModel, table: Any) -> HostArray:
    with backend_of(model.components).guard():
        return _on_host(table(model))


def _name(model: PCAModel, column: int) -> str:
    return str(model.feature_names[column]) if model.feature_names else f"x{column}"


def _check_pair(model: PCAModel, components: tuple[int, int]) -> None:
    analysis.refuse_stack(model, "A plot")
    if len(components) != 2 or not all(0 <= index < model.n_components for index in components):
        raise ValueError(
            f"components must be two indices from 0 to {model.n_components - 1}; got {components}. "
            "Choose among the model's components, or fit more."
        )


def _plane(model: PCAModel, components: tuple[int, int], ax: Axes | None) -> Axes:
    table, ax = model.summary(), _axes(ax)
    x, y = (f"{table.component[index]} ({table.percent[index]:.1f}%)" for index in components)
    ax.set(xlabel=x, ylabel=y)
    for line in (ax.axhline, ax.axvline):
        line(0, color="0.85", linewidth=0.8, zorder=0)
    return ax


def _groups(labels: Any, rows: int) -> tuple[HostArray, list[str] | None]:
    """Return each row's group and the groups' names or, for a continuous label, its values."""
    labels = _on_host(labels).reshape(-1)
    if len(labels) != rows:
        raise ValueError(f"There are {len(labels)} labels for {rows} rows; pass one each.")
    numeric = labels.dtype.kind in "fiub"
    names, groups, sizes = np.unique(
        labels if numeric else labels.astype(str), return_inverse=True, return_counts=True
    )
    if len(names) <= _MAX_GROUPS:
        return groups, [str(name) for name in names]
    if numeric:
        return labels, None
    by_size = np.argsort(-sizes, kind="stable")
    named = [str(name) for name in names[by_size[: _MAX_GROUPS - 1]]]
    return np.minimum(np.argsort(by_size), len(named))[groups], [*named, "(other)"]


def _sample(points: HostArray, groups: HostArray | None) -> HostArray:
    """Return the rows to draw, shuffled so that no group hides another."""
    order = np.random.default_rng(0).permutation(len(points))
    if len(points) <= _MAX_POINTS:
        return order
    distances = np.abs(points / (points.std(axis=0) + np.finfo(points.dtype).tiny)).max(axis=1)
    chosen = np.zeros(len(points), bool)
    farthest = np.argpartition(distances, -200)[-200:]
    # Only those that stand apart: a cloud's own edge would look like another cluster.
    chosen[farthest] = distances[farthest] > 1.5 * np.quantile(distances, 0.99)
    if groups is not None:
        chosen |= (np.bincount(groups) <= 200)[groups]
    return np.concatenate(
        [order[~chosen[order]][: _MAX_POINTS - chosen.sum()], np.flatnonzero(chosen)]
    )


def _dot_style(count: int) -> dict[str, Any]:
    size, alpha = (
        np.interp(np.log10(count + 1), (2, 4.3), ends) for ends in ((28, 4), (0.85, 0.45))
    )
    return {"s": size, "alpha": alpha, "linewidths": 0, "rasterized": count > 2000}


def _make_room(ax: Axes, tips: HostArray, names: list[str]) -> float:
    """Widen the axes to hold names beside these tips, and return the data length of a point."""
    pixels = np.multiply(ax.get_position(original=True).size, ax.figure.bbox.size)
    width, height = pixels * 72 / ax.figure.dpi
    lengths = np.minimum([4.8 * len(name) + 16 for name in names], 0.35 * width)
    (left, right), tall = ax.get_xlim(), float(np.ptp(ax.get_ylim()))
    for _ in range(8):  # A wider view makes each name longer in the data's units.
        point = max((right - left) / width, tall / height)
        ends = tips[:, 0] + np.where(tips[:, 0] < 0, -point, point) * lengths
        left, right = ends.min(initial=left), ends.max(initial=right)
    ax.update_datalim([(left, 0), (right, 0)])
    ax.autoscale_view()
    return float(point)


def _arrows(ax: Axes, model: PCAModel, tips: HostArray, top: int) -> None:
    """Draw and name the longest arrows. On each side, names are stacked so as not to overlap."""
    longest = np.argsort(-np.hypot(*tips.T), kind="stable")[:top]
    line = 11 * _make_room(ax, tips[longest], [_name(model, column) for column in longest])
    high = ax.get_ylim()[1]
    for side in (-1, 1):
        columns = sorted(
            (j for j in longest if (tips[j, 0] >= 0) == (side > 0)), key=lambda j: tips[j, 1]
        )
        if not columns:
            continue
        steps = line * np.arange(len(columns))
        heights = np.maximum.accumulate(tips[columns, 1] - steps) + steps
        heights -= max(np.mean(heights - tips[columns, 1]), heights[-1] + line - high)
        for column, height in zip(columns, heights, strict=True):
            x, y = tips[column]
            ax.annotate(
                "", (x, y), (0, 0), arrowprops={"arrowstyle": "->", "color": _ARROW, "shrinkB": 0}
            )
            ax.annotate(
                _name(model, column),
                (x, y),
                (x + side * line, height),
                ha="left" if side > 0 else "right",
                va="center",
                color=_ARROW,
                fontsize=8,
                zorder=4,
                parse_math=False,
                usetex=False,
                bbox={"color": "white", "alpha": 0.7, "pad": 0.5, "linewidth": 0},
                arrowprops={
                    "arrowstyle": "-",
                    "color": "0.6",
                    "linewidth": 0.5,
                    "relpos": (side < 0, 0.5),
                },
            )
