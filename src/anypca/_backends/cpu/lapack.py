"""Leading eigenpairs from LAPACK's building blocks.

Unlike NumPy's `eigh`, this stays in float32 and transforms only the wanted vectors back.
"""

import numpy as np
from scipy.linalg.lapack import dstevd, dsyevd, get_lapack_funcs

from anypca._backends.types import HostArray

#: Columns that LAPACK's blocked routines get workspace for.
_BLOCK = 32


def leading_eigh(matrix: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """Return at least `count` top eigenvalues, ascending, and their vectors as columns."""
    size = matrix.shape[0]
    if size <= _BLOCK:
        values, vectors, failed = dsyevd(matrix)
        _refuse_failure(failed)
        return values.astype(matrix.dtype, copy=False), vectors.astype(matrix.dtype, copy=False)
    sytrd, ormqr = get_lapack_funcs(("sytrd", "ormqr"), (matrix,))
    # The transpose is the same matrix, in LAPACK's order.
    reflectors, diagonal, beside, scales, _ = sytrd(matrix.T, lower=1, lwork=_BLOCK * size)
    values, vectors = _of_tridiagonal(diagonal, beside, min(count, size))
    room = _BLOCK * count + 65 * 64  # The second term holds a block's triangular factor.
    vectors[1:] = ormqr("L", "N", reflectors[1:, :-1], scales, vectors[1:], room)[0]
    return values, vectors


def _of_tridiagonal(
    diagonal: HostArray, beside: HostArray, count: int
) -> tuple[HostArray, HostArray]:
    size = diagonal.shape[0]
    sterf, stein, stevd = get_lapack_funcs(("sterf", "stein", "stevd"), (diagonal,))
    if 8 * count <= size:
        values, unsolved = sterf(diagonal, beside)
        one_block = np.ones(size, np.int32)
        vectors, failed = stein(diagonal, beside, values[-count:], one_block, size * one_block)
        # Inverse iteration can fail among ties, where divide and conquer does not.
        eps = np.finfo(vectors.dtype).eps
        if not (unsolved or failed) and abs(vectors.T @ vectors - np.eye(count)).max() < 100 * eps:
            return values[-count:], vectors
    values, vectors, failed = stevd(diagonal, beside)
    if failed:  # float32 can underflow on the way.
        values, vectors, failed = dstevd(diagonal, beside)
    _refuse_failure(failed)
    return values[-count:].astype(diagonal.dtype), vectors[:, -count:].astype(diagonal.dtype)


def _refuse_failure(failed: int) -> None:
    if failed:
        raise np.linalg.LinAlgError("The eigenvalues did not converge; try solver='svd'.")
