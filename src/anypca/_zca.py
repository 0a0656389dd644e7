"""The inverse root of covariance matrices, and its derivatives."""

from collections.abc import Collection
from typing import NamedTuple

from anypca._accuracy import ONE_PASS_DOUBLE
from anypca._at_zero import safe_inverse, safe_root
from anypca._backends import Array, Backend, Native, backend_of
from anypca._roots import inverse_root_change


class Zca(NamedTuple):
    """The roots of the variances plus `eps`, and their axes as rows."""

    sizes: Array
    axes: Array

    @classmethod
    def of(cls, covariance: Native, eps: float) -> "Zca":
        """Decompose constant matrices that were summed in one pass."""
        backend = backend_of(covariance)
        values, axes = backend.top_eigh(covariance, covariance.shape[-1])
        null = values <= ONE_PASS_DOUBLE.floor**2 * values[..., :1]
        return cls(safe_root(backend.xp, backend.xp.where(null, 0.0, values) + eps), axes)

    def matrix(self) -> Native:
        inverse = safe_inverse(backend_of(self.sizes).xp, self.sizes)
        return (self.axes.mT * inverse[..., None, :]) @ self.axes

    def live_matrix(self, covariance: Native) -> Native:
        """Return `matrix` in the dtype of `covariance`, and as a function of it."""
        backend = backend_of(covariance)
        constant = {"matrix": backend.cast(self.matrix(), covariance.dtype)}
        return backend.with_derivatives(constant, self._increments, covariance, None)["matrix"]

    def _increments(
        self, order: int, needed: Collection[str], covariance: Array, weights: Array | None
    ) -> dict[str, Array]:
        backend = backend_of(covariance)
        sizes, axes = (backend.cast(part, covariance.dtype) for part in self)
        change = axes @ (covariance - backend.detach(covariance)) @ axes.mT
        return {"matrix": axes.mT @ inverse_root_change(backend, sizes, change, order) @ axes}


def less_mean(
    backend: Backend, rows: Native, origin: Native, offset: Native | None, dtype: Native
) -> Native:
    """Subtract from each matrix a mean that has more digits than `dtype`."""
    near = backend.cast(origin if offset is None else origin + offset, dtype)
    rest = origin - near if offset is None else origin - near + offset
    centred = backend.shifted(rows, near)
    centred -= backend.cast(rest, dtype)[..., None, :]
    return centred
