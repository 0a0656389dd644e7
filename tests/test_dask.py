"""Dask arrays, on threads and on a cluster of processes."""

import os
import signal

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from reference import assert_promise, decaying, normal, planted

import anypca

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")


@pytest.mark.parametrize("chunks", [(70, -1), (-1, 9), (70, 9), ((0, 1, 299), -1)], ids=str)
@pytest.mark.parametrize("solver", ["auto", "gram", "krylov", "svd"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_promise(dtype, chunks, solver, form):
    X = decaying(300, 24, dtype) + 100
    lazy = da.from_array(X, chunks).map_blocks(form, meta=form(X[:0, :0]))
    model = anypca.fit(lazy, 3, solver=solver, scale=True)
    assert_promise(model, X, scale=True)
    assert_allclose(model.transform(lazy).compute(), model.transform(X), atol=1e-3)


@pytest.mark.parametrize("chunks", [(100, -1), (100, 10)], ids=str)
def test_each_chunk_is_read_once_and_transform_is_lazy(chunks):
    X, reads = planted(800, 20, np.logspace(0, -4, 20)).astype(np.float32), []
    lazy = da.from_array(X, chunks).map_blocks(lambda x: reads.append(1) or x, meta=X[:0])
    model = anypca.fit(lazy)
    scores, density = model.transform(lazy), model.score_samples(lazy)
    rebuilt = model.inverse_transform(scores)
    assert len(reads) == lazy.npartitions
    assert_promise(model, X)
    assert_allclose(rebuilt.compute(), X, atol=1e-5)
    assert_allclose(density.compute(), model.score_samples(X), rtol=1e-2)


def test_wide_data_takes_the_gram_route():
    X = decaying(40, 20_000)
    model = anypca.fit(da.from_array(X, (-1, 3000)), 4)
    assert model.report.solver == "gram"
    assert_promise(model, X)


def test_a_bad_cell_is_located():
    X = normal(90, 6)
    X[71, 4] = np.inf
    with pytest.raises(ValueError, match=r"inf.*row 71, column 4"):
        anypca.fit(da.from_array(X, (20, 3)))


def test_progress(capsys):
    anypca.fit(da.from_array(normal(90, 6), (10, -1)), progress=True)
    assert "9/9" in capsys.readouterr().err


@pytest.fixture(scope="module")
def cluster():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    quiet = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options, **quiet) as cluster:
        yield cluster


@pytest.mark.parametrize("solver", ["auto", "gram", "krylov"])
def test_on_a_cluster(cluster, solver, capsys):
    X = planted(400, 30, 0.5 ** np.arange(12)) + 5
    lazy = da.from_array(X, (100, 15))
    with distributed.Client(cluster):
        model = anypca.fit(lazy, 3, solver=solver, progress=True)
        scores = model.transform(lazy).compute()
    assert "4/4" in capsys.readouterr().err
    assert_promise(model, X)
    assert_allclose(scores, model.transform(X), atol=1e-9)


def test_survives_a_killed_worker(cluster, tmp_path):
    X, marker = decaying(1200, 10), tmp_path / "killed"

    def dies_once(chunk, block_id=None):
        if block_id[0] == 7 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    with distributed.Client(cluster):
        model = anypca.fit(da.from_array(X, (100, -1)).map_blocks(dies_once, meta=X[:0]), 3)
    assert marker.exists()
    assert_promise(model, X)
