"""Products of a large NumPy matrix with a thin one, cut into tiles.

BLAS repacks both operands before it multiplies, which for a thin product takes half the time.
On some processors OpenBLAS skips that for small products, so a stack of those is faster.
"""

import numpy as np

from anypca._backends.types import HostArray

#: The OpenBLAS kernels that skip packing, and the multiplications up to which they do.
UNPACKED_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")
UNPACKED_WORK = 10**6
MAX_THIN = 32
_DEPTH = 512


def tiled_product(left: HostArray, right: HostArray) -> HostArray:
    """Return ``left @ right``, where the result has at most `MAX_THIN` rows or columns."""
    thin_right = right.shape[1] < left.shape[0]
    large = left if thin_right else right
    if large.strides[1] == large.itemsize:
        return _by_rows(left, right) if thin_right else _by_columns(left, right)
    if large.strides[0] == large.itemsize:
        return (_by_columns(right.T, left.T) if thin_right else _by_rows(right.T, left.T)).T
    return np.asarray(left @ right)


def _by_rows(large: HostArray, thin: HostArray) -> HostArray:
    (rows, depth), count = large.shape, thin.shape[1]
    step = UNPACKED_WORK // (depth * count) // 4 * 4
    if not 0 < step < rows:
        return np.asarray(large @ thin)
    whole = rows - rows % step
    if depth < 1024:  # The kernel for a transposed operand only takes long dot products.
        thin = np.ascontiguousarray(thin)
    result = np.empty((rows, count), large.dtype)
    np.matmul(large[:whole].reshape(-1, step, depth), thin, result[:whole].reshape(-1, step, count))
    np.matmul(large[whole:], thin, result[whole:])
    return result


def _by_columns(thin: HostArray, large: HostArray) -> HostArray:
    (count, length), width = thin.shape, large.shape[1]
    depth = min(length, max(_DEPTH, UNPACKED_WORK // (count * width)))
    step = min(width, max(64, UNPACKED_WORK // (count * depth) // 64 * 64))
    whole, thin = width - width % step, np.ascontiguousarray(thin)

    def tiles(matrix: HostArray) -> HostArray:
        return matrix[:, :whole].reshape(matrix.shape[0], -1, step).swapaxes(0, 1)

    total, part = np.empty((2, count, width), large.dtype)
    for start in range(0, length, depth):
        mix, rows = thin[:, start : start + depth], large[start : start + depth]
        into = part if start else total
        np.matmul(mix, tiles(rows), tiles(into))
        np.matmul(mix, rows[:, whole:], into[:, whole:])
        if start:
            total += part
    return total
