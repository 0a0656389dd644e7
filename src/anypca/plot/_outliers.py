"""The two distances of each row, and what makes up those of one."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from anypca._backends import HostArray
from anypca._data.opened import Input
from anypca._data.uses import host_rows
from anypca._model import PCAModel
from anypca._model.rows import opened_flat
from anypca._options import check_whole
from anypca.plot import _canvas, _data
from anypca.plot._canvas import BLUE, RED
from anypca.plot._names import Names

_MAX_NAMES = 20
#: From this multiple of its limit on, a distance gets a logarithmic scale.
_FAR = 10


def outliers(
    model: Any,
    X: Any,
    *,
    alpha: float = 0.05,
    names: Any = None,
    row: Any = None,
    top: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw Hotelling's T² against the Q residual, with both limits, and name the flagged rows.

    Parameters
    ----------
    model : PCAModel or PCA
    X : rows of shape (n, d)
    alpha : float
        As for `PCAModel.outliers`.
    names : array of shape (n,), optional
        By default a table's index, or the rows' places. The 20 farthest out are written.
    row : name or int, optional
        A number is a place, unless a row has it as its name.
        Adds a panel with this row's `top` largest contributions, which is then the one returned.
    top : int
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> X = load_iris().data
    >>> anypca.plot.outliers(anypca.fit(X, 2), X).get_ylabel()
    'Q residual'
    """
    model = _data.model_of(model)
    opened, bare = opened_flat(model, X)
    found, name_of = model.outliers(bare, alpha), _data.namer(opened, names)
    place = None if row is None else _data.place_of(opened, row, names, by_name=True)
    top, limits = check_whole("top", top, least=1), np.array([found.t2_limit, found.q_limit])
    points = np.stack([_data.on_host(found.t2), _data.on_host(found.q)], axis=1)
    flagged, ratios = np.max(points > limits, axis=1), points / np.where(limits > 0, limits, 1)
    ax, *beside = _canvas.panels(
        ax, 1, 1 if place is None else 2, None if place is None else (10, 4.5)
    )
    named = np.flatnonzero(flagged)
    named = named[np.argsort(-ratios[named].max(axis=1))[:_MAX_NAMES]]
    if place is not None:
        named = np.r_[place, named[named != place]]
    shown = _data.sample(points, np.isin(np.arange(len(points)), named))
    _data.note_sample(ax, len(shown), len(points))
    style = _canvas.dot_style(len(shown))
    keys: list[Any] = [
        ax.scatter(
            *points[shown[flagged[shown] == is_flagged]].T, color=colour, marker=shape, **style
        )
        for is_flagged, colour, shape in ((False, BLUE, "o"), (True, RED, "^"))
    ]
    ax.axvline(limits[0], color="0.3", linestyle="--", linewidth=1)
    keys.append(ax.axhline(limits[1], color="0.3", linestyle="--", linewidth=1))
    ax.set(xlabel="Hotelling's T²", ylabel="Q residual")
    for scale, column, limit in zip((ax.set_xscale, ax.set_yscale), ratios.T, limits, strict=True):
        if limit > 0 and column.max(initial=0) > _FAR:
            is_spread = column.min() < 1e-3
            scale("symlog", linthresh=limit / 10) if is_spread else scale("log")
    ax.margins(0.08)
    texts = ["within both", f"flagged ({flagged.sum():,})", f"{100 * (1 - alpha):g}% limits"]
    ax.legend(keys, texts, loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3, frameon=False)
    Names(ax, points[named], list(map(name_of, named)), points[shown])
    if place is None:
        return ax
    ax.scatter(points[place, 0], points[place, 1], s=110, facecolors="none", edgecolors="black")
    _contributions(beside[0], model, bare, place, ratios[place], top)
    _canvas.as_typed(beside[0].title, f"Row {_canvas.shortened(name_of(place))}")
    return beside[0]


def _contributions(
    ax: Axes, model: PCAModel, bare: Input, place: int, ratios: HostArray, top: int
) -> None:
    reduced = _data.on_host_model(model)
    found = reduced.outliers(host_rows(bare, range(place, place + 1)))
    parts = [each[0] for each in (found.t2_contributions, found.q_contributions)]
    shares = np.stack([100 * part / (part.sum() or 1.0) for part in parts])
    # The distance that is further past its limit has more say in the order.
    largest = np.argsort(-(abs(shares) * ratios[:, None]).max(axis=0))[:top]
    kept = model.layout and model.layout.kept
    names = (_data.variable_name(model, at) for at in (largest if kept is None else kept[largest]))
    titles = [
        f"{name}, at {ratio:.2g} × its limit"
        for name, ratio in zip(("T²", "Q"), ratios, strict=True)
    ]
    _canvas.bars(ax, names, list(zip(titles, shares[:, largest], strict=True)))
    ax.set_xlabel("Contribution to the distance (%)")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, frameon=False)
