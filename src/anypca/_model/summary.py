"""The variance table."""

import html
from dataclasses import dataclass
from typing import Any

import numpy as np

from anypca._backends import HostArray, backend_of
from anypca._model.arrays import ModelArrays
from anypca._model.rows import component_names

_HEADER = ("component", "variance", "percent", "cumulative")


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """The variance table of a model: text when printed, HTML in a notebook.

    Attributes
    ----------
    component : tuple of str
    variance, percent, cumulative : NumPy array of shape (k,)
        `cumulative` is in percent too.
    """

    component: tuple[str, ...]
    variance: HostArray
    percent: HostArray
    cumulative: HostArray

    def _rows(self) -> list[tuple[str, ...]]:
        columns = zip(self.component, self.variance, self.percent, self.cumulative, strict=True)
        return [(name, f"{a:.6g}", f"{b:.2f}", f"{c:.2f}") for name, a, b, c in columns]

    def __repr__(self) -> str:
        rows = [_HEADER, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

        body = "".join(line("td", row) for row in self._rows())
        return f"<table><thead>{line('th', _HEADER)}</thead><tbody>{body}</tbody></table>"

    def to_frame(self, library: str = "pandas") -> Any:
        """Return the table as a data frame of "pandas", "polars" or "pyarrow"."""
        from anypca._data.frames import labelled_frame

        columns = {name: getattr(self, name) for name in _HEADER[1:]}
        return labelled_frame(columns, _HEADER[0], self.component, library)


def summarise(model: ModelArrays) -> Summary:
    to_numpy = backend_of(model.components).to_numpy
    variance = to_numpy(model.deviations).astype(np.float64) ** 2
    percent = 100 * to_numpy(model.explained_variance_ratio).astype(np.float64)
    return Summary(component_names(model.n_components), variance, percent, np.cumsum(percent))
