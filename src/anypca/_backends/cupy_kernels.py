"""What CuPy's own functions would do with a copy or a loss of digits.

`cupy.cuda.cublas` is the one name here that CuPy's reference manual does not list.
"""

import math

import cupy
import numpy as np
from cupy.cuda import cublas

from anypca._backends.types import Native

#: CuPy compiles every kernel to read a subnormal float32 as 0, so those are read by their bits.
widened_less = cupy.ElementwiseKernel(
    "float32 x, float64 origin",
    "float64 y",
    """
    int bits = __float_as_int(x);
    double small = (bits < 0 ? -1 : 1) * (bits & 0x7fffff) * 1.4012984643248171e-45;
    y = (bits & 0x7f800000 ? (double) x : small) - origin;
    """,
    "anypca_widened_less",
)

halved = cupy.ElementwiseKernel(
    "T x, float32 origin, float32 factor",
    "float16 y",
    "y = ((float) x - origin) * factor",
    "anypca_halved",
)

#: CUDA's codes for types, and cuBLAS's for those that sums are made in.
_TYPES = {"float32": 0, "float64": 1, "float16": 2}
_SUMS = {"float32": cublas.CUBLAS_COMPUTE_32F, "float64": cublas.CUBLAS_COMPUTE_64F}


def strided_product(left: Native, right: Native) -> Native:
    """Return ``left @ right`` in float32 or wider. `cupy.matmul` would copy each into C order."""
    dtype = np.result_type(left.dtype, right.dtype, np.float32)
    layouts = [_layout(x) for x in (right, left)]  # cuBLAS sees every matrix transposed.
    alike = left.dtype == right.dtype and left.shape[:-2] == right.shape[:-2]
    if not (alike and layouts[0] and layouts[1]):
        return left.astype(dtype, copy=False) @ right
    (*stack, rows, depth), columns = left.shape, right.shape[-1]
    result, given = cupy.empty((*stack, rows, columns), dtype), _TYPES[left.dtype.name]
    one, zero = np.ones(1, dtype), np.zeros(1, dtype)
    cublas.gemmStridedBatchedEx(
        cupy.cuda.get_cublas_handle(),
        *(layouts[0][0], layouts[1][0], columns, rows, depth, one.ctypes.data),
        *(right.data.ptr, given, *layouts[0][1:]),
        *(left.data.ptr, given, *layouts[1][1:]),
        *(zero.ctypes.data, result.data.ptr, _TYPES[dtype.name], columns, rows * columns),
        *(math.prod(stack), _SUMS[dtype.name], cublas.CUBLAS_GEMM_DEFAULT),
    )
    return result


def _layout(x: Native) -> tuple[int, int, int] | None:
    """Return whether cuBLAS must transpose `x`, and the cells from line to line and to the next."""
    if x.ndim > 3 or not x.size or any(step < 0 or step % x.itemsize for step in x.strides):
        return None
    rows, columns = x.shape[-2:]
    to_next, down, along = (step // x.itemsize for step in (0, *x.strides)[-3:])
    if along == 1 and columns <= down < 2**31:
        return cublas.CUBLAS_OP_N, down, to_next
    return (cublas.CUBLAS_OP_T, along, to_next) if down == 1 and rows <= along < 2**31 else None
