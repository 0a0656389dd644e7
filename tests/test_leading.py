"""An iteration returns the leading components, not just any that have small residuals."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from reference import assert_promise, normal, one_of, planted

import anypca


def one_hot(sizes, value=1.0, dtype="float32"):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    cells = np.full(len(classes), value, dtype)
    return scipy.sparse.csr_array((cells, classes, np.arange(len(classes) + 1)))


def one_hot_variances(sizes, value):
    sizes = np.asarray(sizes, float)
    scatter = np.diag(sizes) - np.outer(sizes, sizes) / sizes.sum()
    return np.linalg.eigvalsh(scatter)[::-1] * value**2 / (sizes.sum() - 1)


@pytest.mark.sampled(2)
@pytest.mark.only("numpy", "torch-sim", "torch-cuda", "cupy")
@pytest.mark.parametrize(("seed", "count"), [(0, 3), (1, 1), (2, 12)])
@pytest.mark.usefixtures("two_threads")
def test_one_class_is_a_row_larger_than_the_rest(xp, seed, count):
    sizes = np.where(np.arange(1500) == 500, 701, 700)
    model = anypca.fit(xp.convert_sparse(one_hot(sizes)), count, solver="krylov", seed=seed)
    assert xp.numpy(model.components)[0, 500] > 0.99
    assert_allclose(xp.numpy(model.explained_variance), one_hot_variances(sizes, 1)[:count], 1e-4)


SPECTRA = {
    "just above a floor": [1.0004] + [1] * 398,
    "a few above a floor": [1.003, 1.002, 1.0005] + [1] * 396,
    "under large ones": [3, 2, 1.0004] + [1] * 396,
    "near tie across the cut": [2, 1.5, 1.0002, 1.0001, 1, 1, *np.linspace(0.99, 0.1, 393)],
    "more copies than a block": [2] * 11 + [1] * 388,
    "near copies": [*(2 + 1e-5 * np.arange(11)[::-1]), *np.linspace(1, 0.1, 388)],
    "two floors": [1.001] + [1] * 200 + [0.5] * 198,
}


@pytest.mark.sampled(2)
@pytest.mark.only("numpy", "torch-sim", "torch-cuda", "cupy")
@pytest.mark.parametrize("solver", ["krylov", "covariance", "gram"])
@pytest.mark.parametrize("count", [1, 4, 12])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_nothing_larger_is_left(xp, spectrum, count, solver):
    X = planted(400, 420, SPECTRA[spectrum]).astype("float32")
    assert_promise(anypca.fit(xp(X), count, solver=solver), X, xp)


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_evidence_survives_restarts(monkeypatch, dtype, spectrum):
    monkeypatch.setattr("anypca._solvers.lanczos._ROOMY_BASIS", 1)
    X = planted(400, 420, SPECTRA[spectrum]).astype(dtype)
    model = anypca.fit(X, 4, solver="krylov")
    assert_promise(model, X)


@pytest.mark.parametrize("count", [1, 3])
def test_nothing_larger_is_left_in_a_stack(xp, count):
    spectra = [[1 + lead] + [1] * 63 for lead in np.geomspace(6e-5, 0.1, 16)]
    stack = np.array([planted(80, 64, each, seed) for seed, each in enumerate(spectra)], "float32")
    model = anypca.fit(xp(stack), count)
    for index, X in enumerate(stack):
        assert_promise(one_of(model, index), X, xp)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "svd"])
def test_a_share_that_equals_the_fraction_is_not_more(xp, dtype, solver):
    for seed in range(6):
        X = xp(np.vstack([np.eye(4), -np.eye(4)]) @ np.linalg.qr(normal(4, 4, seed=seed))[0], dtype)
        assert anypca.fit(X, 0.5, solver=solver).n_components == 3
        assert anypca.fit(X, solver=solver).truncate(0.75).n_components == 4
        assert anypca.fit_batches([X], 0.25).n_components == 2


def large_sparse(size, scales=1.0):
    matrix = scipy.sparse.random_array((size, size), density=5 / size, rng=0, dtype=np.float32)
    return (matrix * np.float32(scales)).tocsr()


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_fraction_is_judged_by_the_count_it_needs():
    X = large_sparse(60_000, np.where(np.arange(60_000) % 12_000, 1, 1000))
    model, peak = peak_bytes(lambda: anypca.fit(X, 0.95))
    ratios = model.explained_variance_ratio
    assert ratios[:-1].sum() <= 0.95 < ratios.sum()
    assert model.n_components <= 5
    assert peak < 256 * 2**20


@pytest.mark.parametrize("X", [scipy.sparse.eye_array(30_000), large_sparse(20_000)])
def test_a_fraction_is_refused_once_it_must_pass_the_limit(X):
    def refused():
        with pytest.raises(ValueError, match=r"at least \d+ components.*limit of 4096"):
            anypca.fit(X, 0.99)

    assert peak_bytes(refused)[1] < 256 * 2**20


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "svd"])
def test_every_solver_holds_a_fraction_to_the_limit(monkeypatch, solver):
    monkeypatch.setattr("anypca._solvers.plan.most_components", lambda *sizes: 20)
    X = planted(300, 200, np.arange(1, 201) ** -0.5)
    shares = np.cumsum(1 / np.arange(1, 201)) / np.sum(1 / np.arange(1, 201))
    assert anypca.fit(X, float(shares[19] - 1e-4), solver=solver).n_components == 20
    with pytest.raises(ValueError, match="limit of 20"):
        anypca.fit(X, float(shares[19] + 1e-4), solver=solver)


def test_many_components_stay_within_the_documented_memory():
    count, width = 300, 40_000
    X = large_sparse(width, np.arange(1, width + 1) ** -0.4)
    model, peak = peak_bytes(lambda: anypca.fit(X, count))
    assert model.report.solver == "krylov"
    assert peak < 4 * (4 * count * width + 30 * count**2 + 1000 * width) + 64 * 2**20


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("count", [4, 8])
def test_copies_of_the_last_value_do_not_hide_a_larger_one(monkeypatch, seed, count):
    monkeypatch.setattr("anypca._solvers.costs.Operator.best_block", lambda *_: count)
    monkeypatch.setattr("anypca._solvers.schedule.Schedule._wait", lambda *_: 1)
    X = planted(900, 920, [1.0002] + [1] * 898).astype("float32")
    assert_promise(anypca.fit(X, count, solver="krylov", seed=seed), X)
