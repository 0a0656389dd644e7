"""Sparse matrices give the dense answer."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_promise, assert_same, normal, tolerance

import anypca

pytestmark = pytest.mark.only("numpy", "torch", "cupy")


def counts(n, d, fill=0.1, dtype="float64"):
    rates = fill * 3 / np.sqrt(np.arange(1, d + 1))
    return np.log1p(np.random.default_rng(0).poisson(rates, (n, d))).astype(dtype)


def sparse(xp, X):
    return xp.convert_sparse(scipy.sparse.csr_array(X))


@pytest.mark.parametrize("solver", ["auto", "covariance", "gram", "krylov", "svd"])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
@pytest.mark.parametrize(("shape", "count", "fill"), [((200, 30), None, 0.2), ((90, 400), 5, 0.03)])
def test_promise_with_a_heavy_column(xp, dtype, solver, options, shape, count, fill):
    X = counts(*shape, fill, dtype)
    X[:, 2] = 1e4 + normal(len(X))
    X[:, 3] = np.where(np.arange(len(X)) == 7, 0, 50 + normal(len(X), seed=1))
    model = anypca.fit(sparse(xp, X), count, solver=solver, **options)
    assert_promise(model, X, xp, **options)


def words(n, d, dtype="float64", per_row=40):
    """Return rows of a few counts each, from a vocabulary with Zipf's frequencies."""
    X, rng = np.zeros((n, d), dtype), np.random.default_rng(0)
    np.add.at(X, (np.arange(n)[:, None], rng.zipf(1.2, (n, per_row)) % d), 1)
    return X


@pytest.fixture
def gram_products(monkeypatch):
    """Count the products on the side of the rows."""
    from anypca._centring.operator import Centred

    calls, apply_gram = [], Centred.apply_gram
    monkeypatch.setattr(Centred, "apply_gram", lambda *args: calls.append(1) or apply_gram(*args))
    return calls


@pytest.mark.parametrize("kind", ["plain", "scaled", "offset", "steep", "tied", "weights", "share"])
def test_krylov_on_the_side_of_the_rows(xp, dtype, kind, gram_products):
    X, options = words(160, 900, dtype), {"scale": kind == "scaled"}
    repeats = np.arange(160) % 4 if kind == "weights" else None
    if kind == "offset":
        X[:, 5] += 1e4
    if kind == "steep":
        X[:, 1:4] *= np.array([1e6, 1e4, 1e2], dtype)
    if kind == "tied":
        X = np.eye(900, dtype=dtype)[np.arange(160) % 40]
    weights = None if repeats is None else xp.convert(repeats.astype(dtype))
    count = 0.8 if kind == "share" else 6
    model = anypca.fit(sparse(xp, X), count, solver="krylov", sample_weight=weights, **options)
    assert gram_products
    assert_promise(model, X, xp, repeats=repeats, **options)


def test_krylov_on_the_side_of_the_rows_fills_gaps_and_null_axes(xp, gram_products):
    X = np.tile(words(4, 900), (40, 1))
    X[::7, 1] = np.nan
    model = anypca.fit(sparse(xp, X), 8, solver="krylov", missing="mean")
    assert gram_products
    assert_same(model, anypca.fit(X, 8, solver="svd", missing="mean"), xp, tolerance(xp))


@pytest.mark.only("numpy")
@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("solver", ["krylov", "gram"])
def test_wide_data_is_read_in_panels(xp, dtype, solver, monkeypatch):
    from anypca._data.memory import SparseSource

    panels, block = set(), SparseSource.block
    monkeypatch.setattr(
        SparseSource, "block", lambda *args: panels.add(args[1].shape) or block(*args)
    )
    X = words(100, 60_000, dtype, per_row=2000)
    X[:, 50_000] += 1e4
    assert_promise(anypca.fit(sparse(xp, X), 4, solver=solver), X)
    assert any(width < 60_000 for _, width in panels)


def test_everything_works_as_on_dense_data(xp):
    X = counts(200, 30)
    X[:, 2] += 1e4
    S = sparse(xp, X)
    model, dense = (
        anypca.fit(S, 0.6, scale=True, whiten=True),
        anypca.fit(X, 0.6, scale=True, whiten=True),
    )
    assert_same(model, dense, xp)
    for method in ("transform", "score_samples", "cos2"):
        assert xp.owns(getattr(model, method)(S))
        assert_allclose(xp.numpy(getattr(model, method)(S)), getattr(dense, method)(X), atol=1e-8)
    pca = anypca.PCA(3).partial_fit(sparse(xp, X[:50])).partial_fit(sparse(xp, X[50:]))
    assert_allclose(pca.score(S), anypca.PCA(3).fit(X).score(X))


@pytest.mark.only("numpy")
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("dtype", ["int8", "bool"])
def test_every_scipy_format(xp, form, kind, dtype):
    X = (100 * counts(40, 12, 0.3).clip(max=1)).astype(dtype)
    assert_promise(anypca.fit(getattr(scipy.sparse, f"{form}_{kind}")(X), 3), X)


def test_duplicates_are_summed_without_changing_the_input():
    parts = (np.array([1.0, 2, 3, 4, 5]), np.array([1, 0, 1, 0, 1]), np.array([0, 3, 4, 5]))
    S = scipy.sparse.csr_array(tuple(part.copy() for part in parts), shape=(3, 2))
    assert_same(anypca.fit(S), anypca.fit(S.toarray()))
    for held, part in zip((S.data, S.indices, S.indptr), parts, strict=True):
        assert_array_equal(held, part)


def test_a_bad_cell_is_located(xp):
    X = counts(50, 9)
    X[31, 4] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*row 31, column 4"):
        anypca.fit(sparse(xp, X), 2)


@pytest.mark.usefixtures("two_threads")
def test_a_large_matrix_is_not_densified():
    rng = np.random.default_rng(0)
    places = (rng.integers(100_000, size=300_000), rng.zipf(1.3, 300_000) % 30_000)
    S = scipy.sparse.csr_array((np.ones(300_000), places), shape=(100_000, 30_000))
    tracemalloc.start()
    model = anypca.fit(S, 3)
    scores, _ = model.transform(S), model.score_samples(S)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 2**20
    assert_allclose(np.cov(scores.T), np.diag(model.explained_variance), atol=1e-9)


@pytest.mark.parametrize(("budget", "goes_on"), [(3.6e11, True), (1e11, False)])
def test_krylov_outlasts_a_flat_floor_unless_a_direct_solver_is_cheaper(budget, goes_on):
    """These errors are those of 50 components of single-cell counts, which converge at step 25."""
    from anypca._backends import HOST
    from anypca._solvers.costs import Operator
    from anypca._solvers.schedule import Schedule

    errors = {9: 2600, 10: 1800, 11: 1400, 13: 1200, 15: 600, 18: 250, 22: 11}
    schedule, verdicts = (
        Schedule(Operator(2000, 2.2e9, 1.9e8, False, HOST.costs), 16, budget, 50),
        [],
    )
    for step in range(1, 23):
        schedule.is_due(16 * step, 50)
        verdicts += [schedule.record(errors[step], 16 * step, 50)] if step in errors else []
    assert all(verdicts) == goes_on


def test_a_nearly_full_column_costs_no_second_product():
    X = scipy.sparse.random_array((5000, 30), density=0.1, rng=0).toarray()
    X[:, 3] += 5
    model = anypca.fit(scipy.sparse.csr_array(X), 3, solver="covariance")
    assert model.report.passes == 1
    assert_promise(model, X)


@pytest.mark.only("numpy")
def test_float32_is_enough_for_a_large_vocabulary(xp, gram_products):
    rng = np.random.default_rng(0)
    places = (np.repeat(np.arange(4000), 60), rng.zipf(1.1, 240_000) % 100_000)
    S = scipy.sparse.csr_array((np.ones(240_000, "float32"), places), shape=(4000, 100_000))
    narrow = anypca.fit(S, 10, solver="krylov").report.passes
    assert gram_products
    assert narrow <= anypca.fit(S.astype("float64"), 10, solver="krylov").report.passes


@pytest.mark.only("numpy")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", [(100, 300), (300, 100)])
def test_a_subnormal_column_is_scaled(xp, form, shape):
    X = counts(*shape, 0.3, "float32")
    X[:, 1] *= np.float32(1e-40)
    model = anypca.fit(form(X), 3, scale=True, solver="krylov")
    assert_promise(model, X, scale=True)
    scores = model.transform(form(X))
    assert scores.dtype == "float32"
    assert_allclose(scores.var(axis=0, ddof=1), model.explained_variance, rtol=1e-4)


def test_a_column_too_small_to_scale_is_refused_by_transform():
    X = counts(50, 4, 0.5) * [1, 1e-315, 1, 1]
    with pytest.raises(ValueError, match="too small for its inverse"):
        anypca.fit(X, 2, scale=True).transform(X)
