"""Weights, missing cells, and the tools for reading a model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_promise, assert_same, decaying, normal, tolerance

import anypca


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "svd"])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
def test_whole_weights_equal_repeated_rows(xp, dtype, solver, options):
    X, weights = xp.numpy(xp(decaying(200, 60), dtype)), np.arange(200) % 4
    model = anypca.fit(xp(X), 4, sample_weight=xp(weights, "int32"), solver=solver, **options)
    assert model.n_samples == 300
    assert_promise(model, np.repeat(X, weights, axis=0), xp, **options)


@pytest.mark.parametrize("total", [1, 1e-12])
def test_small_weights_count_in_proportion(xp, total):
    X, weights = decaying(50, 4), np.random.default_rng(0).random(50)
    scaled = weights * total / weights.sum()
    halves = (anypca.Moments.of(xp(X[part]), scaled[part]) for part in (slice(9), slice(9, 50)))
    for model in (anypca.fit(xp(X), sample_weight=scaled), anypca.fit(sum(halves))):
        assert_allclose(
            xp.numpy(model.covariance()), np.cov(X.T, aweights=weights), atol=tolerance(xp)
        )


def test_a_row_of_weight_zero_has_no_say(xp):
    X = decaying(50, 4)
    X[0] = 1e12
    model = anypca.fit(xp(X), 2, sample_weight=np.arange(50) > 0)
    assert_same(model, anypca.fit(X[1:], 2), xp, tolerance(xp))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "row 1"),
        ([1, 1, np.nan], "row 2"),
        ([0, 0, 0], "zero"),
        ([1, 1], "per row"),
        ([0, 1, 0], "2 rows"),
    ],
)
def test_bad_weights(xp, weights, message):
    with pytest.raises(ValueError, match=message):
        anypca.fit(xp(normal(3, 2)), sample_weight=weights)


def with_gaps(n=2000, d=30, noise=0.3):
    full = (normal(n, 3) * [3, 2, 1]) @ normal(3, d, seed=1) + noise * normal(n, d, seed=2) + 10
    return full, np.where(np.random.default_rng(3).random((n, d)) < 1 / 3, np.nan, full)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("noise", [0, 0.3])
def test_em_recovers_variances_and_scores(xp, scale, noise):
    full, holed = with_gaps(noise=noise)
    model, truth = (
        anypca.fit(xp(holed), 3, missing="em", scale=scale),
        anypca.fit(full, 3, scale=scale),
    )
    assert model.report.converged
    assert_allclose(xp.numpy(model.explained_variance), truth.explained_variance, rtol=0.02)
    rebuilt = xp.numpy(model.inverse_transform(model.transform(xp(holed))))
    best = truth.inverse_transform(truth.transform(full))
    assert np.std(rebuilt - full) < 1.25 * np.std(best - full) + 0.01


def test_em_without_gaps_is_the_plain_fit(xp):
    X = decaying(50, 8)
    assert_same(anypca.fit(xp(X), 3, missing="em"), anypca.fit(X, 3), xp, tolerance(xp))


def test_em_scores_an_empty_row_at_the_mean(xp):
    model = anypca.fit(xp(with_gaps(200)[1]), 3, missing="em")
    assert_allclose(xp.numpy(model.transform(xp(np.full((1, 30), np.nan)))), 0, atol=1e-5)


def test_em_says_when_it_has_not_converged(monkeypatch):
    monkeypatch.setattr(anypca._solvers.em, "MAX_ITERATIONS", 2)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not anypca.fit(with_gaps(200)[1], 3, missing="em").report.converged


@pytest.mark.parametrize("scale", [False, True])
def test_loadings_contributions_and_cos2(xp, scale):
    X, tol = decaying(100, 5) * [1, 2, 3, 4, 5], tolerance(xp)
    model = anypca.fit(xp(X), scale=scale, whiten=True)
    scores, spread = (
        xp.numpy(model.transform(xp(X))),
        1 if scale else X.std(axis=0, ddof=1)[:, None],
    )
    correlations = np.corrcoef(X.T, scores.T)[:5, 5:]
    assert_allclose(xp.numpy(model.loadings()) / spread, correlations, atol=tol)
    assert_allclose(xp.numpy(model.cos2()), correlations**2, atol=tol)
    for table in (model.contributions(), model.contributions(xp(X))):
        assert_allclose(xp.numpy(table).sum(axis=0), 100, rtol=tol)
    every = xp.numpy(model.cos2(xp(X)))
    assert_allclose(every.sum(axis=1), 1, rtol=tol)
    assert_allclose(xp.numpy(model.truncate(2).cos2(xp(X))), every[:, :2], atol=tol)


def test_varimax_finds_simple_structure(xp):
    pattern = np.kron(np.diag([1.1, 1.0, 0.9]), np.ones((1, 4)))
    X = normal(5000, 3) @ pattern + 0.05 * normal(5000, 12, seed=1)
    model = anypca.fit(xp(X), 3)
    rotated, scores = xp.numpy(model.varimax()), xp.numpy(model.varimax(xp(X)))
    assert_allclose(rotated.T, pattern, atol=0.03)
    rebuilt = xp.numpy(model.inverse_transform(model.transform(xp(X))) - model.mean)
    assert_allclose(scores @ rotated.T, rebuilt, atol=tolerance(xp))


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "svd"])
@pytest.mark.parametrize(
    "tail", [np.ones(37), 2 / np.arange(1, 38) ** 0.5], ids=["flat", "decaying"]
)
def test_about_alpha_of_clean_rows_exceed_each_limit(xp, solver, tail):
    spread = np.concatenate([[9, 7, 5], tail])
    model = anypca.fit(xp(normal(600, 40) * spread), 3, solver=solver)
    found = model.outliers(xp(normal(20_000, 40, seed=1) * spread), alpha=0.05)
    assert 0.03 < np.mean(xp.numpy(found.t2) > found.t2_limit) < 0.07
    assert 0.03 < np.mean(xp.numpy(found.q) > found.q_limit) < 0.08


def test_rounding_is_not_an_outlier(xp, dtype):
    X = xp(decaying(100, 5) + 100, dtype)
    found = anypca.fit(X).outliers(X)
    assert xp.numpy(found.q).max() <= found.q_limit


@pytest.mark.parametrize("shape", [(400, 60), (60, 400), (100, 100)])
@pytest.mark.parametrize("rank", [0, 4])
def test_threshold_finds_the_planted_rank(xp, shape, rank):
    X = normal(shape[0], rank) @ normal(rank, shape[1], seed=1) + normal(*shape, seed=2)
    assert anypca.fit(xp(X), "threshold").n_components == rank


def test_summary(xp):
    table = anypca.fit(xp([[-3.0, 1.0], [0.0, -2.0], [3.0, 1.0]])).summary()
    assert str(table).split("\n")[2].split() == ["PC2", "3", "25.00", "100.00"]
    assert "<td>PC1</td><td>9</td><td>75.00</td>" in table._repr_html_()


@pytest.mark.parametrize("options", [{"scale": True}, {"missing": "em"}], ids=str)
def test_contributions_sum_to_the_distances_and_find_the_fault(xp, options):
    X = normal(200, 2) @ normal(2, 8, seed=1) + 0.3 * normal(200, 8, seed=2)
    X[::7, 0] = np.nan if "missing" in options else X[::7, 0]
    model = anypca.fit(xp(X), 2, **options)
    X[5, 3] += 50
    found = model.outliers(xp(X))
    for parts, whole in ((found.q_contributions, found.q), (found.t2_contributions, found.t2)):
        assert_allclose(xp.numpy(parts).sum(axis=1), xp.numpy(whole), rtol=1e-3, atol=1e-4)
        assert xp.numpy(parts)[5].argmax() == 3


def test_contributions_are_labelled_and_stay_out_of_pickles():
    import pickle

    import scipy.sparse

    X = normal(300, 40) * (normal(300, 40, seed=1) > 1)
    table = pytest.importorskip("pandas").DataFrame(X).rename(index=str, columns="c{}".format)
    found = (model := anypca.fit(table, 2)).outliers(table.iloc[:, ::-1])
    assert found.q_contributions.index.equals(table.index)
    assert_allclose(
        found.q_contributions["c3"], model.outliers(scipy.sparse.csr_array(X)).q_contributions[:, 3]
    )
    with pytest.raises(ValueError, match=r"outliers.X. again"):
        _ = pickle.loads(pickle.dumps(found)).q_contributions


def test_correlations_of_other_columns(xp):
    X, repeats = normal(50, 4), np.arange(50) % 3
    others = np.c_[X[:, 0] + normal(50, seed=1) + 100, X[:, 1], np.full(50, 0.1)]
    others[:9, 1] = np.nan
    model = anypca.fit(xp(X), 2, whiten="zca")
    found = xp.numpy(model.correlations(xp(X), xp(others), xp(repeats * 1.0)))
    for column, start in enumerate((0, 9)):
        both = np.c_[others[:, column], anypca.fit(X, 2).transform(X)][start:]
        assert_allclose(
            found[column], np.corrcoef(np.repeat(both, repeats[start:], 0).T)[0, 1:], atol=1e-4
        )
    assert not found[2].any()
    with pytest.raises(ValueError, match="each of 50"):
        model.correlations(xp(X), xp(others[:7]))


@pytest.mark.parametrize("shape", [(300, 12), (20, 100)])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.only("numpy", "torch-sim", "strict", "cupy-gpu", "torch-cuda")
def test_parallel_analysis_finds_planted_factors(xp, shape, scale):
    X = normal(shape[0], 3) @ np.linalg.qr(normal(shape[1], 3, seed=1))[0].T * shape[1] ** 0.5
    X += 0.5 * normal(*shape, seed=2)
    assert anypca.fit(xp(X), "parallel", scale=scale).n_components == 3


@pytest.mark.parametrize("scale", [False, True])
def test_parallel_analysis_takes_one_noise_in_twenty_for_a_factor(scale, monkeypatch):
    monkeypatch.setattr("anypca._model.rank._DRAWS", (19, 19))
    counts = [
        anypca.fit(normal(30, 6, seed=seed), "parallel", scale=scale, seed=seed).n_components
        for seed in range(400)
    ]
    assert 0.02 * scale <= np.mean(np.array(counts) > 0) < 0.08


def test_uncentred_shares_sum_to_one_under_unequal_weights():
    model = anypca.fit(normal(9, 3) + 10, center=False, sample_weight=[1, 1] + [0.01] * 7)
    assert_allclose(model.cos2().sum(axis=1), 1)


def test_contributions_take_weights_of_all_row_axes():
    X, weights = normal(6, 10, 5), np.arange(60).reshape(6, 10) % 3
    model = anypca.fit(X.reshape(60, 5), 2, sample_weight=weights.ravel())
    assert_allclose(model.contributions(X, weights).sum(axis=(0, 1)), 100)
