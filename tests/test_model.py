"""What a fitted model does, and what it refuses."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_promise, assert_same, decaying, normal, standardised, tolerance

import anypca

ARRAYS = "components singular_values explained_variance explained_variance_ratio noise_variance"
ARRAYS += " mean scale"


def test_results_stay_in_their_library_device_and_dtype(xp, dtype):
    X = xp(decaying(50, 6), dtype)
    model = anypca.fit(X, 3)
    scores = model.transform(X)
    results = [getattr(model, name) for name in ARRAYS.split()]
    results += [scores, model.inverse_transform(scores), model.score_samples(X), model.loadings()]
    for result in [*results, model.covariance(), model.precision(), model.cos2(X), model.varimax()]:
        assert xp.owns(result) or isinstance(result, np.generic)
        assert result.dtype == X.dtype


@pytest.mark.parametrize("kind", ["uint8", "int32", "bool"])
def test_integers_give_the_widest_float(xp, kind):
    values = np.random.default_rng(0).integers(0, 2 if kind == "bool" else 250, (300, 7))
    X = xp(values, kind)
    model = anypca.fit(X, 3)
    assert_promise(model, values, xp)
    assert model.components.dtype == model.transform(X).dtype == xp([0.0]).dtype


@pytest.mark.only("numpy", "torch", "jax", "cupy")
@pytest.mark.parametrize("rows", [300, 20_000])
def test_half_precision_gives_a_float32_model(xp, rows):
    X = xp(normal(rows, 7) * 300 + 1000, "float16")
    model = anypca.fit(X, 3)
    assert xp.numpy(model.components).dtype == np.float32
    assert model.transform(X).dtype == X.dtype
    assert_promise(model, xp.numpy(X), xp)


@pytest.mark.only("numpy", "torch", "jax", "cupy")
@pytest.mark.parametrize("rows", [4, 2000])
def test_scores_that_float16_cannot_hold_are_refused(xp, rows):
    X = xp(np.resize([[9000.0] * 100, [-9000.0] * 100], (rows, 100)), "float16")
    model, out = anypca.fit(X, 1), np.zeros((rows, 1), "float32")
    with pytest.raises(ValueError, match=r"float16 cannot hold.*out="):
        model.transform(X)
    assert_allclose(np.abs(model.transform(X, out=out)), 90_000, rtol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rows", [1, 300, 30_000])
@pytest.mark.parametrize(("scale", "whiten"), [(False, False), (True, True), (True, "zca")])
@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.usefixtures("two_threads")
def test_transform(xp, dtype, rows, scale, whiten, offset):
    X = xp.numpy(xp(decaying(30_000, 8) + offset, dtype))
    model = anypca.fit(xp(X), 3, scale=scale, whiten=whiten)
    axes, mean, std = (
        xp.numpy(x).astype(float) for x in (model.components, model.mean, model.scale)
    )
    expected = plain = (X[:rows] - mean) / std @ axes.T
    if whiten:
        expected = plain / xp.numpy(model.explained_variance) ** 0.5
    scores = model.transform(xp(X[:rows]))
    tol = 1e-4 if X.dtype == np.float32 else 1e-9
    assert_allclose(xp.numpy(scores), expected @ axes if whiten == "zca" else expected, atol=tol)
    rebuilt = xp.numpy(model.inverse_transform(scores))
    assert_allclose(rebuilt, plain @ axes * std + mean, atol=tol * (1 + offset / 100))


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (3, 100, 100)])
def test_transform_takes_any_leading_axes(xp, shape):
    model, X = anypca.fit(xp(decaying(50, 6)), 2), normal(*shape, 6)
    flat = xp.numpy(model.transform(xp(X.reshape(-1, 6))))
    assert_allclose(xp.numpy(model.transform(xp(X))), flat.reshape(*shape, 2), atol=1e-5)


@pytest.mark.parametrize("count", [0, 2, 5])
@pytest.mark.parametrize("scale", [False, True])
def test_density_is_the_gaussian_of_the_covariance(xp, count, scale):
    X = decaying(80, 5) * [1, 2, 3, 4, 5]
    model = anypca.fit(xp(X), count, scale=scale)
    covariance, tol = xp.numpy(model.covariance()), tolerance(xp)
    expected = scipy.stats.multivariate_normal(X.mean(axis=0), covariance).logpdf(X)
    assert_allclose(xp.numpy(model.score_samples(xp(X))), expected, rtol=tol)
    assert_allclose(xp.numpy(model.precision()) @ covariance, np.eye(5), atol=tol)
    assert_allclose(
        np.trace(covariance / np.outer(*[xp.numpy(model.scale)] * 2)),
        standardised(X, scale=scale).var(axis=0, ddof=1).sum(),
        rtol=tol,
    )


def test_a_degenerate_model_scores_on_its_support(xp):
    X = normal(50, 2) @ normal(2, 5, seed=1)
    expected = scipy.stats.multivariate_normal(X.mean(axis=0), np.cov(X.T), allow_singular=True)
    for count in (2, 5):
        scores = anypca.fit(xp(X), count).score_samples(xp(X))
        assert_allclose(xp.numpy(scores), expected.logpdf(X), rtol=tolerance(xp))


def test_truncate_equals_a_smaller_fit(xp):
    X = decaying(80, 12)
    model = anypca.fit(xp(X), 8)
    assert_same(model.truncate(3), anypca.fit(X, 3), xp, tolerance(xp))
    assert model.truncate(0.7).n_components == anypca.fit(X, 0.7).n_components
    with pytest.raises(ValueError, match="fit again"):
        model.truncate(9)


def test_to_moves_a_model_both_ways(xp):
    X = decaying(40, 5)
    model = anypca.fit(X, 2)
    moved = model.to(xp(X))
    assert xp.owns(moved.components)
    assert_allclose(xp.numpy(moved.transform(xp(X))), model.transform(X), atol=1e-5)
    assert_same(moved.to(X), model, tol=tolerance(xp))


@pytest.mark.only("torch", "strict", "jax", "cupy")
def test_another_library_is_refused_with_the_way_out(xp):
    X = decaying(40, 5)
    for fitted, given in ((X, xp(X)), (xp(X), X)):
        with pytest.raises(TypeError, match=r"model\.to\(like\)"):
            anypca.fit(fitted, 2).transform(given)


def test_models_are_immutable_and_picklable():
    model = anypca.fit(decaying(40, 5), 2)
    for each in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_array_equal(each.components, model.components)
        with pytest.raises(dataclasses.FrozenInstanceError):
            each.components = None
        with pytest.raises(ValueError, match="read-only"):
            each.mean[0] = 0


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "svd"])
@pytest.mark.parametrize("scale", [False, True])
def test_gaps_take_their_columns_mean(xp, solver, scale):
    X = decaying(400, 60) + 50
    X[normal(400, 60, seed=3) > 1] = np.nan
    X = xp.numpy(xp(X))
    full = np.where(np.isnan(X), np.nanmean(X.astype(float), axis=0), X)
    model = anypca.fit(xp(X), 4, missing="mean", solver=solver, scale=scale)
    assert_promise(model, full, xp, scale=scale)
    assert_allclose(*(xp.numpy(model.transform(xp(x))) for x in (X, full)), atol=1e-3)


LAYOUTS = {
    "column-major": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda X: X.astype(X.dtype.newbyteorder(">")),
    "list": lambda X: X.tolist(),
    "objects": lambda X: X.astype(object),
    "matrix": lambda X: X.view(np.matrix),
    "long double": lambda X: X.astype(np.longdouble),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(20, 4), (3000, 40), (40, 3000)])
def test_any_layout_is_ordinary_input(layout, shape):
    X = decaying(*shape)
    model, clean = anypca.fit(LAYOUTS[layout](X), 3), anypca.fit(X, 3)
    assert_same(model, clean)
    scores = model.transform(LAYOUTS[layout](X))
    assert type(scores) is np.ndarray
    assert_allclose(scores, clean.transform(X), atol=1e-8)


def test_global_random_state_is_untouched():
    before = pickle.dumps(np.random.get_bit_generator())
    for solver in ("arpack", "randomized"):
        anypca.PCA(2, svd_solver=solver).fit(decaying(60, 30))
    assert pickle.dumps(np.random.get_bit_generator()) == before


@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "inf")])
@pytest.mark.parametrize(
    ("shape", "solver"),
    [((9, 5), "auto"), ((9000, 40), "auto"), ((40, 900), "auto"), ((90, 40), "krylov")],
)
@pytest.mark.usefixtures("two_threads")
def test_a_bad_cell_is_located(xp, dtype, bad, word, shape, solver):
    X = normal(*shape)
    model = anypca.fit(xp(X, dtype), 2)
    X[shape[0] - 2, 3] = bad
    for call in (lambda x: anypca.fit(x, 2, solver=solver), model.transform, model.score_samples):
        with pytest.raises(ValueError, match=f"{word}.* row {shape[0] - 2}, column 3"):
            call(xp(X, dtype))


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (normal(1, 4), {}, "at least 2 rows"),
        (normal(0, 4), {}, "at least 2 rows"),
        (normal(4, 0), {}, "at least one column"),
        (normal(4), {}, "Reshape your data"),
        (normal(4, 2).astype(np.complex64), {}, "Complex"),
        (normal(9, 4), {"n_components": 5}, "between 0 and .*4"),
        (normal(9, 4), {"n_components": 1.0}, "strictly between"),
        (normal(9, 4), {"n_components": True}, "must be a count"),
        (normal(3, 4), {"n_components": "mle"}, "n_samples >= n_features"),
        (normal(9, 4), {"solver": "qr"}, "solver must be one of"),
        (normal(9, 4), {"whiten": "yes"}, "whiten must be one of"),
        (normal(9, 4), {"tol": -1}, "tol must be"),
        (normal(9, 4) * [1, np.nan, 1, 1], {"missing": "mean"}, "missing .* column 1"),
        (normal(9, 4) * [1, np.inf, 1, 1], {"missing": "mean"}, "inf"),
    ],
)
def test_bad_input_names_its_cause(xp, values, options, message):
    with pytest.raises(ValueError, match=message):
        anypca.fit(xp(values), **options)


@pytest.mark.parametrize("text", [[["a", "b"], ["c", "d"]], np.array([[1, "x"], [2, 3]], object)])
def test_text_is_refused(text):
    with pytest.raises(ValueError, match="needs numbers"):
        anypca.fit(text)


def test_another_width_is_refused(xp):
    model = anypca.fit(xp(normal(9, 4)), 2)
    model.transform(xp(normal(9, 4)))
    with pytest.raises(ValueError, match=r"3 features.*expecting 4"):
        model.transform(xp(normal(9, 3)))
    with pytest.raises(ValueError, match=r"3 features.*expecting 2"):
        model.inverse_transform(xp(normal(9, 3)))


@pytest.mark.only("torch", "cupy")
@pytest.mark.parametrize("options", [{}, {"whiten": True, "scale": True}], ids=str)
def test_an_edit_of_a_mutable_model_is_seen(xp, dtype, options):
    X = xp(decaying(40, 5), dtype)
    pca = anypca.PCA(2, **options).fit(xp(decaying(40, 5), "float32"))
    model, on_host = pca.model_, pca.model_.to(np.zeros(0, "float32"))
    before, axes = xp.numpy(model.transform(X)), xp.numpy(pca.components_).copy()
    model.components[0] *= -1
    for each in (model, pca):
        assert_allclose(xp.numpy(each.transform(X)), before * [-1, 1], atol=1e-6)
    assert_array_equal(on_host.components, axes)


def test_a_numpy_model_cannot_be_unlocked():
    with pytest.raises(ValueError, match="WRITEABLE"):
        anypca.fit(decaying(40, 5), 2).components.setflags(write=True)
