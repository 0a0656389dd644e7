"""The maps between rows and scores, prepared once for a backend and a dtype."""

import math
from functools import cached_property
from typing import Any

from anypca._at_zero import safe_inverse
from anypca._backends import Array, Backend, DType, as_row
from anypca._data.cells import Sparse, cast, filled, mapped, shifted
from anypca._data.faults import refuse_bad_cells
from anypca._model.arrays import ModelArrays
from anypca._roots import inverse_root, root_change
from anypca._solvers import em


class Projection:
    """Functions of a block of rows, dense or sparse. `first` is the block's place, for errors."""

    def __init__(self, backend: Backend, model: ModelArrays, dtype: DType, checked: bool) -> None:
        self.backend, self.model, self.dtype, self.checked = backend, model, dtype, checked
        self.axes = backend.cast(model.components, dtype)
        self.mean = self.as_row(model._mean, None)
        self.deviations = self.as_row(model.deviations, dtype)
        self.origin = backend.cast(self.mean, dtype)
        self.centre = self.origin if self.origin.ndim == 1 else self.origin[..., 0, :]
        self.plain = (self.axes * self.inverse(self.scale) if model._is_rescaled else self.axes).mT
        self.weights = self.plain
        root = model._own_root() if model.whiten or model.basis is None else None
        self.root = None if root is None else backend.cast(root, dtype)
        if model.whiten:
            self.weights = self.whitened(self.plain, model.eps)

    @property
    def scale(self) -> Array:
        return self.as_row(self.model._scale, self.dtype)

    def whitened(self, scores: Array, eps: float = 0.0) -> Array:
        """Divide scores by the roots of their variances plus `eps`."""
        widths, root = self._widths(eps)
        if root is None:
            return scores * self.inverse(self.as_row(widths, None))
        return scores @ inverse_root(self.backend, root)

    def _widths(self, eps: float) -> tuple[Array, Array | None]:
        """Return the deviations and their `root`, with `eps` added to the variances."""
        backend, root = self.backend, self.root
        widths = backend.cast(self.model.deviations, self.dtype)
        if not eps:
            return widths, root
        widths = backend.xp.hypot(widths, backend.full((), eps**0.5, self.dtype))
        if root is None:
            return widths, None
        fixed, square = backend.detach(widths), root @ root
        if self.model.growth is not None:
            square = square + backend.cast(self.model._grown()[..., :-1, :-1], self.dtype)
        change = root_change(backend, fixed, square - backend.detach(square), order=2)
        return widths, fixed[..., None] * backend.eye(root.shape[-1], self.dtype) + change

    def inverse(self, sizes: Array) -> Array:
        """Return 1 / sizes and 0 for 0, with a gradient that forms no square to overflow."""
        backend, fixed = self.backend, safe_inverse(self.backend.xp, self.backend.detach(sizes))
        return (
            fixed * safe_inverse(backend.xp, sizes * fixed)
            if backend.tracks_gradient(sizes)
            else fixed
        )

    def as_row(self, vector: Array, dtype: DType | None) -> Array:
        """Shape one vector per model so that it broadcasts over that model's rows."""
        return as_row(vector if dtype is None else self.backend.cast(vector, dtype))

    @cached_property
    def mean_is_mild(self) -> bool:
        """Whether subtracting the mean after the product keeps the scores accurate."""
        precision = self.backend.precision(self.dtype)
        return self.bears_bias(precision.eps, precision.relative, nulls=True)

    def bears_bias(self, eps: float, tol: float, nulls: bool = False) -> bool:
        """Tell whether that errs by under `tol` deviations, in a float of this `eps`."""
        xp = self.backend.xp
        rounding = 0.5 * eps * (xp.abs(self.origin) @ xp.abs(self.plain))
        largest = 0.0 if nulls else self.deviations[..., :1]
        return self.backend.all(
            rounding <= tol * xp.where(self.deviations > 0, self.deviations, largest)
        )

    @cached_property
    def _bias(self) -> Array:
        return self.origin @ self.weights

    @cached_property
    def sparse_origin(self) -> Array:
        xp = self.backend.xp
        return xp.where(xp.abs(self.mean) > self.model.column_std, self.origin, 0.0)

    def _product(self, data: Any, weights: Array, bulk: bool) -> Array:
        backend, origin = self.backend, self.origin
        scores: Array
        if isinstance(data, Sparse):
            origin = self.sparse_origin
            scores = shifted(backend, data, origin) @ weights
        elif bulk and self.mean_is_mild:
            scores = backend.product(backend.cast(data, self.dtype), weights)
            scores -= self._bias if weights is self.weights else origin @ weights
            return scores
        else:
            scores = backend.product(backend.shifted(data, self.centre), weights)
            if self.mean.dtype == self.dtype:
                return scores
        return scores + backend.cast(origin - self.mean, self.dtype) @ weights

    def scores(
        self, data: Any, first: int, weights: Array, bulk: bool = False
    ) -> tuple[Array, Any]:
        """Return the centred data times `weights`, and the data with any gaps filled."""
        backend, gaps = self.backend, self.model.missing != "raise"
        if self.checked:
            # A bad cell shows in its row's scores, which are far fewer.
            scores = self._product(data, weights, bulk)
            if weights.shape[-1] and math.isfinite(backend.total(backend.detach(scores))):
                return scores, data
            refuse_bad_cells(backend, data, gaps, first, self.model.feature_names)
            if self.model.scaled and not backend.all(backend.xp.isfinite(weights)):
                raise ValueError(
                    "A column's standard deviation is too small for its inverse to be a finite "
                    "number. Multiply that column or drop it, and fit again."
                )
        data = self._completed(cast(backend, data, self.dtype)) if gaps else data
        return self._product(data, weights, bulk), data

    def _completed(self, data: Any) -> Any:
        backend, xp, model = self.backend, self.backend.xp, self.model
        if model.missing == "mean" or not model.n_components:
            return filled(backend, data, backend.cast(model.column_mean, self.dtype))
        if isinstance(data, Sparse):
            return xp.concat([self._completed(run) for _, run in data.dense_runs()])
        rows = xp.reshape(data, (-1, data.shape[-1]))
        expected = [
            self._expected(rows[run, :])
            for run in em.runs(backend, rows.shape[0], model.n_components)
        ]
        return xp.where(xp.isnan(data), xp.reshape(xp.concat(expected), data.shape), data)

    def _expected(self, rows: Array) -> Array:
        """Return what each cell is expected to be, given the observed cells of its row."""
        backend, xp, model = self.backend, self.backend.xp, self.model
        deviations = backend.cast(model.deviations, backend.wide)
        unit = xp.where(deviations[0] > 0, deviations[0], 1.0)
        noise = (backend.cast(model._noise_deviation, backend.wide) / unit) ** 2
        scale = unit * self.scale
        sizes = xp.sqrt(xp.abs((deviations / unit) ** 2 - noise))
        loadings = backend.cast(model.components, backend.wide) * sizes[:, None]
        seen = ~xp.isnan(rows)
        centred = xp.where(seen, backend.cast(rows, backend.wide) - self.mean, 0.0) / scale
        noise = noise + em.least_noise(backend)
        scores, _ = em.posterior(
            backend, centred, backend.cast(seen, backend.wide), loadings, noise
        )
        return backend.cast(scores @ loadings * scale + self.mean, self.dtype)

    def transform(self, data: Any, first: int, bulk: bool) -> Array:
        scores, _ = self.scores(data, first, self.weights, bulk)
        return scores @ self.axes if self.model.whiten == "zca" else scores

    def inverse_transform(self, data: Any, first: int, bulk: bool) -> Array:
        backend = self.backend
        scores: Array = cast(backend, data, self.dtype)
        cells = scores.values if isinstance(data, Sparse) else scores
        if self.checked and not math.isfinite(backend.total(backend.detach(cells))):
            refuse_bad_cells(backend, scores, False, first)
        if self.model.whiten == "zca":
            scores = scores @ self.axes.mT
        axes = self.axes
        if self.model.whiten:
            widths, root = self._widths(self.model.eps)
            axes = axes * widths[..., None] if root is None else root @ axes
        rows = scores @ backend.cast(
            axes * self.scale if self.model._is_rescaled else axes, self.dtype
        )
        rows += self.origin
        return rows

    def mahalanobis(self, scores: Array) -> Array:
        """Return the squared length of unwhitened scores, in standard deviations."""
        white = self.whitened(scores)
        return self.backend.dots(white, white, -1)

    def standardised(self, data: Array) -> Array:
        """Return dense rows centred and scaled."""
        rows = self.backend.shifted(data, self.centre)
        if self.mean.dtype != self.dtype:
            rows = rows + self.backend.cast(self.origin - self.mean, self.dtype)
        return rows / self.scale if self.model._is_rescaled else rows

    def split(self, data: Any, first: int, unit: Array) -> tuple[Array, Array]:
        """Return unwhitened scores, and each row's squared distance from them in `unit`."""
        backend, xp = self.backend, self.backend.xp
        scores, data = self.scores(data, first, self.plain)
        per_unit = safe_inverse(xp, self.as_row(unit[..., None], self.dtype))
        if not isinstance(data, Sparse):
            rows = (self.standardised(data) - scores @ self.axes) * per_unit
            return scores, backend.dots(rows, rows, -1)
        # The difference of two squared lengths keeps the rows sparse, but needs the widest float.
        factor = backend.cast(per_unit / self.scale, backend.wide)
        origin = backend.cast(self.sparse_origin, backend.wide)
        rows = mapped(shifted(backend, data, origin), xp.multiply, factor)
        offset, axes = (self.mean - origin) * factor, backend.cast(self.axes, backend.wide)
        lengths = (
            mapped(rows, xp.square) @ xp.ones_like(offset) - 2 * (rows @ offset) + offset @ offset
        )
        along = rows @ axes.T - axes @ offset
        return scores, backend.cast(xp.abs(lengths - backend.dots(along, along, -1)), self.dtype)
