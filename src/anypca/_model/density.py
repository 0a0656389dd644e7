"""The model as a Gaussian: probabilistic PCA. Null directions are left out of its support."""

import math
from typing import Any

from anypca._at_zero import safe_inverse
from anypca._backends import Array, Native, as_row, backend_of
from anypca._data.opened import widened_square
from anypca._model.arrays import ModelArrays
from anypca._model.projection import Projection
from anypca._options import MAX_SQUARE
from anypca._roots import inverse_root, relative_change

#: With few components each update gains about a digit; with nearly all, little is left to place.
_NOISE_ROUNDS = 30


def log_likelihood(projection: Projection, data: Any, first: int, bulk: bool) -> Array:
    xp, model = projection.backend.xp, projection.model

    def log_width(deviation: Array) -> Array:
        logs = xp.log(xp.where(deviation > 0, deviation, 1.0)) + 0.5 * math.log(2 * math.pi)
        return xp.where(deviation > 0, logs, 0.0)

    along_axes = xp.sum(log_width(model.deviations), axis=-1)
    if projection.root is not None:  # The series of the log determinant.
        change = relative_change(projection.backend, projection.root)[1]
        along_axes = projection.backend.detach(along_axes) + xp.linalg.trace(
            change - change @ change / 2
        )
    volume = (
        along_axes
        + (model.n_features - model.n_components) * log_width(model._noise_deviation)
        + xp.sum(xp.log(model._scale), axis=-1)
    )
    if projection.checked and projection.backend.all(model._noise_deviation > 0):
        scores, across = projection.split(data, first, model._noise_deviation)
    else:
        scores, across = _split_off_support(projection, data, first)
    along = projection.mahalanobis(scores)
    return -0.5 * (along + across) - (volume[..., None] if volume.ndim else volume)


def _split_off_support(projection: Projection, data: Any, first: int) -> tuple[Array, Array]:
    """Split as for any model, but put a row off a noiseless model's support very far away.

    Otherwise such a model would beat all others on new rows.
    """
    xp, noise = projection.backend.xp, projection.model._noise_deviation
    noisy, width = noise > 0, _support_width(projection)
    scores, across = projection.split(data, first, xp.where(noisy, noise, width))
    per_width = projection.as_row(safe_inverse(xp, width)[..., None], projection.dtype)
    on_nulls = scores * xp.where(projection.deviations > 0, xp.zeros_like(per_width), per_width)
    off = across + projection.backend.dots(on_nulls, on_nulls, -1)
    noisy = noisy[..., None] if noisy.ndim else noisy
    return scores, xp.where(noisy, across, xp.where(off > 1, off - 1, 0.0))


def _support_width(projection: Projection) -> Array:
    """Return how far from the support a row may lie through rounding alone."""
    backend, xp, model = projection.backend, projection.backend.xp, projection.model
    eps = max(backend.precision(dtype).eps for dtype in (projection.dtype, model.components.dtype))
    reach = xp.max(xp.abs(model._mean / model._scale), axis=-1) * math.sqrt(model.n_features)
    return backend.detach(eps ** (1 / 3) * model._size + 4 * eps * reach)


def covariance(model: ModelArrays, inverse: bool) -> Array:
    """Return the covariance in the data's own units, or its inverse on the support."""
    backend, xp, width = backend_of(model.components), model._xp, model.n_features
    layout, model = model.layout, model._reduced()._in_basis()
    if width > MAX_SQUARE:
        raise ValueError(
            f"A {width} x {width} matrix is above the limit of {MAX_SQUARE} columns. "
            "score_samples and transform work without one."
        )
    with backend.guard():
        parts = (model.deviations, model._noise_deviation[..., None], model._scale)
        deviations, noise, scale = (backend.cast(part, backend.wide) for part in parts)
        if inverse:
            deviations, noise, scale = (
                safe_inverse(xp, part) for part in (deviations, noise, scale)
            )
        axes = backend.cast(model.components, backend.wide)
        if model.root is None:
            matrix = (axes.mT * (deviations**2 - noise**2)[..., None, :]) @ axes
        else:
            root = backend.cast(model.root, backend.wide)
            factor = (inverse_root(backend, root) if inverse else root) @ axes
            matrix = factor.mT @ factor - noise[..., None] ** 2 * (axes.mT @ axes)
        identity = backend.eye(model.n_features, backend.wide)
        matrix = matrix + noise[..., None] ** 2 * identity
        if model.growth is not None and not inverse:
            growth = backend.cast(model._grown(), backend.wide)
            spread = growth[..., -1:, -1:] / model._noise_directions
            within = growth[..., :-1, :-1] - spread * backend.eye(model.n_components, backend.wide)
            matrix = matrix + axes.mT @ within @ axes + spread * identity
        matrix = backend.cast(matrix * scale[..., None] * as_row(scale), model.components.dtype)
        return widened_square(matrix, layout)


def implied_scatter(model: ModelArrays) -> Native:
    """Return the scatter about their mean of rows whose fit would be this model."""
    moments = _with_own_variances(model) if model.scaled else covariance(model, inverse=False)
    scatter, mean = moments * (model.n_samples - 1), model.column_mean
    scatter = scatter if model.centered else scatter - model.n_samples * mean[:, None] * mean
    if not model.scaled:
        return scatter
    # The next fit divides by the diagonal, so what is left of an error must not stay there.
    backend, std = backend_of(mean), model.column_std
    identity, varies = backend.eye(model.n_features, std.dtype), std > 0
    is_free = (identity == 0) & varies[:, None] & varies
    return backend.xp.where(is_free, scatter, identity * std**2 * (model.n_samples - 1))


def _with_own_variances(model: ModelArrays) -> Native:
    """Return a covariance with the model's components, that would also be scaled as it is.

    What the components leave of each column's variance is the diagonal of ``P @ diag(noise) @ P``,
    where P projects them out. Multiplicative updates find a `noise` that is not negative.
    """
    backend, axes, scale = backend_of(model.components), model.components, model._scale
    xp, dof = backend.xp, model.n_samples - 1
    kept, shares = (axes.mT * model.deviations**2) @ axes, backend.dots(axes, axes, -2)
    squares = model.column_std**2
    if not model.centered:
        squares = squares + model.column_mean**2 * (model.n_samples / dof)
    noise = left = xp.clip(squares / scale**2 - xp.linalg.diagonal(kept), min=0.0)
    for _ in range(_NOISE_ROUNDS):
        within = (axes * noise) @ axes.mT
        reached = noise * (1 - 2 * shares) + backend.dots(axes, within @ axes, -2)
        noise = noise * left * safe_inverse(xp, xp.maximum(reached, left / 2))
    outside = (backend.eye(model.n_features, axes.dtype) - axes.mT @ axes) * noise
    return (kept + outside - (outside @ axes.mT) @ axes) * scale[:, None] * scale
