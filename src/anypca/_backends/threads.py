"""Threads over row blocks, each with single-threaded BLAS.

That beats BLAS's own threads on narrow data, and it keeps the separate pools of NumPy and SciPy
from spinning against each other. The limit is process-wide, so its users are counted and the last
one out restores it.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cached_property
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_sharing = ContextVar("sharing", default=False)


class Cores:
    """Hands the cores to our pool or to BLAS."""

    def __init__(self) -> None:
        self._saved: list[int] = []
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    @cached_property
    def _libraries(self) -> list[Any]:
        # Other builds limit threads per caller, so they are left to thread themselves.
        return list(ThreadpoolController().select(threading_layer="pthreads").lib_controllers)

    @cached_property
    def kernels(self) -> str | None:
        """The processor family that OpenBLAS chose its code for."""
        return getattr(self._libraries[0], "architecture", None) if self._libraries else None

    def _reset(self) -> None:
        # A forked child has none of the threads that held the lock, the limit or the pool.
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="anypca")
        self._holders = self._lifters = 0
        self._apply()

    def _apply(self) -> None:
        limited = self._holders and not self._lifters
        for index, threads in enumerate(self._saved):
            self._libraries[index].set_num_threads(1 if limited else threads)
        if not self._holders:
            self._saved = []

    @contextmanager
    def claimed(self, *, holders: int = 0, lifters: int = 0) -> Iterator[None]:
        """Hold BLAS at one thread, or lift that for one large call."""
        self._count(holders, lifters)
        try:
            yield
        finally:
            self._count(-holders, -lifters)

    def _count(self, holders: int, lifters: int) -> None:
        with self._lock:
            if not self._holders:
                self._saved = [library.num_threads for library in self._libraries]
            self._holders += holders
            self._lifters += lifters
            self._apply()

    def workers(self) -> int:
        """Return the threads that BLAS had before the limit, so that a user's cap is honoured."""
        return 1 if _sharing.get() or self._lifters else min(self._saved, default=1)

    def map(self, function: Callable[[T], R], shares: Sequence[T]) -> list[R]:
        """Divide the shares among this thread and as many of the pool's as there are cores."""

        def run(start: int) -> list[R]:
            return [function(share) for share in shares[start : start + step]]

        step = -(-len(shares) // self.workers())
        if step == len(shares):
            return run(0)
        with self.as_one_share():
            starts = range(step, len(shares), step)
            others = [self._pool.submit(copy_context().run, run, start) for start in starts]
            try:
                return run(0) + [result for future in others for result in future.result()]
            finally:
                wait(others)

    @contextmanager
    def as_one_share(self) -> Iterator[None]:
        token = _sharing.set(True)
        try:
            yield
        finally:
            _sharing.reset(token)

    @property
    def sharing(self) -> bool:
        """Whether this thread is working on one share among several."""
        return _sharing.get()


CORES = Cores()
