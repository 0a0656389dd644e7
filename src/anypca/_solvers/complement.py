"""Solves ``(λ - C) x = r`` outside the kept axes, for each kept λ: the core of their derivative."""

from typing import NamedTuple

from anypca._at_zero import safe_inverse
from anypca._backends import Array
from anypca._centring.operator import Centred
from anypca._solvers.orthogonal import without

_MAX_STEPS = 2000
#: A direction tied with its kept value is taken out and the solve begun again, at most this often.
_MAX_TIES = 8


class Complement(NamedTuple):
    """Conjugate gradients on the deflated operator, which needs no square matrix."""

    centred: Centred
    #: The kept eigenpairs; both are 0 for a null component.
    values: Array
    axes: Array

    def solve(self, residuals: Array) -> Array:
        """Return a solution for each row of `residuals`, where C has the largest eigenvalue 1."""
        backend, xp, dtype = self.centred.backend, self.centred.backend.xp, self.centred.dtype
        promise, axes = self.centred.source.promise, backend.cast(self.axes, dtype)
        with backend.guard(self.centred.source.cells):
            sizes = xp.max(xp.abs(residuals), axis=1, keepdims=True)
            wanted = without(backend.cast(residuals * safe_inverse(xp, sizes), dtype), axes)
            # What is left of a row that lay along the axes is rounding, and lies along them too.
            wanted = xp.where(self.values[:, None] > 0, without(wanted, axes), 0.0)
            least_gap = backend.cast(2 * promise.relative * self.values, dtype)
            for _ in range(_MAX_TIES):
                solution, tied = self._iterate(wanted, axes, least_gap, promise.relative / 10)
                if backend.all(tied == 0):
                    break
                along = backend.dots(wanted, tied, -1) * safe_inverse(
                    xp, backend.dots(tied, tied, -1)
                )
                wanted = wanted - along[:, None] * tied
            return backend.cast(solution * backend.cast(self.values[0], dtype), sizes.dtype) * sizes

    def _iterate(
        self, wanted: Array, axes: Array, least_gap: Array, tol: float
    ) -> tuple[Array, Array]:
        """Return the solutions, and for each row any direction whose gap was too small to go on."""
        backend, xp = self.centred.backend, self.centred.backend.xp
        values = backend.cast(self.values, wanted.dtype)[:, None]
        solution, tied, residual, direction = wanted * 0, wanted * 0, wanted, wanted
        squares = backend.dots(wanted, wanted, -1)
        enough, going = tol * tol * squares, squares > 0
        for _ in range(_MAX_STEPS):
            if not bool(xp.any(going)):
                return solution, tied
            product = without(values * direction - self.centred.apply(direction)[0], axes)
            curvature = backend.dots(direction, product, -1)
            flat = going & (curvature <= least_gap * backend.dots(direction, direction, -1))
            tied, going = xp.where(flat[:, None], direction, tied), going & ~flat
            step = xp.where(going, squares * safe_inverse(xp, curvature), 0.0)[:, None]
            solution = solution + step * direction
            residual = without(residual - step * product, axes)
            previous, squares = squares, backend.dots(residual, residual, -1)
            going = going & (squares > enough)
            ratio = xp.where(going, squares * safe_inverse(xp, previous), 0.0)
            direction = without(residual + ratio[:, None] * direction, axes)
        raise ArithmeticError(
            f"The derivative had not converged after {_MAX_STEPS} passes, as the last kept "
            "variance is so near the next. Use solver='covariance' or 'gram', or another count."
        )
