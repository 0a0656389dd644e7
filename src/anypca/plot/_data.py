"""Models, rows and their labels, checked and brought to the host."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from anypca._backends import HostArray, backend_of
from anypca._data.opened import Input
from anypca._layout import Layout
from anypca._model import PCAModel, analysis

#: More points than this only make a blot, so a sample is drawn.
MAX_POINTS = 20_000


def model_of(given: Any) -> PCAModel:
    model = given.model_ if hasattr(type(given), "model_") else given
    if not isinstance(model, PCAModel):
        raise TypeError(
            f"A plot takes a PCAModel or a fitted anypca.PCA first; got {type(given).__name__}."
        )
    analysis.refuse_stack(model, "A plot")
    return model


def checked_components(model: PCAModel, components: Any, count: int | None = None) -> list[int]:
    chosen = list(components) if np.iterable(components) else [components]
    known = all(
        isinstance(each, Integral) and 0 <= int(each) < model.n_components for each in chosen
    )
    if not (chosen and known and count in (None, len(chosen))):
        raise ValueError(
            f"components must be {'two ' * bool(count)}indices from 0 to {model.n_components - 1}; "
            f"got {components!r}. Choose among the model's components, or fit more."
        )
    return list(map(int, chosen))


def on_host(values: Any) -> HostArray:
    values = values.compute() if hasattr(values, "dask") else values
    return np.asarray(backend_of(values).to_numpy(values))


def by_variable(model: PCAModel, table: Any) -> HostArray:
    """Return a (d, k) table, with NaN for the columns that were left out."""
    return on_host(analysis.by_variable(model, table, np.nan))


def variable_name(model: PCAModel, column: int) -> str:
    if model.feature_names:
        return str(model.feature_names[column])
    places = np.unravel_index(column, model.feature_shape)
    coords = (model.layout and model.layout.coords) or [None] * len(places)
    parts = [str(labels[at] if labels else at) for labels, at in zip(coords, places, strict=True)]
    return f"x{column}" if len(parts) == 1 else f"({', '.join(parts)})"


def per_row(opened: Input, values: Any, what: str) -> HostArray:
    """Return one of these `values` for each row, matched by label where both have them."""
    rows = int(np.prod(opened.shape[:-1]))
    size = int(np.prod(values.shape)) if hasattr(values, "shape") else len(values)
    if size != rows and not hasattr(values, "dims"):
        raise ValueError(f"There are {size} {what} for {rows} rows; pass one each.")
    values = opened.per_row(values, what) if hasattr(values, "shape") else values
    if isinstance(values, Sequence) and isinstance(values[0], tuple):
        values = list(map(str, values))
    return on_host(values).reshape(-1)


def _row_names(opened: Input, names: Any) -> Any:
    return (
        opened.index
        if names is None or isinstance(names, bool)
        else per_row(opened, names, "names")
    )


def namer(opened: Input, names: Any) -> Callable[[Any], str]:
    """Return the function that names a row: by these `names`, its table's index, or its place."""
    known = _row_names(opened, names)
    return lambda row: str(row if known is None else known[row]).removesuffix(" 00:00:00")


def place_of(opened: Input, row: Any, names: Any = None, by_name: bool = False) -> int:
    """Return the place of a row that is given by its place or its name, preferably `by_name`."""
    count, known, places = int(np.prod(opened.shape[:-1])), _row_names(opened, names), []
    if isinstance(known, np.ndarray):
        places = np.flatnonzero(known == row).tolist()
    elif known is not None and row in known:
        places = np.atleast_1d(np.arange(count)[known.get_loc(row)]).tolist()
    if isinstance(row, Integral) and -count <= int(row) < count and not (by_name and places):
        places = [int(row) % count]
    if len(places) != 1:
        raise ValueError(
            f"There {'are several rows' if places else 'is no row'} {row!r} among {count} rows. "
            "Pass a row's place, or a name that one row has."
        )
    return places[0]


def sample(points: HostArray, chosen: HostArray) -> HostArray:
    """Return the rows to draw, shuffled so that no group hides another, with all those `chosen`."""
    order = np.random.default_rng(0).permutation(len(points))
    if len(points) <= MAX_POINTS:
        return order
    reach, chosen = distances(points), chosen.copy()
    farthest = np.argpartition(reach, -200)[-200:]
    # Only those that stand apart: a cloud's own edge would look like another cluster.
    chosen[farthest] |= reach[farthest] > 1.5 * np.quantile(reach, 0.99)
    return np.concatenate(
        [order[~chosen[order]][: MAX_POINTS - chosen.sum()], np.flatnonzero(chosen)]
    )


def distances(points: HostArray) -> HostArray:
    x, y = (each / (each.std() or 1.0) for each in points.T)
    reach: HostArray = np.hypot(x, y)
    return reach


def note_sample(ax: Any, shown: int, rows: int) -> None:
    if shown < rows:
        ax.set_title(f"{shown:,} of {rows:,} rows", loc="right", fontsize="small")


def on_host_model(model: PCAModel) -> PCAModel:
    """Return the model of a plain NumPy matrix of the columns that were not left out."""
    reduced = model.to(np.empty(0))._reduced()
    weight = reduced.layout and reduced.layout.weight
    return reduced._with(layout=Layout(weight=weight) if weight else None)
