"""Sums of many equal terms, whose rounding errors add up where those of noise would cancel."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from reference import assert_promise, normal, one_of
from structured import KINDS, ORDERS, near_copies, one_hot, repeated
from test_leading import one_hot as sparse_one_hot
from test_leading import one_hot_variances

import anypca

pytestmark = pytest.mark.only("numpy", "torch-sim", "torch-cuda", "cupy")

ROUTES = {
    "covariance": lambda X, count, **options: anypca.fit(X, count, solver="covariance", **options),
    "krylov": lambda X, count, **options: anypca.fit(X, count, solver="krylov", **options),
    "stack": lambda X, count, **options: one_of(anypca.fit(X[None], count, **options), 0),
    "moments": lambda X, count, **options: anypca.fit(anypca.Moments.of(X), count, **options),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "scale"), [(1_000_000, False), (60_000, True)])
@pytest.mark.usefixtures("two_threads")
def test_dense_rows(xp, kind, route, rows, scale):
    order = ORDERS[(KINDS.index(kind) + scale) % 2]
    X, distinct, repeats = repeated(kind, rows, 6, order, "float32")
    model = ROUTES[route](xp(X), 2, scale=scale)
    assert_promise(model, distinct, xp, repeats=repeats, scale=scale)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", [one_hot, near_copies])
def test_no_false_component_appears(xp, dtype, kind, route):
    X, distinct, repeats = repeated(kind, 1_000_000, 4, "periodic", dtype)
    model = ROUTES[route](xp(X), 4)
    assert_promise(model, distinct, xp, repeats=repeats, one_pass=route == "moments")


def test_a_million_periodic_rows_of_128_columns(xp):
    X, distinct, repeats = repeated(one_hot, 1_000_000, 128, "periodic", "float32")
    assert_promise(anypca.fit(xp(X), 5), distinct, xp, repeats=repeats)


@pytest.mark.parametrize("seed", range(4))
def test_a_contrast_of_many_equal_columns(xp, seed):
    X, distinct, repeats = repeated(near_copies, 50_000, 200, "periodic", "float32", seed)
    assert_promise(anypca.fit(xp(X), 2, solver="covariance"), distinct, xp, repeats=repeats)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("solver", ["gram", "krylov"])
@pytest.mark.parametrize("kind", KINDS)
def test_many_equal_columns(xp, kind, solver):
    X = repeated(kind, 200_000, 8, "sorted", "float32")[0].T
    assert_promise(anypca.fit(xp(X), 2, solver=solver), X, xp)


@pytest.mark.parametrize("route", ["covariance", "krylov", "moments"])
@pytest.mark.usefixtures("two_threads")
def test_sparse_rows(xp, dtype, route):
    X, distinct, repeats = repeated(one_hot, 300_000, 60, "sorted", dtype)
    count = 10 if route == "krylov" else 60
    model = ROUTES[route](xp.convert_sparse(scipy.sparse.csr_array(X)), count)
    assert_promise(model, distinct, xp, repeats=repeats, one_pass=route == "moments")


@pytest.mark.sampled(2)
def test_sparse_classes_of_falling_size(xp):
    sizes = (1e6 / 8.58 / np.arange(1, 3001)).astype(int)
    model = anypca.fit(xp.convert_sparse(sparse_one_hot(sizes, 0.7)), 10, solver="krylov")
    truth = one_hot_variances(sizes, float(np.float32(0.7)))[:10]
    assert_allclose(xp.numpy(model.explained_variance), truth, rtol=1e-4)


@pytest.mark.parametrize("period", [10, 35])
def test_periodic_rows_take_one_pass(period):
    centres = 10 * np.random.default_rng(0).standard_normal((period, 40))
    X = np.tile(centres, (78_400 // period, 1)) + normal(78_400 // period * period, 40)
    assert anypca.fit(X.astype("float32"), 1, solver="covariance").report.passes == 1


@pytest.mark.parametrize(("rows", "data", "seed"), [(20_000, 0, 271), (20_000, 5, 13)])
def test_krylov_on_two_columns_has_few_samples_of_its_rounding(rows, data, seed):
    X, distinct, repeats = repeated(near_copies, rows, 2, "shuffled", "float32", data)
    model = anypca.fit(scipy.sparse.csr_array(X), 2, solver="krylov", center=False, seed=seed)
    assert_promise(model, distinct, repeats=repeats, center=False)
