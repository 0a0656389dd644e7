"""The numbers that make up a model, and those that follow from them."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from anypca._at_zero import safe_inverse
from anypca._backends import Array, backend_of
from anypca._backends.types import Namespace
from anypca._labels import Names
from anypca._options import Whiten
from anypca._solvers.solution import Report

FACTS = (
    *("n_samples", "centered", "scaled", "whiten", "missing"),
    *("feature_names", "table_library", "report", "divisor", "effective_rows"),
)
#: The arrays that only a model with derivatives has.
LIVE = ("basis", "root", "size")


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
        """Projections by dtype; by dtype and width, those that need no checks. See `is_frozen`."""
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

    # What follows from the arrays, for code that has entered the guard.

    @property
    def _ratios(self) -> Array:
        backend, xp = backend_of(self.components), self._xp
        parts = xp.concat([self.deviations, self.leftover[..., None]], axis=-1)
        parts = (
            parts * safe_inverse(xp, backend.detach(xp.max(parts, axis=-1, keepdims=True)))
        ) ** 2
        return parts[..., :-1] * safe_inverse(xp, xp.sum(parts, axis=-1, keepdims=True))

    @property
    def _noise_deviation(self) -> Array:
        return self.leftover / math.sqrt(max(1, self.n_features - self.n_components))

    @property
    def _mean(self) -> Array:
        return self.column_mean if self.centered else self._xp.zeros_like(self.column_mean)

    @property
    def _scale(self) -> Array:
        xp, std = self._xp, self.column_std
        return xp.where(std > 0, std, 1.0) if self.scaled else xp.ones_like(std)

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
            return self.deviations * self.deviations

    @property
    def explained_variance_ratio(self) -> Array:
        """Each component's share of the total variance, shape (k,)."""
        with self._guard():
            return self._ratios

    @property
    def noise_variance(self) -> Array:
        """The variance left out, divided by d - k."""
        with self._guard():
            return self._noise_deviation**2

    @property
    def mean(self) -> Array:
        """What is subtracted from each column, shape (d,): zeros with ``center=False``."""
        with self._guard():
            return self._mean

    @property
    def scale(self) -> Array:
        """What each column is divided by, shape (d,): ones with ``scale=False``."""
        with self._guard():
            return self._scale
