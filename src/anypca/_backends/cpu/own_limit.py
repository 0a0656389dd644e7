"""The thread limit of those builds of BLAS that keep one for each calling thread."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController


@functools.cache
def _controls() -> list[tuple[Callable[[], int], Callable[[int], int]]]:
    """Return for each such library how to read its limit, and how to set it and get the old one.

    Before version 3.7, threadpoolctl's own setters reach all threads.
    """

    def of_openmp(library: object) -> tuple[Callable[[], int], Callable[[int], int]]:
        read, write = (getattr(library, f"omp_{name}_threads") for name in ("get_max", "set_num"))
        return read, lambda threads: (read(), write(threads))[0]

    found = ThreadpoolController()
    mkl = [each.dynlib for each in found.select(internal_api="mkl").lib_controllers]
    openmp = [each.dynlib for each in found.select(threading_layer="openmp").lib_controllers]
    return [
        *((each.MKL_Get_Max_Threads, each.MKL_Set_Num_Threads_Local) for each in mkl),
        *(of_openmp(each) for each in openmp if hasattr(each, "omp_set_num_threads")),
    ]


def allowed() -> int:
    """Return the threads that the user allows this caller. Accelerate cannot be asked."""
    if controls := _controls():
        return min(read() for read, _ in controls)
    named = os.environ.get("VECLIB_MAXIMUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    return int(named) if named.isdigit() and int(named) else os.cpu_count() or 1


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    before = [write(threads) for _, write in _controls()]
    try:
        yield
    finally:
        for (_, write), old in reversed(list(zip(_controls(), before, strict=True))):
            write(old)
