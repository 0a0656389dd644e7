"""Data beside what the components keep of it."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from anypca._backends import HostArray
from anypca._data.opened import widened
from anypca._data.uses import host_rows
from anypca._model import PCAModel
from anypca._model.rows import opened_flat
from anypca.plot import _canvas, _data
from anypca.plot._canvas import BLUE, RED
from anypca.plot._variables import FEW, spectrum_axis

_PICTURES = 6


def reconstruction(model: Any, X: Any, *, row: Any = None, ax: Axes | None = None) -> Axes:
    """Draw data against what the components keep of it.

    Two columns are drawn as points, with their reconstruction on the first axis. Two feature axes
    give some originals above their reconstructions. Otherwise each cell is drawn against its
    reconstruction, both centred and scaled.

    Parameters
    ----------
    model : PCAModel or PCA
    X : rows of shape (n, d)
    row : int or name, optional
        Draw this row alone: as a picture, or along the columns.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import anypca
    >>> from sklearn.datasets import load_iris
    >>> X = load_iris().data
    >>> anypca.plot.reconstruction(anypca.fit(X, 2), X).get_ylabel()
    'Reconstruction from 2 components (97.8%)'
    """
    model = _data.model_of(model)
    is_image, is_plane = _canvas.image_axes(model), model.n_features == 2 and row is None
    model = model.truncate(min(1, model.n_components)) if is_plane else model
    (opened, bare), count = opened_flat(model, X), model.n_components
    kept = f"from {count} component{'s' * (count != 1)} ({model.summary().percent.sum():.1f}%)"
    place = _data.place_of(opened, 0 if row is None else row)
    most = _PICTURES if is_image else _data.MAX_POINTS // (1 if is_plane else bare.shape[1]) + 1
    picks = (
        range(bare.shape[0])[:: -(-bare.shape[0] // most)]
        if row is None
        else range(place, place + 1)
    )
    reduced, rows = _data.on_host_model(model), host_rows(bare, picks).astype(float)
    both: Any = (rows, reduced.inverse_transform(reduced.transform(rows)))
    original, rebuilt = (_data.on_host(widened(each, model.layout, np.nan)) for each in both)
    names = [f"Row {_canvas.shortened(_data.namer(opened, None)(at))}" for at in picks[:_PICTURES]]
    if is_image:
        return _pictures(ax, model, original, rebuilt, names, kept)
    ax, kept = _canvas.axes(ax), f"Reconstruction {kept}"
    if row is not None:
        _along_columns(ax, model, original[0], rebuilt[0], [names[0], kept])
        return ax
    style = _canvas.dot_style(len(rows) if is_plane else rows.size)
    if is_plane:
        ax.scatter(*original.T, color="0.65", marker="^", label="Original", **style)
        ax.scatter(*rebuilt.T, color=BLUE, label=kept, **style)
        ax.set_aspect(float(reduced.scale[0] / reduced.scale[-1]), "datalim")
        for column, axis in enumerate((ax.xaxis, ax.yaxis)):
            _canvas.as_typed(axis.label, _data.variable_name(model, column))
    else:
        ax.scatter(
            *(((each - reduced.mean) / reduced.scale).ravel() for each in both), color=BLUE, **style
        )
        ax.axline((0, 0), slope=1, color="0.2", linewidth=1, label="exact")
        ax.set(xlabel="Original, centred" + " and scaled" * model.scaled, ylabel=kept)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, markerscale=1.5)
    return ax


def _along_columns(
    ax: Axes, model: PCAModel, original: HostArray, rebuilt: HostArray, names: list[str]
) -> None:
    places, title = spectrum_axis(model) or (np.arange(model.n_features), "Column")
    order = np.argsort(places)
    lines = ax.plot(places[order], original[order], color="0.5")
    lines += ax.plot(places[order], rebuilt[order], color=RED, linestyle="--")
    ax.set_ylabel("Value")
    _canvas.as_typed(ax.xaxis.label, title)
    if model.feature_names and model.n_features <= FEW:
        _canvas.named_ticks(ax.xaxis, map(str, model.feature_names), rotation=90)
    _canvas.legend(ax, lines, [names[0], names[1].replace(" from", "\nfrom")])


def _pictures(
    ax: Axes | None,
    model: PCAModel,
    original: HostArray,
    rebuilt: HostArray,
    names: list[str],
    kept: str,
) -> Axes:
    panels = _canvas.panels(ax, 2, len(names), (max(4, 1.4 + 1.4 * len(names)), 3.6))
    scale = {"vmin": np.nanmin(original), "vmax": np.nanmax(original), "cmap": "gray"}
    if np.isnan(original).any():  # Cells that were left out are grey.
        scale["cmap"] = "viridis"
    for panel, values in zip(panels, [*original, *rebuilt], strict=True):
        drawn = _canvas.image(panel, model, values, **scale)
        panel.set(xticks=[], yticks=[], xlabel="", ylabel="")
    for panel, name in zip(panels, names, strict=False):
        _canvas.as_typed(panel.set_title("", fontsize="small"), name)
    panels[0].set_ylabel("Original")
    panels[len(names)].set_ylabel(f"Rebuilt {kept}".replace(" comp", "\ncomp"))
    panels[0].figure.colorbar(drawn, ax=panels, label="Value", shrink=0.8)
    return panels[0]
