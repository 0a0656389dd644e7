"""The scree plot."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from anypca._backends import backend_of
from anypca.plot._canvas import BLUE, RED, axes
from anypca.plot._data import model_of

_MAX_BARS = 60
#: Shares under this part of the first would stretch the scale for nothing.
_LOWEST = 1e-6


def scree(model: Any, *, threshold: float | None = 0.95, ax: Axes | None = None) -> Axes:
    """Draw each component's share of the variance, and the cumulative share.

    Above 60 components the shares are a line on a logarithmic scale of their own.

    Parameters
    ----------
    model : PCAModel or PCA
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
    model = model_of(model)
    table, numbers = model.summary(), np.arange(1, model.n_components + 1)
    ax = total = axes(ax)
    if few := len(numbers) <= _MAX_BARS:
        drawn: list[Any] = [ax.bar(numbers, table.percent, color=BLUE, label="each component")]
    else:
        shares = np.where(table.percent > _LOWEST * table.percent[0], table.percent, np.nan)
        drawn = list(ax.semilogy(numbers, shares, color=BLUE, label="each component (left)"))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        total = ax.twinx()
        total.set_ylabel("Cumulative share (%)")
    style: dict[str, Any] = {"marker": "o", "ms": 4} if few else {"linestyle": "-."}
    label = "cumulative" + " (right)" * (not few)
    drawn += total.plot(numbers, table.cumulative, color=RED, label=label, **style)
    if threshold is not None:
        precision = backend_of(model.components).precision(model.components.dtype)
        passed = numbers[table.cumulative / 100 > (precision.beyond(threshold) or 0.0)]
        label = f"{100 * threshold:g}%" + (f", passed at {passed[0]}" if len(passed) else "")
        drawn.append(total.axhline(100 * threshold, color="0.4", linestyle=":", label=label))
    ax.set(xlabel="Component", ylabel="Share of variance (%)")
    total.set_ylim(0, 104)
    ax.xaxis.set_major_locator(
        MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    )
    above: dict[str, Any] = {
        "loc": "lower center",
        "bbox_to_anchor": (0.5, 1),
        "ncols": 3,
        "columnspacing": 1,
    }
    ax.legend(handles=drawn, frameon=False, fontsize="small", **above)
    return ax
