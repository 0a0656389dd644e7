"""`anypca.PCA` beside scikit-learn's."""

import copy
import pickle
import weakref

import joblib
import numpy as np
import pytest
import scipy.sparse
import sklearn
import sklearn.decomposition
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_promise, assert_same, decaying, normal
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks as checks

import anypca
from anypca import PCA

ATTRIBUTES = "components_ explained_variance_ explained_variance_ratio_ singular_values_ mean_"


@pytest.mark.parametrize(
    "pca",
    [PCA(), PCA(1, whiten=True, svd_solver="arpack"), PCA(2, scale=True, missing="mean")],
    ids=str,
)
def test_check_estimator(pca):
    results = checks.check_estimator(pca, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 40
    assert not failed


@pytest.mark.parametrize(
    "check",
    [
        checks.check_dataframe_column_names_consistency,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_get_feature_names_out_error,
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
        checks.check_set_output_transform_polars,
        checks.check_global_output_transform_pandas,
        checks.check_global_set_output_transform_polars,
    ],
)
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
def test_column_name_and_output_checks(check):
    check("PCA", PCA())


@pytest.mark.only("strict", "torch", "cupy")
def test_array_api_checks(xp, monkeypatch):
    pytest.importorskip("sklearn", "1.9", reason="older array API checks take other arguments")
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    namespace, device = {
        "strict": ("array_api_strict", "device1"),
        "strict-no-float64": ("array_api_strict", "no_float64"),
        "torch-cuda": ("torch", "cuda"),
        "cupy": ("cupy", None),
    }.get(xp.name, ("torch", "cpu"))
    dtype = "float64" if xp.has_float64 else "float32"
    checks.check_array_api_input_and_values("PCA", PCA(3), namespace, device, dtype)
    if xp.has_float64:
        checks.check_array_api_same_namespace("PCA", PCA(3), namespace, device)


def test_has_every_parameter_with_its_default():
    assert sklearn.decomposition.PCA().get_params().items() <= PCA().get_params().items()


@pytest.mark.parametrize("shape", [(200, 12), (40, 40), (15, 60)])
@pytest.mark.parametrize("solver", ["auto", "full", "covariance_eigh", "arpack", "randomized"])
@pytest.mark.parametrize("whiten", [False, True])
def test_agrees_with_scikit_learn(shape, solver, whiten):
    X, new = decaying(*shape), normal(7, shape[1])
    ours = PCA(4, svd_solver=solver, whiten=whiten, iterated_power=20).fit(X)
    theirs = sklearn.decomposition.PCA(4, svd_solver="full", whiten=whiten).fit(X)
    for name in [*ATTRIBUTES.split(), "n_components_", "n_samples_", "n_features_in_"]:
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9, err_msg=name)
    assert_allclose(ours.transform(new), theirs.transform(new), atol=1e-8)
    assert_allclose(ours.inverse_transform(new[:, :4]), theirs.inverse_transform(new[:, :4]))
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    if shape[0] >= shape[1] and not whiten:
        assert_allclose(ours.noise_variance_, theirs.noise_variance_)
        assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-10)
        assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-7)
        assert_allclose(ours.score(new), theirs.score(new))


@pytest.mark.parametrize("count", [0, 0.5, 0.95, None, "mle"])
@pytest.mark.parametrize("seed", range(4))
def test_chooses_the_count_that_scikit_learn_does(xp, count, seed):
    X = normal(150, 3 + seed, seed=seed) @ normal(3 + seed, 14) + (1 + seed) / 2 * normal(
        150, 14, seed=9
    )
    ours, theirs = PCA(count).fit(xp(X)), sklearn.decomposition.PCA(count, svd_solver="full").fit(X)
    assert ours.n_components_ == theirs.n_components_
    assert ours.transform(xp(X)).shape == theirs.transform(X).shape


def test_arpack_runs_to_machine_precision():
    X = decaying(300, 200)
    assert_same(
        PCA(5, svd_solver="arpack").fit(X).model_, anypca.fit(X, 5, solver="svd"), tol=1e-12
    )


@pytest.mark.parametrize(
    "bad",
    [
        {"svd_solver": "x"},
        {"n_oversamples": 0},
        {"iterated_power": -1},
        {"random_state": "a"},
        {"tol": -1},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named_and_the_old_fit_stays(bad):
    pca = PCA(2).fit(normal(9, 4))
    with pytest.raises(ValueError, match=next(iter(bad))):
        pca.set_params(**bad).fit(normal(9, 3))
    assert pca.transform(normal(9, 4)).shape == (9, 2)


def test_unfitted():
    assert not hasattr(PCA(), "components_")
    with pytest.raises(NotFittedError):
        PCA().transform(normal(3, 2))


def test_edits_to_the_attributes_reach_transform():
    X = decaying(30, 5)
    pca = PCA(2).fit(X)
    scores = pca.transform(X)
    pca.components_[0] *= -1
    assert_allclose(pca.transform(X), scores * [-1, 1])
    pca.mean_ = np.zeros(5)
    assert_allclose(pca.transform(X), X @ pca.components_.T)
    assert_allclose(pca.fit(X).transform(X), scores)


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
def test_in_a_search_with_workers_and_pickles(tmp_path):
    X, y = load_digits(return_X_y=True)
    columns = ColumnTransformer([("pca", PCA(), slice(0, 60))], remainder="passthrough")
    grid = {"columntransformer__pca__n_components": [1, 30]}
    search = GridSearchCV(make_pipeline(columns, NearestCentroid()), grid, cv=2, n_jobs=2).fit(X, y)
    assert search.best_score_ > 0.8
    joblib.dump(search, tmp_path / "search")
    for stored in (
        joblib.load(tmp_path / "search", mmap_mode="r"),
        pickle.loads(pickle.dumps(search)),
    ):
        assert_array_equal(stored.predict(X), search.predict(X))


def test_weights_are_routed():
    X, weights = decaying(30, 5), np.arange(30) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(PCA(2).set_fit_request(sample_weight=True), "passthrough")
        fitted = clone(pipeline).fit(X, sample_weight=weights)[0]
    assert_same(fitted.model_, anypca.fit(np.repeat(X, weights, axis=0), 2))


def test_partial_fit_waits_to_decompose(monkeypatch):
    X, calls, solve = decaying(60, 5), [], anypca._solvers.solve
    monkeypatch.setattr(anypca._solvers, "solve", lambda *a: calls.append(1) or solve(*a))
    pca = PCA(2)
    for batch in np.array_split(X, 6):
        pca.partial_fit(batch)
    assert not calls
    assert (pca.n_samples_, pca.transform(X).shape, len(calls)) == (60, (60, 2), 1)
    assert pca.partial_fit(X[:1]).n_samples_ == 61


def test_a_refused_batch_changes_nothing(xp):
    X = xp.numpy(xp(decaying(60, 5)))
    pca = PCA(2).partial_fit(xp(X[:30]))
    for bad, message in ((X * np.nan, "NaN"), (X[:, :3], "features"), (X[0], "Reshape")):
        with pytest.raises(ValueError, match=message):
            pca.partial_fit(xp(bad))
    assert_promise(pca.partial_fit(xp(X[30:])).model_, X, xp, one_pass=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_grid_search_does_not_prefer_the_degenerate_model(dtype):
    X = (normal(50, 3) @ normal(3, 100, seed=1) + normal(50, 100, seed=2)).astype(dtype)
    search = GridSearchCV(PCA(), {"n_components": [1, 2, 3, 10, None]}).fit(X)
    assert search.best_params_ == {"n_components": 3}


def test_a_subclass_may_override_fit():
    class Logged(PCA):
        def fit(self, X, y=None):
            return super().fit(X)

    assert Logged(2).fit_transform(normal(9, 4)).shape == (9, 2)


def test_changes_after_the_fit_reach_transform_as_in_scikit_learn():
    X, results = decaying(60, 5), []
    for fitted in (PCA(3).fit(X), sklearn.decomposition.PCA(3).fit(X)):
        whitened = fitted.set_params(whiten=True).transform(X)
        fitted.explained_variance_ += 10
        damped = fitted.transform(X)
        fitted.components_ = fitted.components_[:2]
        results.append(np.hstack([whitened, damped, fitted.set_params(whiten=False).transform(X)]))
    assert_allclose(*results, atol=1e-9)


@pytest.mark.parametrize("shape", [(20, 5), (40, 300), (2000, 300), (500, 500)])
@pytest.mark.parametrize("solver", ["auto", "gram", "krylov", "svd"])
@pytest.mark.only("numpy", "torch")
def test_partial_fit_adds_to_any_fit(xp, shape, solver):
    X, half = decaying(*shape), shape[0] // 2
    first, weights = np.array(X[:half]), 1 + np.arange(half) % 2
    pca = PCA(2, svd_solver=solver, scale=True).fit(xp(first), sample_weight=weights)
    rows = np.vstack([np.repeat(first, weights, axis=0), X[half:]])
    first[:] = weights[:] = 0
    pca = copy.deepcopy(pca).set_params(svd_solver="auto").partial_fit(xp(X[half:]))
    assert_promise(pca.model_, rows, xp, scale=True, one_pass=True)


def test_partial_fit_adds_to_a_sparse_fit_with_gaps():
    X = decaying(200, 400) * (normal(200, 400) > 1)
    X[3, 5] = X[150, 5] = np.nan
    first, second = scipy.sparse.csr_array(X[:100]), scipy.sparse.csr_array(X[100:])
    pca = PCA(2, missing="mean").fit(first).partial_fit(second)
    assert_same(pca.model_, anypca.fit(X, 2, missing="mean"))


def test_large_rows_are_found_again_but_not_kept_alive(monkeypatch):
    monkeypatch.setattr("anypca._resume.MAX_COPIED", 0)
    X, other = decaying(60, 400), normal(5, 400)
    adding, changed, deleted = (PCA(2).fit(X[:40]) for _ in range(3))
    assert_promise(adding.partial_fit(X[40:]).model_, X, one_pass=True)
    X[:40] = X[:40].mean(axis=0) + 2 * (X[:40] - X[:40].mean(axis=0))
    with pytest.raises(ValueError, match=r"since been changed.*Pass the first rows"):
        changed.partial_fit(other)
    alive = weakref.ref(X)
    del X
    assert alive() is None
    with pytest.raises(ValueError, match="since been deleted"):
        deleted.partial_fit(other)
    assert deleted.transform(other).shape == (5, 2)


@pytest.mark.parametrize("copied", [0, 2**25])
@pytest.mark.parametrize("library", ["pandas", "torch", "gradient"])
def test_a_slice_of_a_table_or_tensor_is_found_again(monkeypatch, library, copied):
    monkeypatch.setattr("anypca._resume.MAX_COPIED", copied)
    X = decaying(60, 400)
    if library == "pandas":
        given = pytest.importorskip("pandas").DataFrame(X)
    else:
        given = pytest.importorskip("torch").tensor(X, requires_grad=library == "gradient")
    pca = copy.copy(PCA(2).fit(given[:40])).partial_fit(given[40:])
    assert_promise(pca.model_, X, one_pass=True)


def test_an_edit_outside_the_components_is_noticed(monkeypatch):
    monkeypatch.setattr("anypca._resume.MAX_COPIED", 0)
    X = normal(40, 400) / np.arange(1, 401) ** 2
    pca = PCA(2).fit(X)
    X[:, -1] += 3 * (X[:, -1] - X[:, -1].mean())
    with pytest.raises(ValueError, match="since been changed"):
        pca.partial_fit(X)


@pytest.mark.parametrize("copied", [0, 2**25])
def test_after_its_file_is_closed(monkeypatch, tmp_path, copied):
    monkeypatch.setattr("anypca._resume.MAX_COPIED", copied)
    X = decaying(60, 250)
    with pytest.importorskip("h5py").File(tmp_path / "rows", "w") as file:
        stored = file.create_dataset("x", data=X[:40])
        pca = PCA(2).fit(stored)
    assert_same(pickle.loads(pickle.dumps(pca)).model_, pca.model_)
    if copied:
        assert_promise(pca.partial_fit(X[40:]).model_, X, one_pass=True)
    else:
        with pytest.raises(ValueError, match="no longer be read"):
            pca.partial_fit(X[40:])


def test_a_pickle_holds_no_rows_and_no_large_sums():
    narrow, wide = decaying(40, 200), decaying(40, 2000)
    stored = pickle.dumps(PCA(2).fit(narrow[:30]))
    assert narrow[3].tobytes() not in stored
    assert_promise(pickle.loads(stored).partial_fit(narrow[30:]).model_, narrow, one_pass=True)
    stored = pickle.dumps(PCA(2).fit(wide))
    assert len(stored) < wide.nbytes / 5
    with pytest.raises(ValueError, match=r"pickle.*Pass the first rows"):
        pickle.loads(stored).partial_fit(wide)


@pytest.mark.parametrize("power", [0, 4])
def test_randomized_variances_are_those_of_the_scores(dtype, power):
    X = (normal(600, 600) / np.sqrt(np.arange(1, 601))).astype(dtype)
    pca = PCA(50, svd_solver="randomized", iterated_power=power).fit(X)
    tol = 1e-5 if dtype == "float32" else 1e-12
    assert_allclose(np.cov(pca.transform(X).T), np.diag(pca.explained_variance_), atol=tol)


def test_a_solver_that_cannot_go_on_is_refused_before_the_fit_is_lost():
    X = decaying(20, 4)
    pca = anypca.PCA(2, svd_solver="svd").fit(X)
    with pytest.raises(ValueError, match="solver='svd'"):
        pca.partial_fit(X)
    assert_allclose(pca.transform(X), anypca.fit(X, 2).transform(X))


def test_attributes_that_were_read_follow_a_later_edit():
    pca = anypca.PCA(3).fit(decaying(20, 4))
    assert pca.n_components_ == len(pca.explained_variance_ratio_) == 3
    pca.components_ = pca.components_[:2]
    assert pca.n_components_ == len(pca.explained_variance_ratio_) == 2


def test_routed_weights_pass_it_by_unless_requested():
    X, weights = decaying(60, 5), np.arange(60) % 3 + 1.0
    with sklearn.config_context(enable_metadata_routing=True):
        ridge = Ridge().set_fit_request(sample_weight=True)
        for pca, counted in (
            (PCA(2), None),
            (PCA(2).set_fit_request(sample_weight=True), weights),
        ):
            make_pipeline(pca, ridge).fit(X, X[:, 0], sample_weight=weights)
            assert_allclose(pca.mean_, np.average(X, axis=0, weights=counted))


@pytest.mark.parametrize("rows", [1, 2, 20])
def test_it_is_displayed_between_partial_fits(rows):
    pca = PCA(3).partial_fit(decaying(20, 5)[:rows])
    assert "components_" not in dir(pca)
    assert "n_components" in pca._repr_html_()
    assert pca.partial_fit(decaying(20, 5)).components_.shape == (3, 5)
    assert "singular_values_" in dir(pca)
