"""Devices, synchronised timing, peak memory and the machine's ceilings."""

import importlib
import platform
import time
import tracemalloc

import numpy as np
import scipy.sparse
import threadpoolctl


class Device:
    """NumPy on the CPU."""

    is_gpu = False

    def put(self, X):
        return X

    def get(self, x):
        return np.asarray(x)

    def wait(self):
        pass

    def describe(self):
        pools = threadpoolctl.threadpool_info()
        threads = max(pool["num_threads"] for pool in pools)
        kernels = ", ".join({pool["architecture"] for pool in pools if "architecture" in pool})
        return f"{platform.machine()} CPU, {threads} threads, {kernels}, NumPy {np.__version__}"

    def peak_bytes(self, call):
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak


class Torch(Device):
    def __init__(self, name):
        self.xp = self.torch = importlib.import_module("torch")
        self.name, self.is_gpu = name, name == "cuda"

    def put(self, X):
        if scipy.sparse.issparse(X):
            parts = map(self.put, (X.indptr, X.indices, X.data))
            return self.torch.sparse_csr_tensor(*parts, X.shape, check_invariants=False)
        return self.torch.from_numpy(X).to(self.name)

    def put_float64(self, X):
        return self.put(X).to_dense().to(self.torch.float64, copy=True)

    def get(self, x):
        return x.numpy(force=True)

    def wait(self):
        if self.is_gpu:
            self.torch.cuda.synchronize()

    def describe(self):
        where = self.torch.cuda.get_device_name() if self.is_gpu else super().describe()
        return f"{where}, torch {self.torch.__version__}"

    def peak_bytes(self, call):
        if not self.is_gpu:  # CPU tensors are worked on as NumPy arrays.
            return super().peak_bytes(call)
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        call()
        return self.torch.cuda.max_memory_allocated() - before


class CuPy(Device):
    is_gpu = True

    def __init__(self):
        self.xp = self.cupy = importlib.import_module("cupy")

    def put(self, X):
        if scipy.sparse.issparse(X):
            return importlib.import_module("cupyx.scipy.sparse").csr_matrix(X)
        return self.cupy.asarray(X)

    def put_float64(self, X):
        return (self.put(X).toarray() if scipy.sparse.issparse(X) else self.put(X)).astype(float)

    def get(self, x):
        return self.cupy.asnumpy(x)

    def wait(self):
        self.cupy.cuda.Device().synchronize()

    def describe(self):
        name = self.cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        return f"{name}, CuPy {self.cupy.__version__}"

    def peak_bytes(self, call):
        pool = self.cupy.cuda.MemoryPool()
        with self.cupy.cuda.using_allocator(pool.malloc):
            call()
        return pool.total_bytes()


DEVICES = {
    "numpy": Device,
    "torch": lambda: Torch("cpu"),
    "torch-cuda": lambda: Torch("cuda"),
    "cupy": CuPy,
}
HOST = Device()
PAUSE = 0.15


def once(call, device=HOST):
    """Return the seconds that a call takes, and its result."""
    device.wait()
    start = time.perf_counter()
    result = call()
    device.wait()
    return time.perf_counter() - start, result


def best(call, device=HOST, seconds=1.0, least=3):
    """Return the best time of at least `least` calls, and of as many as fit in `seconds`."""
    if device.is_gpu:
        seconds /= 4  # Its calls are many times shorter.
    else:
        time.sleep(PAUSE)  # Lets the threads of the previous library stop spinning.
    times = []
    while len(times) < least or (sum(times) < seconds and len(times) < 2000):
        times.append(once(call, device)[0])
    return min(times)


def ceilings(device):
    """Return float32 operations and bytes read per second, from a large product and a large sum."""
    device, size = (device, 8192) if device.is_gpu else (HOST, 3072)
    square = device.put(np.random.default_rng(0).random((size, size), np.float32))
    tall = device.put(np.ones((2**17, 1024), np.float32))
    other, row = square + 1, tall[0] + 1
    return 2 * size**3 / best(lambda: square @ other, device), 2**29 / best(
        lambda: tall @ row, device
    )


def readable(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def show(*cells):
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def show_header(*titles):
    show(*titles)
    show(*["---"] * len(titles))
