"""Axes, colours and users' text, as all plots have them."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.text import Text

from anypca._backends import HostArray
from anypca._model import PCAModel

#: Okabe and Ito's colours, which colour-blind readers tell apart. Shapes do so in greyscale.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
MARKERS = ("o", "^", "s", "D", "v", "P", "X", "<", "*", ">", "p")
DASHES = ("-", "--", ":", "-.")
BLUE, RED = COLOURS[0], COLOURS[5]
_LONGEST_NAME = 40


def panels(ax: Axes | None, rows: int, columns: int, size: Any = None) -> list[Axes]:
    """Return a grid of axes in the place of `ax`, or on a new figure of this `size`."""
    if ax is None:
        grid = plt.subplots(rows, columns, squeeze=False, figsize=size, layout="constrained")
        return list(grid[1].flat)
    if rows == columns == 1:
        return [ax]
    if (place := ax.get_subplotspec()) is None:
        raise ValueError("This plot has several panels, so ax must be a subplot. Or leave it out.")
    cells = place.subgridspec(rows, columns)
    first, *others = (cells[index] for index in range(rows * columns))
    ax.set_subplotspec(first)
    return [ax, *map(ax.figure.add_subplot, others)]


def axes(ax: Axes | None, size: Any = None) -> Axes:
    return panels(ax, 1, 1, size)[0]


def titled(model: PCAModel, component: int) -> str:
    table = model.summary()
    return f"{table.component[component]} ({table.percent[component]:.1f}%)"


def plane(model: PCAModel, pair: Sequence[int], ax: Axes | None, size: Any = None) -> Axes:
    ax = axes(ax, size)
    ax.set(xlabel=titled(model, pair[0]), ylabel=titled(model, pair[1]))
    for line in (ax.axhline, ax.axvline):
        line(0, color="0.85", linewidth=0.8, zorder=0)
    return ax


def dot_style(count: int) -> dict[str, Any]:
    size, alpha = (np.interp(np.log10(count + 1), (2, 4.3), ends) for ends in ((28, 4), (0.9, 0.5)))
    return {"s": size, "alpha": alpha, "linewidths": 0, "rasterized": count > 2000}


def legend(ax: Axes, handles: Sequence[Any], names: Sequence[str], title: Any = None) -> None:
    """Draw a legend beside the axes if the figure makes room for it, and else inside them."""
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    figure: Any = ax.figure
    place: dict[str, Any] = beside if figure.figure.get_layout_engine() else {"loc": "best"}
    # A name that starts with an underscore would be left out.
    drawn = ax.legend(handles, [" "] * len(names), fontsize="small", title=title and " ", **place)
    for text, name in zip([*drawn.get_texts(), drawn.get_title()], [*names, title], strict=True):
        as_typed(text, "" if name is None else name)


def bars(ax: Axes, names: Iterable[str], series: Sequence[tuple[str, HostArray]]) -> None:
    """Draw named horizontal bars, the first at the top."""
    places, height = np.arange(len(series[0][1])), 0.8 / len(series)
    for index, (label, values) in enumerate(series):
        ax.barh(
            places - 0.4 + (index + 0.5) * height, values, height, color=COLOURS[index], label=label
        )
    ax.axvline(0, color="0.2", linewidth=0.8)
    ax.set_ylim(len(places) - 0.4, -0.6)
    named_ticks(ax.yaxis, names)


def named_ticks(axis: Any, names: Iterable[str], **style: Any) -> None:
    texts = list(map(shortened, names))
    axis.set_ticks(range(len(texts)), texts, **style)
    for label, text in zip(axis.get_ticklabels(), texts, strict=True):
        as_typed(label, text)


def image(ax: Axes, model: PCAModel, values: HostArray, **style: Any) -> Any:
    """Draw one value for each feature of two axes: as a map if they have numeric coordinates."""
    layout, places = model.layout, image_axes(model)
    assert layout is not None
    grid = values.reshape([model.feature_shape[place] for place in places])
    coords = [np.asarray(layout.coords[at]) for at in places] if layout.coords else []
    ax.set_facecolor("0.7")  # Columns that were left out are NaN.
    if not coords or not all(map(_is_monotonic, coords)):
        ax.set(xticks=[], yticks=[])
        return ax.imshow(grid, interpolation="nearest", **style)
    for label, place in zip((ax.yaxis.label, ax.xaxis.label), places, strict=True):
        as_typed(label, (layout.axes or ())[place])
    return ax.pcolormesh(coords[1], coords[0], grid, shading="nearest", rasterized=True, **style)


def _is_monotonic(values: HostArray) -> bool:
    numeric = values.dtype.kind in "fiu" and values.ndim == 1
    return numeric and abs(np.sign(np.diff(values.astype(float))).sum()) == len(values) - 1


def image_axes(model: PCAModel) -> list[int]:
    """Return the two feature axes that make a picture, or none."""
    places = [place for place, size in enumerate(model.feature_shape) if size > 1]
    return places if len(places) == 2 else []


def shortened(name: Any) -> str:
    text = str(name)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


def as_typed(text: Text, words: Any) -> Text:
    """Set users' words: as plain text, and in any installed font that has their characters."""
    font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
    lacking = sorted(
        {each for each in str(words) if each.isprintable() and not font.get_char_index(ord(each))}
    )
    families = dict.fromkeys([*text.get_fontfamily(), *filter(None, map(_family_with, lacking))])
    text.set(text=str(words), parse_math=False, usetex=False, fontfamily=list(families))
    return text


def _family_with(character: str) -> str | None:
    fonts = _installed(len(font_manager.fontManager.ttflist))
    return next((name for name, codes in fonts if ord(character) in codes()), None)


@functools.lru_cache(maxsize=1)
def _installed(_: int) -> list[tuple[str, Any]]:
    """Return the family of each of so many fonts, with a function that gives its characters."""

    def codes(path: str) -> Any:
        try:
            return frozenset(font_manager.get_font(path).get_charmap())
        except (OSError, RuntimeError):  # Bitmap and damaged fonts cannot be opened.
            return ()

    # Regular faces come first. The last resort font has a box for every character.
    fonts = [each for each in font_manager.fontManager.ttflist if "Last Resort" not in each.name]
    fonts.sort(key=lambda f: (f.weight != 400, f.style != "normal", "Sans" not in f.name, f.name))
    return [(each.name, functools.cache(functools.partial(codes, each.fname))) for each in fonts]
