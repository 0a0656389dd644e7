"""The standard version of every primitive, written on the array API."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat
import numpy as np

from anypca._accuracy import RUN
from anypca._backends.costs import CPU_COSTS, MB, Card
from anypca._backends.cross_sum import CrossSum, in_runs
from anypca._backends.place import Place, as_row
from anypca._backends.sparse import SparseFormat
from anypca._backends.types import Array, DType, HostArray, Native

#: From an order, the names wanted, the rows and their weights: zeros with the right derivatives.
type Increments = Callable[[int, Collection[str], Array, Array | None], dict[str, Array]]
#: Splits an object into arrays and a hashable remainder, and joins the two again.
type Flatten = Callable[[Any], tuple[list[Array], Any]]
type Unflatten = Callable[[Any, Sequence[Array]], Any]

#: A library's own product is trusted with sums this long. Solvers measure what that costs.
_LONGEST_PRODUCT = 8 * RUN
#: A GPU's runs grow with the width up to this, so that their products stay smaller than the block.
_LONGEST_RUN = 4 * RUN


class Threads:
    """How work is shared among cores. A GPU, or a library with threads of its own, needs none."""

    def all_cores(self) -> AbstractContextManager[Any]:
        """Let one large call inside `guard` use every core."""
        return nullcontext()

    def one_core(self) -> AbstractContextManager[Any]:
        """Start no threads, because the caller is one task among many."""
        return nullcontext()

    def workers(self) -> int:
        return 1

    def map[T, R](self, function: Callable[[T], R], shares: Sequence[T]) -> list[R]:
        return [function(share) for share in shares]

    def stop_if_abandoned(self) -> None:
        """Raise in a share of `map` whose result is no longer wanted."""


class Backend(Place):
    """The primitives. A library overrides those that speed, a gradient or a device needs."""

    #: Memory for the blocks in flight, and the size at which a block is cheapest to work on.
    block_budget = 32 * MB
    best_block = 32 * MB
    costs = CPU_COSTS
    threads = Threads()
    sparse = SparseFormat()
    #: False where float32 products are rounded to fewer bits and `guard` cannot stop it.
    float32_is_exact = True
    #: Whether `freeze` holds, so that what is derived from its results may be kept.
    is_frozen = False
    #: Whether `symmetric_map` can call back into this library.
    calls_back = True
    #: Whether this is a GPU that leaves small arrays to the host. See `anypca._ledger`.
    is_remote = False
    #: Whether float32 numbers under 1.2e-38 count as 0 in its arithmetic.
    flushes_subnormals = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A namespace cannot be pickled, but an array names its backend.
        from anypca._backends import backend_of

        return backend_of, (self.token(),)

    def token(self) -> Array:
        """Return an empty array, which is enough to find this backend again."""
        return self.from_numpy(np.empty(0, np.float32))

    def tune_for(self, card: Card) -> None:
        self.block_budget = self.best_block = card.block_bytes
        # The host's float64 would not fit on a device that has none.
        self.costs, self.is_remote = card.costs, self.wide != self.xp.float32

    def random(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
        """Draw on the host, so that a seed means the same in every library."""
        return self.cast(self.from_numpy(rng.standard_normal(shape, dtype=np.float32)), dtype)

    def from_numpy(self, x: Native) -> Array:
        narrow = self.wide == self.xp.float32 and x.dtype == np.float64
        return self.xp.asarray(x.astype(np.float32) if narrow else x, device=self.device)

    def to_numpy(self, x: Native) -> HostArray:
        return np.from_dlpack(x, device="cpu")

    def adopt(self, x: Native, owner: "Backend") -> Native:
        """Bring an array of any library and device here."""
        if owner.name != self.name:
            return self.from_numpy(owner.to_numpy(x))
        if self.same_place(owner):
            return x
        narrow = self.wide == self.xp.float32 and x.dtype == owner.wide
        return self.move(owner.cast(x, self.wide) if narrow else x)

    def upload(self, x: HostArray) -> Callable[[], Array]:
        """Start to send a large array, and return the function that waits for it."""
        return lambda: self.from_numpy(x)

    def move(self, x: Array) -> Native:
        return array_api_compat.to_device(x, self.device)

    def host_view(self, x: Array) -> Any:
        """Return the same memory as NumPy sees it, where NumPy's BLAS is the faster one."""
        return None

    def freeze(self, x: Array) -> Array:
        """Return an array fit for a model: one that nothing can change, if the library has such."""
        return x

    def thread_cap(self) -> int | None:
        """Return the threads that this library's user allows, where NumPy works for it."""
        return None

    def guard(self, cells: int = 0, caller: "Backend | None" = None) -> AbstractContextManager[Any]:
        """Select the device and full precision for work on about this many cells of a `caller`."""
        return np.errstate(all="ignore")  # Overflow and NaN are found afterwards, in the sums.

    # Tracing and derivatives

    def is_traced(self, x: Array) -> bool:
        """Tell whether the values of `x` cannot be read."""
        return False

    def tracks_gradient(self, x: Array, ever: bool = False) -> bool:
        """Tell whether `x` may carry derivatives; with `ever`, even if they are switched off."""
        return False

    def detach(self, x: Array) -> Array:
        return x

    def with_derivatives(
        self, arrays: dict[str, Array], increments: Increments, x: Array, weights: Array | None
    ) -> dict[str, Array]:
        """Return constant `arrays` as functions of the rows `x` and their weights."""
        zeros = increments(2, arrays, x, weights)
        return {name: array + zeros[name] for name, array in arrays.items()}

    def symmetric_map(self, function: Callable[[Array], Array], zeros: Array, reads: bool) -> Array:
        """Apply a symmetric linear `function` to the derivatives of `zeros`.

        If it `reads` values, it must be given constants.
        """
        return function(zeros)

    def scatter_product(
        self, axes: Array, cells: Array, weigh: Callable[[Array], Array], once: bool
    ) -> Array:
        """Return ``weigh(axes @ cells.mT) @ cells``, for a symmetric linear `weigh`.

        With `once`, only its first derivative for `cells` is wanted, and not its value.
        """
        return weigh(axes @ cells.mT) @ cells

    def register_container(self, cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
        """Let a class pass through the library's function transforms."""

    # Arithmetic

    def shifted(self, block: Array, origin: Array) -> Array:
        """Return the rows less `origin`, as a new array of the dtype of `origin`."""
        return self.cast(block, origin.dtype) - as_row(origin)

    def halved(self, block: Array, origin: Array, factor: Array) -> Array:
        """Return the rows less `origin` and times `factor`, in float16."""
        return self.cast(self.shifted(block, origin) * factor, self.xp.float16)

    def without_nan(self, x: Array) -> Array:
        """Return a new array with 0 for NaN."""
        return self.xp.where(self.xp.isnan(x), 0.0, x)

    def dots(self, left: Array, right: Array, axis: int) -> Array:
        """Return the sums of ``left * right`` over the last axis (-1) or the rows (-2)."""
        return self.xp.sum(left * right, axis=axis)

    def column_means(self, x: Array) -> Array:
        return self.xp.mean(x, axis=-2)

    def matmul(self, left: Array, right: Array) -> Array:
        """Return ``left @ right`` for large operands, which may be strided or transposed.

        On a card with tensor cores, the product of float16 operands is summed and kept in float32.
        """
        return left @ right

    def weighted_sums(self, weights: Array, x: Array) -> Array:
        """Return the sums of the rows, each times its entry in the column `weights`."""
        return self.matmul(weights.mT, x)[..., 0, :]

    def product(self, left: Array, right: Array) -> Array:
        """Return ``left @ right``, for operands that may be large and a result that is thin."""
        dense = type(left) is type(right) and left.ndim == right.ndim == 2
        if not dense or left.shape[1] <= _LONGEST_PRODUCT:
            return left @ right
        thin = min(left.shape[0], right.shape[1])
        run = _LONGEST_RUN if self.is_remote else self.run(thin, right.dtype)
        return self.cast(in_runs(self, left.T, right, run), right.dtype)

    def run(self, width: int, dtype: DType) -> int:
        """Return the rows that a cross product of this width adds one after another."""
        if not self.is_remote:
            return min(max(width, RUN // 4), RUN)
        if dtype == self.xp.float16:  # Its own rounding dwarfs that of far longer sums.
            return 16 * RUN
        return min(max(RUN, 1 << (4 * width - 1).bit_length()), _LONGEST_RUN)

    def cross_sum(self) -> CrossSum:
        return CrossSum(self)

    def add_outer(self, matrix: Array, left: Array, right: Array) -> Array:
        matrix += left[..., None] * as_row(right)
        return matrix

    def top_eigh(self, matrix: Array, count: int) -> tuple[Array, Array]:
        """Return at least `count` top eigenvalues, descending, and their vectors as rows."""
        return self._descending(*self.xp.linalg.eigh(matrix))

    def _descending(self, values: Native, columns: Native) -> tuple[Array, Array]:
        return self.xp.flip(values, axis=-1), self.xp.flip(columns.mT, axis=-2)

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        """Return the singular values and the right singular vectors as rows."""
        _, values, rows = self.xp.linalg.svd(matrix, full_matrices=False)
        return values, rows

    def qr(self, matrix: Array, triangle: bool = False) -> Array:
        """Return Q of the QR factorisation, or the `triangle` R."""
        return self.xp.linalg.qr(matrix)[triangle]

    def inverse_stack(self, stack: Array) -> Array:
        """Invert many small positive definite matrices."""
        return self.xp.linalg.inv(stack)

    def inverse_cholesky(self, matrix: Array) -> Array | None:
        """Return the inverse of the lower Cholesky factor; None or NaN if there is none."""
        try:
            return self.xp.linalg.inv(self.xp.linalg.cholesky(matrix))
        except np.linalg.LinAlgError:
            return None

    def over_cholesky(self, overlap: Array, rows: Array) -> Array:
        """Return the rows divided by the lower Cholesky factor, or anything if there is none.

        A GPU is not waited for, and takes a stack at once.
        """
        return self.xp.linalg.solve(self.xp.linalg.cholesky(overlap), rows)

    def is_definite(self, matrix: Array) -> bool:
        """Tell whether a symmetric matrix is positive definite."""
        try:
            return self.all(self.diagonal(self.xp.linalg.cholesky(matrix)) > 0)
        except np.linalg.LinAlgError:
            return False
