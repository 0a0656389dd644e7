"""A `cupy` over NumPy with two GPUs, as strict as the real one.

It refuses NumPy operands and implicit conversion, flushes float32 subnormals in its kernels, and
raises for work on an array of another GPU than the current one.
"""

import builtins
import contextvars
import operator
import sys
import types
from contextlib import contextmanager
from importlib.machinery import ModuleSpec

import numpy as np
import scipy.linalg
import scipy.sparse

from stand_ins import charge, exceeds_memory

UFUNCS = """abs add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or ceil
cos divide equal exp floor floor_divide greater greater_equal hypot invert isfinite isinf isnan
left_shift less less_equal log log2 maximum minimum multiply negative not_equal power remainder
right_shift sin sqrt square subtract"""
FUNCTIONS = """all any arange argmax argsort concatenate count_nonzero cumsum empty eye full max
mean min nonzero ones ones_like round searchsorted sort stack sum take take_along_axis tile trace
triu var where zeros zeros_like"""
VIEWS = "broadcast_to diagonal expand_dims flip moveaxis reshape swapaxes transpose"
AS_IN_NUMPY = """bool_ complex64 complex128 complexfloating dtype e finfo float16 float32 float64
floating iinfo inf int8 int16 int32 int64 integer intp issubdtype nan pi result_type signedinteger
uint8 uint16 uint32 uint64 unsignedinteger"""
OPERATORS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"},
    **{"floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and", "or": "bitwise_or"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal"},
}
#: A consumer card.
CARD = {"totalGlobalMem": 2**33, "major": 8, "minor": 9}

_entered = contextvars.ContextVar("devices", default=())
_on_failure = contextvars.ContextVar("linalg", default="ignore")


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size} bytes.")


def _current():
    """The tests work on GPU 1. To anypca, GPU 0 is current until it chooses another."""
    if _entered.get():
        return _entered.get()[-1]
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(
        ("anypca", "test_", "libraries")
    ):
        frame = frame.f_back
    return int(not (frame and frame.f_globals["__name__"].startswith("anypca")))


class Device:
    def __init__(self, device=None):
        self.id = _current() if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __enter__(self):
        _entered.set((*_entered.get(), self.id))

    def __exit__(self, *_):
        _entered.set(_entered.get()[:-1])

    def __repr__(self):
        return f"<CUDA Device {self.id}>"


def bare(x):
    """Return what a kernel would read."""
    if isinstance(x, ndarray):
        if x.device != Device():
            raise ValueError(f"The array is on {x.device}, but the current device is {Device()}.")
        return x.held
    if isinstance(x, np.ndarray):
        raise TypeError(f"Unsupported type {type(x)}")
    return type(x)(map(bare, x)) if type(x) in (list, tuple) else x


def wrapped(x, device=None):
    if isinstance(x, tuple):
        return tuple(map(wrapped, x))
    array = object.__new__(ndarray)
    array.held, array.device = np.asarray(x), device or Device()
    if array.dtype.char not in "?bBhHiIlLqQefdFDE":
        raise ValueError(f"Unsupported dtype {array.dtype}")
    return array


def flushed(x):
    if getattr(x, "dtype", None) != np.float32:
        return x
    subnormal = (np.abs(x) < 2.0**-126) & (x != 0)
    return np.where(subnormal, np.float32(0), x) if subnormal.any() else x


def launched(name, operands, result, **options):
    results = [np.asarray(x) for x in (result if isinstance(result, tuple) else (result,))]
    if exceeds_memory(results):
        raise OutOfMemoryError(results[0].nbytes, 0)
    charge(name, [x for x in operands if isinstance(x, np.ndarray)], results, **options)
    return wrapped(result)


def _ufunc(name):
    def call(*args, out=None, dtype=None):
        operands = bare(args)
        with np.errstate(all="ignore"):
            result = flushed(getattr(np, name)(*map(flushed, operands), dtype=dtype))
        result = launched(name, operands, result)
        if out is None:
            return result
        np.copyto(bare(out), result.held)
        return out

    return call


def _function(name):
    def call(*args, **options):
        operands = bare(args)
        with np.errstate(all="ignore"):
            result = getattr(np, name)(*operands, **{k: bare(v) for k, v in options.items()})
        return launched(name, operands, result, launch=name != "empty", waits=name == "nonzero")

    return call


def _view(name):
    def call(x, *args, **options):
        result = getattr(np, name)(x.held, *args, **options)
        if result.size and not np.may_share_memory(result, x.held):
            return launched(name, [bare(x)], result)
        return wrapped(result, x.device)

    return call


def _solver(name, solve):
    def call(x, *args, **options):
        operands, raises = bare((x, *args)), _on_failure.get() == "raise"
        if x.dtype.itemsize < 4:
            raise TypeError(f"array type {x.dtype} is unsupported in linalg")
        for _ in range(x[..., 0, 0].size - 1 if name in ("qr", "svd") and x.size else 0):
            charge(name)  # These take the matrices of a stack one by one.
        return launched(name, operands, solve(*operands, **options), waits=raises)

    return call


def _cholesky(x):
    """A failure that is ignored leaves numbers, not NaN, and a pivot that is not positive."""
    if _on_failure.get() == "raise":
        return np.linalg.cholesky(x)
    potrf = scipy.linalg.get_lapack_funcs("potrf", (x,))
    factors = [potrf(each, lower=1)[0] for each in x.reshape(-1, *x.shape[-2:])]
    return np.reshape(factors, x.shape).astype(x.dtype)


def _eigh(x):  # Unlike NumPy, cuSOLVER stays in float32.
    single = x.ndim == 2 and x.size
    return scipy.linalg.eigh(x, driver="evd", check_finite=False) if single else np.linalg.eigh(x)


def _inv(x):
    try:
        return np.linalg.inv(x)
    except np.linalg.LinAlgError:
        if _on_failure.get() == "raise":
            raise
        return x * np.nan if x.ndim == 2 else np.stack([_inv(each) for each in x])


def matmul(left, right):
    operands = bare((left, right))
    for x in operands:  # cuBLAS is given stacks in C order, and matrices in either.
        stacked = builtins.max(left.ndim, right.ndim) > 2
        if not (x.flags.c_contiguous if stacked else x.flags.forc):
            charge("copy", [x], [x])
    with np.errstate(all="ignore"):
        result = operands[0] @ operands[1]
    return launched("matmul", operands, result, product=(result.dtype.name, left.shape[-1]))


class ndarray:
    __array_priority__, __hash__ = 100, None
    T = property(lambda self: wrapped(self.held.T, self.device))
    mT = property(lambda self: wrapped(self.held.mT, self.device))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        return getattr(sys.modules["cupy"], ufunc.__name__)(*args, **options)

    data = property(lambda self: types.SimpleNamespace(ptr=bare(self).ctypes.data))

    def set(self, values, stream):
        stream.queue.append(lambda: np.copyto(self.held, values))

    def get(self, order="C"):
        charge("get", [self.held], waits=True)
        return self.held.copy(order)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def __len__(self):
        return len(self.held)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __repr__(self):
        return repr(self.held)

    def __reduce__(self):
        return array, (self.get("A"),)

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def copy(self, order="C"):
        return launched("copy", [self.held], self.held.copy(order))

    def astype(self, dtype, order="K", copy=True):
        if self.dtype == dtype:
            return self.copy(order) if copy else self
        with np.errstate(all="ignore"):
            return launched(
                "astype", [self.held], flushed(flushed(bare(self)).astype(dtype, order))
            )

    def view(self, dtype):
        return wrapped(self.held.view(dtype), self.device)

    def reshape(self, *shape):
        return _view("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def ravel(self):
        return self.reshape(-1)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if builtins.any(isinstance(part, ndarray) for part in parts):
            masked = builtins.any(getattr(part, "dtype", None) == np.bool_ for part in parts)
            return launched("index", [], bare(self)[bare(parts)], waits=masked)
        whole = parts if builtins.any(part is ... for part in parts) else (*parts, ...)
        return wrapped(self.held[whole], self.device)

    def __setitem__(self, index, values):
        bare(self)[bare(index)] = bare(values)
        charge("assign", [self[index].held] * 2)

    def __matmul__(self, other):
        return NotImplemented if _defers(other) else matmul(self, other)


def _defers(other):
    return getattr(other, "__array_ufunc__", True) is None


for _name in ("shape", "dtype", "ndim", "size", "nbytes", "strides", "itemsize", "flags"):
    setattr(ndarray, _name, property(operator.attrgetter(f"held.{_name}")))
for _name, _long in OPERATORS.items():
    _call = _ufunc(_long)
    setattr(
        ndarray, f"__{_name}__", lambda x, y, f=_call: NotImplemented if _defers(y) else f(x, y)
    )
    setattr(ndarray, f"__r{_name}__", lambda x, y, f=_call: f(y, x))
    setattr(ndarray, f"__i{_name}__", lambda x, y, f=_call: f(x, y, out=x))
for _name, _long in {"neg": "negative", "abs": "abs", "invert": "invert"}.items():
    setattr(ndarray, f"__{_name}__", _ufunc(_long))
for _name in ("sum", "max", "min", "mean", "all", "any"):
    setattr(ndarray, _name, _function(_name))


def array(values, dtype=None, copy=True, order="K"):
    return launched("array", [], np.array(getattr(values, "held", values), dtype, order=order))


def asarray(values, dtype=None):
    here = isinstance(values, ndarray) and values.device == Device()
    return values if here and dtype in (None, values.dtype) else array(values, dtype)


def asnumpy(x):
    return x.get() if isinstance(x, ndarray) else np.asarray(x)


@contextmanager
def errstate(*, linalg):
    token = _on_failure.set(linalg)
    try:
        yield
    finally:
        _on_failure.reset(token)


class Stream:
    """Its work is put off until it is waited for. It serves as its own events."""

    def __init__(self, non_blocking=False):
        self.queue = []

    def record(self):
        return self

    def wait_event(self, event):
        event.synchronize()

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()


#: What each of anypca's own kernels computes. On a GPU they are tested against the same.
KERNELS = {
    "anypca_widened_less": lambda x, origin: x.astype(np.float64) - origin,
    "anypca_halved": lambda x, origin, factor: ((x - origin) * factor).astype(np.float16),
}


def _kernel(inputs, outputs, code, name):
    return lambda *args: launched(name, bare(args), KERNELS[name](*bare(args)))


def _gemm(_, turn_a, turn_b, m, n, k, one, *rest):
    """`cublasGemmStridedBatchedEx`, on the addresses of column-major matrices."""
    count = rest[-3]

    def stack(address, code, line, step, rows, columns, turned=False):
        dtype, shape = np.dtype("fde"[code]), (columns, rows) if turned else (rows, columns)
        assert line >= shape[0]
        strides = tuple(dtype.itemsize * cells for cells in (step, 1, line))
        layout = {"data": (address, False), "shape": (count, *shape), "strides": strides}
        seen = np.asarray(
            types.SimpleNamespace(__array_interface__=layout | {"typestr": dtype.str})
        )
        return seen.mT if turned else seen

    a, b, c = (
        stack(*rest[:4], m, k, turn_a),
        stack(*rest[4:8], k, n, turn_b),
        stack(*rest[9:13], m, n),
    )
    with np.errstate(all="ignore"):
        c[...] = a.astype(c.dtype) @ b.astype(c.dtype)
    launched("gemm", (a, b), c, product=(a.dtype.name, k))


def _solve_triangular(factor, rows, lower):
    pairs = zip(*(bare(x).reshape(-1, *x.shape[-2:]) for x in (factor, rows)), strict=True)
    solved = [scipy.linalg.blas.dtrsm(1.0, a, b, lower=lower) for a, b in pairs]
    return launched("trsm", bare((factor, rows)), np.reshape(solved, rows.shape))


class csr_matrix:
    """Two dimensions, and floats or booleans only. It holds any format of SciPy's."""

    ndim = 2

    def __init__(self, given, shape=None):
        if isinstance(given, tuple):
            given = scipy.sparse.csr_matrix(bare(given), shape=shape)
        elif shape is None:
            given = scipy.sparse.csr_matrix(given, copy=True)
        if given.dtype.char not in "?fdFD":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")
        self.held, self.shape, self.dtype, self.device = given, given.shape, given.dtype, Device()
        self.has_canonical_format = given.has_canonical_format

    data = property(lambda self: wrapped(self.held.data, self.device))
    indices = property(lambda self: wrapped(self.held.indices, self.device))
    indptr = property(lambda self: wrapped(self.held.indptr, self.device))
    T = property(lambda self: csr_matrix(self.held.T, self.shape[::-1]))

    def tocsr(self):
        return self if self.held.format == "csr" else self.copy()

    def copy(self):
        charge("sparse copy", [bare(self.data)])
        return csr_matrix(self.held)

    def sum_duplicates(self):
        self.held.sum_duplicates()

    def toarray(self):
        return launched("to_dense", [bare(self.data)], self.held.toarray())

    def __add__(self, other):
        charge("sparse sum", [bare(self.data)], waits=True)
        return csr_matrix(self.held + other.held)

    def __matmul__(self, other):
        operands = bare((self.data, other))
        return launched("sparse product", operands, np.asfortranarray(self.held @ operands[1]))


def install():
    """Make ``import cupy`` and ``import cupyx.scipy.sparse`` find this."""

    def module(name, **members):
        made = sys.modules[name] = types.ModuleType(name)
        vars(made).update(members, __path__=[], __all__=list(members))
        made.__spec__ = ModuleSpec(name, None)
        if "." in name:
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, made)

    names = {name: _ufunc(name) for name in UFUNCS.split()}
    names |= {name: _function(name) for name in FUNCTIONS.split()}
    names |= {name: _view(name) for name in VIEWS.split()}
    names |= {name: getattr(np, name) for name in AS_IN_NUMPY.split()}
    own = {"ndarray": ndarray, "array": array, "asarray": asarray, "asnumpy": asnumpy}
    module("cupy", **names, **own, ElementwiseKernel=_kernel, matmul=matmul, __version__="14.2.0")
    solvers = {name: getattr(np.linalg, name) for name in ("qr", "svd", "solve", "lstsq")}
    solvers |= {"cholesky": _cholesky, "eigh": _eigh, "inv": _inv}
    solvers = {name: _solver(name, solve) for name, solve in solvers.items()}

    def norm(x, **options):
        return launched("norm", [x.held], np.linalg.norm(bare(x), **options))

    module("cupy.linalg", **solvers, norm=norm)
    module("cupy.fft")
    streams = {"Stream": Stream, "get_current_stream": Stream}
    module("cupy.cuda", Device=Device, **streams, get_cublas_handle=int)
    codes = {"OP_N": 0, "OP_T": 1, "COMPUTE_32F": 68, "COMPUTE_64F": 70, "GEMM_DEFAULT": -1}
    codes = {f"CUBLAS_{name}": code for name, code in codes.items()}
    module("cupy.cuda.cublas", gemmStridedBatchedEx=_gemm, **codes)
    module("cupy.cuda.device", Device=Device)
    module("cupy.cuda.memory", OutOfMemoryError=OutOfMemoryError)
    module("cupy.cuda.runtime", getDeviceProperties=lambda _: CARD, is_hip=False)
    module("cupyx", errstate=errstate, empty_pinned=np.empty)
    module("cupyx.scipy")
    module("cupyx.scipy.linalg", solve_triangular=_solve_triangular)
    module("cupyx.scipy.sparse", csr_matrix=csr_matrix, issparse=lambda x: type(x) is csr_matrix)
