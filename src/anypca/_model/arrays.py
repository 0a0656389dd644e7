"""The numbers that make up a model, and those that follow from them."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from anypca._at_zero import safe_inverse
from anypca._backends import Array, HostArray, backend_of
from anypca._backends.types import Namespace
from anypca._data.opened import kept_names, widened
from anypca._labels import Names
from anypca._layout import Axes, Layout, kept_width
from anypca._options import Whiten
from anypca._solvers.solution import Report

FACTS = (
    *("n_samples", "centered", "scaled", "whiten", "missing"),
    *("feature_names", "table_library", "report", "divisor", "effective_rows", "eps", "layout"),
)
#: The arrays that only a model with derivatives has.
DERIVATIVES = ("basis", "root", "growth")
LIVE = (*DERIVATIVES, "size")
#: The arrays that have an entry for each column.
BY_COLUMN = ("components", "basis", "column_mean", "column_std")


@dataclass(frozen=True, eq=False, repr=False)
class ModelArrays:
    """Standard deviations are stored, not variances: squares would halve the range."""

    components: Array
    #: The standard deviation of the scores on each component.
    deviations: Array
    #: The root of the variance left out, and the effective number of directions it is spread over.
    leftover: Array
    leftover_dof: Array
    column_mean: Array
    column_std: Array
    n_samples: int
    centered: bool
    scaled: bool
    whiten: Whiten
    missing: str
    feature_names: Names | None
    table_library: str | None
    report: Report
    #: What the sums of squares were divided by: n - 1, or its like for weights. None if not known.
    divisor: float | None = None
    #: See `Count.effective_rows`; None for `n_samples`.
    effective_rows: float | None = None
    #: Equal to `components` and to the diagonal matrix of `deviations`, but with the derivatives of
    #: any basis of their span and of the root of the covariance in it. Those exist at ties too.
    basis: Array | None = None
    root: Array | None = None
    #: `n_samples` as an array, where the weights could not be read.
    size: Array | None = None
    eps: float = 0.0
    layout: Layout | None = None
    #: Zeros with the second derivatives of null variances, which a deviation of 0 cannot carry: the
    #: (k, k) covariance of the scores and, in a last corner, the leftover. See `_grown`.
    growth: Array | None = None

    @property
    def _growth_unit(self) -> Array:
        largest = backend_of(self.components).detach(self._parts[..., :1])
        return self._xp.where(largest > 0, largest, 1.0)

    @property
    def _parts(self) -> Array:
        return self._xp.concat([self.deviations, self.leftover[..., None]], axis=-1)

    def _grown(self, unit: Any = 1.0) -> Any:
        """Return `growth` in this unit of length, of shape (..., 1) if it is no number."""
        assert self.growth is not None
        ratio = (self._growth_unit / unit)[..., None]
        return self.growth * ratio * ratio

    def _with_growth(self, variances: Array, part: Any, unit: Any = 1.0) -> Array:
        """Add this `part` of the diagonal of `growth` to some variances."""
        if self.growth is None:
            return variances
        grown: Array = variances + self._xp.linalg.diagonal(self._grown(unit))[..., part]
        return grown

    def _reduced(self) -> Self:
        """Return the model of the columns that were not left out. All mathematics is done on it."""
        layout, backend = self.layout, backend_of(self.components)
        if layout is None or (kept := layout.kept) is None:
            return self
        if "reduced" not in self._prepared:
            present = [name for name in BY_COLUMN if getattr(self, name) is not None]
            with backend.guard():
                places = backend.from_numpy(kept)
                fields: dict[str, Any] = {
                    name: backend.xp.take(getattr(self, name), places, axis=-1) for name in present
                }
            fields["feature_names"] = kept_names(self.feature_names, layout)
            fields["layout"] = Layout(weight=np.frombuffer(layout.weight)[kept].tobytes())
            if not backend.is_plain:
                return replace(self, **fields)
            self._prepared["reduced"] = replace(self, **fields)
        reduced: Self = self._prepared["reduced"]
        return reduced

    def _in_basis(self) -> Self:
        """Return the model for a result that does not depend on how its axes are turned."""
        return self if self.basis is None else replace(self, components=self.basis, basis=None)

    def _own_root(self) -> Array | None:
        """Return `root` for `components`, in the widest float: no guard reaches traced code."""
        if self.basis is None or self.root is None:
            return self.root
        backend = backend_of(self.components)
        axes, basis, root = (
            backend.cast(x, backend.wide) for x in (self.components, self.basis, self.root)
        )
        turn = axes @ basis.mT
        turn = turn - backend.detach(turn) + backend.eye(self.n_components, backend.wide)
        return backend.cast(turn @ root @ turn.mT, self.root.dtype)

    @cached_property
    def _prepared(self) -> dict[Any, Any]:
        """The reduced model; projections by dtype; and by dtype and width, those ready to use."""
        return {}

    @property
    def _xp(self) -> Namespace:
        return backend_of(self.components).xp

    @property
    def _size(self) -> Array:
        """A length on the scale of the data, to divide by before squaring."""
        return self.leftover + (self.deviations[..., 0] if self.n_components else 0.0)

    @property
    def n_components(self) -> int:
        """The number of components, k."""
        return int(self.components.shape[-2])

    @property
    def n_features(self) -> int:
        """The number of columns, d."""
        return int(self.components.shape[-1])

    @property
    def feature_axes(self) -> Axes | None:
        """The axes that hold the features, if the fit was told of any."""
        return self.layout.axes if self.layout else None

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The sizes of those axes, whose product is d."""
        return (self.layout and self.layout.shape) or (self.n_features,)

    @property
    def feature_weight(self) -> HostArray | None:
        """The weights of the d columns as a NumPy array, if they have any."""
        return self.layout.weights if self.layout else None

    # What follows from the arrays, for code that has entered the guard.

    @property
    def _ratios(self) -> Array:
        backend, xp, parts = backend_of(self.components), self._xp, self._parts
        unit = backend.detach(xp.max(parts, axis=-1, keepdims=True))
        unit = xp.where(unit > 0, unit, 1.0)
        parts = self._with_growth((parts / unit) ** 2, slice(None), unit)
        return parts[..., :-1] * safe_inverse(xp, xp.sum(parts, axis=-1, keepdims=True))

    @property
    def _noise_directions(self) -> int:
        return max(1, kept_width(self.layout, self.n_features) - self.n_components)

    @property
    def _noise_deviation(self) -> Array:
        return self.leftover / math.sqrt(self._noise_directions)

    @property
    def _mean(self) -> Array:
        return self.column_mean if self.centered else self._xp.zeros_like(self.column_mean)

    @property
    def _is_rescaled(self) -> bool:
        return self.scaled or bool(self.layout and self.layout.weight)

    @property
    def _scale(self) -> Array:
        backend, std = backend_of(self.components), self.column_std
        scale = backend.xp.where(std > 0, std, 1.0) if self.scaled else backend.xp.ones_like(std)
        roots = self.layout and self.layout.roots
        return (
            scale if roots is None else scale / backend.cast(backend.from_numpy(roots), std.dtype)
        )

    def _guard(self) -> AbstractContextManager[Any]:
        return backend_of(self.components).guard()

    @property
    def singular_values(self) -> Array:
        """The singular values of the centred, scaled data, shape (k,)."""
        with self._guard():
            size = self.n_samples if self.size is None else self.size[..., None]
            return self.deviations * (size - 1) ** 0.5

    @property
    def explained_variance(self) -> Array:
        """The variance along each component, with divisor n - 1, shape (k,)."""
        with self._guard():
            return self._with_growth(self.deviations * self.deviations, slice(0, -1))

    @property
    def explained_variance_ratio(self) -> Array:
        """Each component's share of the total variance, shape (k,)."""
        with self._guard():
            return self._ratios

    @property
    def noise_variance(self) -> Array:
        """The variance left out, divided by d - k."""
        with self._guard():
            grown = self._with_growth(0 * self.leftover, -1) / self._noise_directions
            return self._noise_deviation**2 + grown

    @property
    def mean(self) -> Array:
        """What is subtracted from each column, shape (d,): zeros with ``center=False``."""
        with self._guard():
            return self._mean

    @property
    def scale(self) -> Array:
        """What each column is divided by, shape (d,): ones with ``scale=False``.

        A `feature_weight` divides it by its root, so it is inf for a column that was left out.
        """
        with self._guard():
            return widened(self._reduced()._scale, self.layout, math.inf)
