"""Inputs on which other PCA libraries are wrong, with the right answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_promise, normal, planted

import anypca


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e4), ("float64", 1.7e9)])
def test_offset_does_not_cancel_digits(xp, dtype, offset):
    X = xp(normal(1000, 3) * [3, 2, 1] + (offset if xp.has_float64 else 1e4), dtype)
    model = anypca.fit(X)
    assert_promise(model, xp.numpy(X), xp)
    assert_allclose(xp.numpy(model.explained_variance), [9, 4, 1], rtol=0.1)


def test_mean_of_a_million_float32_rows(xp):
    X = xp(normal(1_000_000, 2) * [2, 1] + 1000, "float32")
    model = anypca.fit(X)
    assert_promise(model, xp.numpy(X), xp)
    assert_allclose(xp.numpy(model.mean), xp.numpy(X).mean(axis=0, dtype=float), rtol=2e-7)


def test_fit_transform_is_exact_and_equals_transform(xp):
    X = xp(normal(600, 600) / np.sqrt(np.arange(1, 601)))
    pca = anypca.PCA(50)
    assert_allclose(xp.numpy(pca.fit_transform(X)), xp.numpy(pca.transform(X)))
    assert_promise(pca.model_, xp.numpy(X), xp)


def test_small_singular_values(xp):
    X = xp(planted(500, 9, np.logspace(0, -8, 9)))
    assert_promise(anypca.fit(X), xp.numpy(X), xp)


@pytest.mark.parametrize("factor", [1e-25, 1e19])
def test_axes_and_ratios_do_not_depend_on_the_unit(xp, factor):
    X = normal(100, 3) * [3, 2, 1]
    plain, scaled = anypca.fit(xp(X, "float32")), anypca.fit(xp(X * factor, "float32"))
    for name in ("components", "explained_variance_ratio"):
        assert_allclose(xp.numpy(getattr(scaled, name)), xp.numpy(getattr(plain, name)), atol=1e-5)


def test_signs_survive_reversed_rows(xp, dtype):
    for seed in range(25):
        X = normal(40, 2, seed=seed)
        first, second = (anypca.fit(xp(x.copy(), dtype), scale=True) for x in (X, X[::-1]))
        assert_allclose(xp.numpy(first.components), xp.numpy(second.components), atol=1e-3)


def test_constant_data_explains_nothing(xp, dtype):
    model = anypca.fit(xp(np.full((30, 4), 0.1), dtype))
    assert not xp.numpy(model.explained_variance).any()
    assert not xp.numpy(model.explained_variance_ratio).any()


def test_masked_cells_are_missing():
    X = normal(30, 3)
    masked = np.ma.masked_greater(X, 1.5)
    with pytest.raises(ValueError, match="masked"):
        anypca.fit(masked)
    assert_allclose(anypca.fit(masked, missing="mean").mean, masked.mean(axis=0))


def test_null_components_whiten_to_zero(xp, dtype):
    model = anypca.fit(xp(normal(10, 30), dtype), whiten=True)
    assert not xp.numpy(model.transform(xp(normal(5, 30, seed=1), dtype)))[:, 9].any()


def test_tiny_data_whitens_to_one(xp):
    X = xp(normal(100, 3) * 1e-9, "float32")
    assert_allclose(xp.numpy(anypca.fit(X, whiten=True).transform(X)).std(0, ddof=1), 1, rtol=1e-4)


@pytest.mark.parametrize("whiten", [True, "zca"])
def test_whitening_inverts_and_leaves_the_density_alone(xp, whiten):
    X = xp(normal(100, 4) * [5, 3, 2, 1] + 2)
    model = anypca.fit(X, whiten=whiten)
    assert_allclose(xp.numpy(model.inverse_transform(model.transform(X))), xp.numpy(X), atol=1e-4)
    white, plain = anypca.fit(X, 2, whiten=whiten), anypca.fit(X, 2)
    assert_allclose(xp.numpy(white.covariance()), xp.numpy(plain.covariance()))
    assert_allclose(xp.numpy(white.score_samples(X)), xp.numpy(plain.score_samples(X)))


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "svd"])
def test_noise_variance_divides_by_d_minus_k(xp, solver):
    X = normal(20, 200)
    variances = np.linalg.eigvalsh(np.cov(X.T))
    model = anypca.fit(xp(X), 3, solver=solver)
    assert_allclose(xp.numpy(model.noise_variance), variances[:-3].sum() / 197, rtol=1e-4)


def test_mle_finds_the_rank_in_float32(xp):
    X = normal(500, 3).astype("float32") @ normal(3, 10, seed=1).astype("float32")
    assert anypca.fit(xp(X), "mle").n_components == 3


def test_a_fraction_is_chosen_afresh(xp):
    pca = anypca.PCA(0.9)
    assert pca.fit(xp(normal(200, 5) * [30, 1, 1, 1, 1])).n_components_ == 1
    assert pca.fit(xp(normal(200, 5))).n_components_ == 5


def test_a_first_batch_smaller_than_the_count_accumulates(xp):
    X = normal(30, 5)
    pca = anypca.PCA(3).partial_fit(xp(X[:2])).partial_fit(xp(X[2:]))
    assert_promise(pca.model_, xp.numpy(xp(X)), xp, one_pass=True)


def test_a_stream_forgets_no_direction(xp):
    batches = [[[3.0, 0], [-3, 0]]] + 50 * [[[0, 2.0], [0, -2]]]
    model = anypca.fit_batches(map(xp, batches), 1)
    assert_allclose(xp.numpy(model.components), [[0, 1]], atol=1e-6)
    assert_allclose(xp.numpy(model.explained_variance), [400 / 101], rtol=1e-6)


@pytest.mark.sampled(2)
@pytest.mark.only("numpy", "torch", "cupy")
def test_very_wide_data_is_a_small_problem(xp):
    X = xp(normal(100, 200_000), "float32")
    model = anypca.fit(X, 10)
    assert model.report.solver == "gram"
    assert_promise(model, xp.numpy(X), xp)
