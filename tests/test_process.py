"""Threads, forks, interruptions and size limits: the process is left as it was found."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import threadpoolctl
from reference import assert_promise, assert_same, decaying, tolerance

import anypca


def thread_counts():
    return [library["num_threads"] for library in threadpoolctl.threadpool_info()]


def fit_large(seed):
    return anypca.fit(decaying(30_000, 60, seed=seed), 3)


@pytest.mark.usefixtures("two_threads")
def test_concurrent_fits(xp):
    problems = [decaying(*shape) for shape in [(30_000, 60), (60, 9000), (50, 5), (800, 750)]]
    expected, before = [anypca.fit(X, 3) for X in problems], thread_counts()
    with ThreadPoolExecutor(8) as pool:
        models = list(pool.map(lambda X: anypca.fit(xp(X), 3), problems * 3))
    for model, alone in zip(models, expected * 3, strict=True):
        assert_same(model, alone, xp, tolerance(xp))
    assert thread_counts() == before


@pytest.mark.parametrize("threads", [1, 2])
def test_an_interrupted_fit_restores_the_users_thread_limit(monkeypatch, threads):
    def interrupt(*_):
        raise KeyboardInterrupt

    with threadpoolctl.threadpool_limits(threads):
        before = thread_counts()
        with monkeypatch.context() as patch:
            patch.setattr(anypca._centring.measure, "add_cross", interrupt)
            with pytest.raises(KeyboardInterrupt):
                fit_large(0)
        assert thread_counts() == before
        assert_promise(fit_large(0), decaying(30_000, 60))


@pytest.mark.only("torch")
def test_torch_precision_survives_threads_and_errors(xp):
    import torch

    X = xp(decaying(2000, 100), "float32")

    def fit_or_fail(index):
        if index % 2:
            return anypca.fit(X.clone().requires_grad_(), 5)
        with pytest.raises(ValueError, match="NaN"):
            anypca.fit((X * torch.nan).requires_grad_(), 5)
        return anypca.fit(X, 5)

    torch.set_float32_matmul_precision("medium")
    try:
        with ThreadPoolExecutor(4) as pool:
            models = list(pool.map(fit_or_fail, range(8)))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    for model in models:
        assert_promise(model, xp.numpy(X), xp)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux only")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.usefixtures("two_threads")
def test_after_fork_and_in_joblib_workers():
    expected = fit_large(1)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same(pool.apply_async(fit_large, (1,)).get(timeout=60), expected)
    for model in joblib.Parallel(2)(
        joblib.delayed(anypca.fit)(decaying(30_000, 60, seed=1), 3) for _ in "ab"
    ):
        assert_same(model, expected)


CAPPED = """
import resource, numpy as np, pytest, scipy.sparse, anypca
wide = np.random.default_rng(0).normal(size=(3, 100_000))
huge = scipy.sparse.eye_array(200_000, format="csr")
model = anypca.fit(wide, 2)
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**28, -1))
for call in (
    lambda: anypca.Moments.of(wide),
    lambda: anypca.PCA(2).partial_fit(wide),
    lambda: anypca.fit_batches(iter([wide]), 2),
    lambda: anypca.fit(wide, 2, solver="covariance"),
    lambda: anypca.fit(huge, 2, solver="gram"),
    lambda: anypca.fit(huge, 2, solver="svd"),
    lambda: anypca.fit(huge),
    lambda: anypca.fit(huge, 50_000),
    model.covariance,
    model.precision,
):
    with pytest.raises(ValueError, match="limit"):
        call()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory cap")
def test_limits_are_refused_before_memory_is_taken(pytestconfig):
    run = subprocess.run(
        [sys.executable, "-c", CAPPED], cwd=pytestconfig.rootpath / "src", capture_output=True
    )
    assert run.returncode == 0, run.stderr.decode()


def blas_threads():
    pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    return {each["num_threads"] for each in pools}


@pytest.fixture
def paused_fit(monkeypatch):
    """With BLAS at four threads: starts a fit in another thread, and gives the way to end it."""
    add_cross, inside, resume = (
        anypca._centring.measure.add_cross,
        *(threading.Event() for _ in "ab"),
    )

    def pause(*arguments):
        inside.set()
        assert resume.wait(60)
        add_cross(*arguments)

    def start():
        future = pool.submit(fit_large, 0)
        assert inside.wait(60)
        return lambda: (resume.set(), future.result(60))

    monkeypatch.setattr(anypca._centring.measure, "add_cross", pause)
    with ThreadPoolExecutor(1) as setter:  # A thread that ends, and so keeps no claim on BLAS.
        before = setter.submit(threadpoolctl.threadpool_limits, 4, "blas").result()
    with ThreadPoolExecutor(1) as pool:
        yield start
        resume.set()
    with before:
        pass


def test_a_fit_that_outlasts_another_limit_does_not_restore_it(paused_fit):
    with threadpoolctl.threadpool_limits(1):
        finish = paused_fit()
    finish()
    assert blas_threads() == {4}


def test_a_limit_set_during_a_fit_stands(paused_fit):
    finish = paused_fit()
    with threadpoolctl.threadpool_limits(3):
        finish()
        assert blas_threads() == {3}


def test_a_limit_that_outlasts_a_fit_does_not_leave_ours_behind(paused_fit):
    pytest.importorskip(
        "threadpoolctl", "3.8", reason="older versions do not show who holds a limit"
    )
    finish = paused_fit()
    with threadpoolctl.threadpool_limits(1):
        finish()
        assert blas_threads() == {1}
    while retry := anypca._backends.cpu.threads.CORES._retry:
        retry.join()
    assert blas_threads() == {4}


def test_the_last_of_two_fits_restores_the_limit(paused_fit):
    with anypca._backends.HOST.guard(10**6):
        finish = paused_fit()
    assert blas_threads() == {1}
    finish()
    assert blas_threads() == {4}


def test_after_an_interrupt_the_other_threads_stop_at_their_next_block(monkeypatch):
    main, working, blocks = threading.current_thread(), threading.Event(), []

    def add_cross(*_):
        if threading.current_thread() is main:
            assert working.wait(60)
            raise KeyboardInterrupt
        blocks.append(working.set())
        assert anypca._backends.cpu.threads._abandoned.get().wait(60)

    monkeypatch.setattr(anypca._centring.measure, "add_cross", add_cross)
    with threadpoolctl.threadpool_limits(2), pytest.raises(KeyboardInterrupt):
        fit_large(0)
    assert len(blocks) == 1


@pytest.mark.parametrize(
    ("result_cells", "workers"),
    [(100 * 100, 64), (500 * 500, 16), (16 * 20_000, 13), (784 * 784, 0)],
)
def test_many_cores_are_capped_by_the_memory_of_their_results(monkeypatch, result_cells, workers):
    """Only a wide product is left to BLAS's own threads, for which the count is 0."""
    from anypca._backends import HOST
    from anypca._data import as_source
    from anypca._data.base import Walk
    from anypca._data.inputs import open_input

    monkeypatch.setattr(HOST.threads, "workers", lambda: 64)
    source = as_source(open_input(np.broadcast_to(0.0, (10**6, 1000))))
    assert source.workers(source.cells, Walk(source.dtype, result_cells)) == workers


def test_a_blas_with_a_limit_for_each_thread_is_held_to_one_in_each(monkeypatch):
    from anypca._backends.cpu import own_limit, threads

    local, cores = threading.local(), threads.Cores()

    def read():
        return getattr(local, "limit", 3)

    def write(limit):
        before, local.limit = read(), limit
        return before

    monkeypatch.setattr(own_limit, "_controls", lambda: [(read, write)])
    monkeypatch.setitem(vars(cores), "_libraries", [])
    with cores.claimed():
        assert cores.workers() == 3
        assert cores.map(lambda _: read(), range(3)) == [1, 1, 1]
        with cores.all_cores():
            assert read() == 3
    with cores.claimed(cap=2), cores.all_cores():
        assert read() == 2
    assert (read(), cores.workers()) == (3, 1)
