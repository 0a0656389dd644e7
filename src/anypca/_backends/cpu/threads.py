"""Threads over row blocks, each with single-threaded BLAS.

That beats BLAS's own threads on narrow data, and it keeps the separate pools of NumPy and SciPy
from spinning against each other. The limit is process-wide, so its users are counted, and the last
one out undoes what we changed and nothing else.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cached_property
from typing import Any

from threadpoolctl import ThreadpoolController

from anypca._backends.base import Threads
from anypca._backends.cpu import own_limit

_RETRY_SECONDS = 0.02

_sharing = ContextVar("sharing", default=False)
_cap = ContextVar("cap", default=sys.maxsize)
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Cores(Threads):
    """Hands the cores to our pool or to BLAS."""

    def __init__(self) -> None:
        #: The libraries that we have set to one thread, with the count to give back to each.
        self._owed: dict[Any, int] = {}
        self._limited, self._workers = False, 1
        #: The threads that we have set them to, which is more than 1 while a capped call runs.
        self._level = 1
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    @cached_property
    def _libraries(self) -> list[Any]:
        # These have one limit for the process. For the others, see `own_limit`.
        return list(ThreadpoolController().select(threading_layer="pthreads").lib_controllers)

    @cached_property
    def _no_limit(self) -> Any:
        return ThreadpoolController().select(prefix=[]).limit()

    @cached_property
    def kernels(self) -> str | None:
        """The processor family that OpenBLAS chose its code for."""
        found = ThreadpoolController().select(internal_api="openblas").lib_controllers
        return str(found[0].architecture) if found else None

    def _reset(self) -> None:
        # A forked child has none of the threads that held the lock, the limit or the pool.
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="anypca")
        self._holders = 0
        #: The cap of each call that has lifted the limit.
        self._lifters: list[int] = []
        self._retry: threading.Timer | None = None
        self._apply()

    def _apply(self) -> None:
        cap = min(self._lifters, default=1)
        limited = bool(self._holders) and (not self._lifters or cap < self._workers)
        level = cap if limited else 1
        if self._level > 1:
            self._set({each: 1 for each in self._owed if each.num_threads == self._level})
        if limited and not self._limited:
            found = {library: library.num_threads for library in self._libraries}
            lowered = self._set({library: 1 for library, threads in found.items() if threads > 1})
            self._owed |= {library: found[library] for library in lowered}
            self._workers = (
                min(found.values(), default=sys.maxsize) if len(lowered) == len(found) else 1
            )
        elif not limited and self._owed:
            # Any count but 1 was set by someone else meanwhile, and stands.
            due = {each: threads for each, threads in self._owed.items() if each.num_threads == 1}
            restored = self._set(due)
            self._owed = {each: threads for each, threads in due.items() if each not in restored}
            if self._owed and self._retry is None:
                # Another thread's limit began under ours, and will put our 1 back when it ends.
                self._retry = threading.Timer(_RETRY_SECONDS, self._try_again)
                self._retry.daemon = True
                self._retry.start()
        if level > 1:
            self._set(dict.fromkeys(self._owed, level))
        self._limited, self._level = limited, level

    def _try_again(self) -> None:
        with self._lock:
            self._retry = None
            self._apply()

    def _set(self, counts: dict[Any, int]) -> list[Any]:
        """Set these libraries' threads, and return those for which that had an effect.

        From version 3.8, threadpoolctl ignores all threads but the one that last set a limit, until
        that one leaves its outermost ``with``. The empty one here keeps us from being that thread.
        """
        with self._no_limit:
            for library, threads in counts.items():
                library.set_num_threads(threads)
        return [library for library, threads in counts.items() if library.num_threads == threads]

    @contextmanager
    def claimed(self, cap: int | None = None) -> Iterator[None]:
        """Hold BLAS at one thread, and our own use of the cores to a `cap`."""
        is_outermost = not (self._libraries or _cap.get() < sys.maxsize)
        allowed = own_limit.allowed() if is_outermost else _cap.get()
        token = _cap.set(min(cap or allowed, allowed))
        self._count(1)
        try:
            with self._own(1):
                yield
        finally:
            self._count(-1)
            _cap.reset(token)

    def _own(self, threads: int) -> AbstractContextManager[Any]:
        unknown = self._libraries or threads == sys.maxsize
        return nullcontext() if unknown else own_limit.limited_to(threads)

    def _count(self, holders: int) -> None:
        with self._lock:
            self._holders += holders
            self._apply()

    @contextmanager
    def _lifted(self, cap: int) -> Iterator[None]:
        with self._lock:
            self._lifters.append(cap)
            self._apply()
        try:
            with self._own(cap):
                yield
        finally:
            with self._lock:
                self._lifters.remove(cap)
                self._apply()

    def all_cores(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.sharing else self._lifted(_cap.get())

    def workers(self) -> int:
        """Return the threads that BLAS had before the limit, so that a user's cap is honoured."""
        free = self._limited and not _sharing.get() and (self._level == 1 or not self._libraries)
        workers = min(self._workers, _cap.get())
        return workers if free and workers < sys.maxsize else 1

    def map[T, R](self, function: Callable[[T], R], shares: Sequence[T]) -> list[R]:
        """Divide the shares among this thread and as many of the pool's as there are cores."""

        def run(start: int) -> list[R]:
            results = []
            with self._own(1) if start else nullcontext():
                for share in shares[start : start + step]:
                    self.stop_if_abandoned()
                    results.append(function(share))
            return results

        step = -(-len(shares) // self.workers())
        if step == len(shares):
            return run(0)
        abandoned, others = threading.Event(), []
        token = _abandoned.set(abandoned)
        try:
            with self.one_core():
                for start in range(step, len(shares), step):
                    others.append(self._pool.submit(copy_context().run, run, start))
                return run(0) + [result for future in others for result in future.result()]
        finally:
            # After an error or Ctrl-C, the other threads stop at their next block.
            abandoned.set()
            _abandoned.reset(token)
            wait([future for future in others if not future.cancel()])

    def stop_if_abandoned(self) -> None:
        abandoned = _abandoned.get()
        if abandoned is not None and abandoned.is_set():
            raise CancelledError

    @contextmanager
    def one_core(self) -> Iterator[None]:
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
