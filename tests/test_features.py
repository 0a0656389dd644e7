"""`feature_axes`, `feature_weight`, `eps` and `init`, through each way in."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from reference import assert_promise, assert_same, decaying, normal, planted, tolerance

import anypca
from anypca._backends import HOST
from anypca._data.views import Folded

CUBE = decaying(210, 4).reshape(5, 6, 7, 4)
WEIGHT = np.array([2.0, 0, 1, 0.5, 0, 3])


def flat(cube, axes):
    axes = np.atleast_1d(axes)
    moved = np.moveaxis(cube, axes, range(-len(axes), 0))
    return moved.reshape(-1, np.prod(moved.shape[-len(axes) :]))


@pytest.mark.parametrize("axes", [-1, 1, 0, (1, 2, 3), (3, 1)], ids=str)
def test_any_axes_hold_the_features(xp, axes):
    X, tol = flat(CUBE, axes), tolerance(xp)
    model, expected = anypca.fit(xp(CUBE), 3, feature_axes=axes), anypca.fit(X, 3)
    assert_same(model, expected, xp, tol)
    scores, first = model.transform(xp(CUBE)), np.min(np.mod(axes, 4))
    assert_allclose(flat(xp.numpy(scores), first), expected.transform(X), atol=tol)
    rebuilt = xp.numpy(model.inverse_transform(scores))
    assert rebuilt.shape == CUBE.shape
    assert_allclose(
        flat(rebuilt, axes), expected.inverse_transform(expected.transform(X)), atol=tol
    )
    assert_allclose(xp.numpy(model.outliers(xp(CUBE)).q).ravel(), expected.outliers(X).q, atol=tol)


@pytest.mark.parametrize("axes", [(0,), (2,), (3, 0), (1, 2)], ids=str)
def test_blocks_of_a_folded_array(axes):
    view, X = Folded(HOST, CUBE, axes, is_stored=False), flat(CUBE, axes)
    for rows in (slice(None), slice(3, 19), slice(1, None, 4), slice(7, 8), slice(2, 2)):
        for columns in (slice(None), slice(2, 13)):
            np.testing.assert_array_equal(view[rows, columns], X[rows, columns])


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "svd"])
@pytest.mark.only("numpy", "torch", "cupy")
def test_a_mask_hides_any_padding(xp, solver):
    real = normal(5, 7, 4) > -0.5
    padded = np.where(real[:, None], CUBE, [np.nan, np.inf, 1e300, 0])
    model = anypca.fit(xp(padded), 2, feature_axes=1, sample_weight=xp(real), solver=solver)
    assert_promise(model, flat(CUBE, 1)[real.ravel()], xp)


def test_every_way_in_gives_one_model(tmp_path):
    real, options = normal(5, 7, 4) > -0.5, {"feature_axes": 1, "feature_weight": WEIGHT}
    padded = np.where(real[:, None] & (WEIGHT > 0)[:, None, None], CUBE, np.nan)
    batches = [{"X": x[None], "sample_weight": m[None]} for x, m in zip(padded, real, strict=True)]
    moments = sum(anypca.Moments.of(**batch, **options) for batch in batches)
    estimator = anypca.PCA(2, **options).fit(padded[:2], sample_weight=real[:2])
    expected = anypca.fit(padded, 2, sample_weight=real, **options)
    expected.save(tmp_path / "model")
    for model in (
        anypca.fit_batches(iter(batches), 2, **options),
        anypca.fit_batches(batches, 2, solver="svd", **options),
        anypca.fit_batches(np.split(padded, 5), 2, sample_weight=real, **options),
        anypca.fit(pickle.loads(pickle.dumps(moments)), 2),
        estimator.partial_fit(padded[2:], sample_weight=real[2:]).model_,
        anypca.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(expected)),
    ):
        assert (model.feature_axes, model.feature_shape) == ((1,), (6,))
        assert_allclose(model.transform(CUBE), expected.transform(CUBE), atol=1e-9)
    assert estimator.fit_transform(CUBE).shape == (5, 2, 7, 4)


def test_maps_are_never_copied_whole():
    maps = np.ones((64, 48, 64, 64), np.float32)
    maps[::2, ::3] = 2
    tracemalloc.start()
    anypca.fit(maps, 1, feature_axes=1, sample_weight=maps[:, 1] > 0).transform(maps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < maps.nbytes / 3


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: anypca.fit(CUBE, feature_axes=(1, -3)), "different axes"),
        (lambda: anypca.fit(CUBE, feature_axes=4), "which has 4"),
        (lambda: anypca.fit(CUBE, feature_axes="lat"), "as numbers"),
        (lambda: anypca.fit(CUBE, feature_axes=1.5), "axis numbers"),
        (lambda: anypca.fit(CUBE, feature_axes=1, sample_weight=CUBE[0]), r"\(5, 7, 4\)"),
        (lambda: anypca.fit(CUBE, feature_axes=1).transform(CUBE[0]), r"expecting \(6,\)"),
        (
            lambda: anypca.fit_batches([(CUBE[0], CUBE[0, ..., 0])]),
            "mask or labels.*'sample_weight'",
        ),
        (lambda: anypca.fit_batches([{"x": CUBE[0, 0]}]), "keys 'X'"),
        (lambda: anypca.fit(CUBE[0, 0], feature_weight=[1, 2]), r"per feature, \(4,\)"),
        (lambda: anypca.fit(CUBE[0, 0], feature_weight=[1, -1, 1, 1]), "not negative"),
        (lambda: anypca.fit(CUBE[0, 0] * [1, np.nan, 1, 1]), "feature_weight of 0"),
        (
            lambda: anypca.fit(CUBE[0, 0] * [1, 1, np.inf, 1], feature_weight=[0, 1, 1, 1]),
            "column 2",
        ),
        (lambda: anypca.fit(CUBE[0, 0], eps=-1), "eps"),
        (lambda: anypca.fit(CUBE[0, 0], init=anypca.fit(normal(5, 3))), "init has 3 features"),
    ],
)
def test_bad_input_is_named(call, says):
    with pytest.raises(ValueError, match=says):
        call()


@pytest.mark.parametrize(
    "options", [{}, {"whiten": "zca"}, {"center": False}, {"missing": "em"}], ids=str
)
@pytest.mark.only("numpy", "torch", "cupy", "strict")
def test_weights_equal_multiplied_and_dropped_columns(xp, options):
    X, kept, tol = decaying(60, 6), WEIGHT > 0, 10 * tolerance(xp)
    X[3, 2] = np.nan if "missing" in options else 0
    roots, x = np.sqrt(WEIGHT[kept]), xp(np.where(kept, X, np.nan))
    model, Z = anypca.fit(x, 2, feature_weight=WEIGHT, **options), X[:, kept] * roots
    expected = anypca.fit(Z, 2, **options)
    rebuilt = xp.numpy(model.inverse_transform(model.transform(x)))
    pairs = [
        (xp.numpy(model.components)[:, kept], expected.components),
        (xp.numpy(model.noise_variance), expected.noise_variance),
        (rebuilt[:, kept] * roots, expected.inverse_transform(expected.transform(Z))),
        (xp.numpy(model.score_samples(x)), expected.score_samples(Z) + np.log(roots).sum()),
        (
            xp.numpy(model.covariance())[kept][:, kept] * np.outer(roots, roots),
            expected.covariance(),
        ),
        (xp.numpy(model.cos2())[kept], expected.cos2()),
        (xp.numpy(model.varimax())[kept], expected.varimax()),
        (model.outliers(x).q_limit, expected.outliers(Z).q_limit),
    ]
    for ours, theirs in pairs:
        assert_allclose(ours, theirs, atol=tol, rtol=tol)
    assert np.isnan(rebuilt[:, ~kept]).all()
    assert not xp.numpy(model.components)[:, ~kept].any()


def test_weights_apply_after_scaling_to_sparse_data_stacks_and_moments():
    X, options = decaying(60, 6) * (normal(60, 6) > 0), {"scale": True, "feature_weight": WEIGHT}
    expected = anypca.fit(X / X.std(axis=0, ddof=1) * np.sqrt(WEIGHT), 3)
    for given in (scipy.sparse.csr_array(X), X[None], anypca.Moments.of(X)):
        model = anypca.fit(given, 3, **options)
        assert_allclose(model.components.reshape(3, 6), expected.components, atol=1e-9)
        assert_allclose(model.explained_variance.ravel(), expected.explained_variance)


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_gradients_pass_through_axes_and_weights(xp):
    import torch

    def scores(x, weights):
        options = {"feature_axes": 1, "feature_weight": WEIGHT, "sample_weight": weights}
        return anypca.fit(x, 2, whiten=True, **options).transform(x)

    given = (xp(CUBE[:2, :, :3, 0]), xp(np.full((2, 3), 0.5) + normal(2, 3) / 9))
    assert torch.autograd.gradcheck(scores, [each.requires_grad_() for each in given])


@pytest.mark.parametrize("whiten", [True, "zca"])
def test_eps_damps_whitening_alone_and_is_undone(xp, whiten):
    X, tol = planted(40, 4, [2, 1, 0.1]), 10 * tolerance(xp)
    model = anypca.fit(xp(X), whiten=whiten, eps=0.5)
    values = np.linalg.eigvalsh(np.cov(xp.numpy(model.transform(xp(X))).T))
    assert_allclose(values, [0, 0.01 / 0.51, 1 / 1.5, 4 / 4.5], atol=tol)
    new = normal(5, 4)
    assert_allclose(xp.numpy(model.inverse_transform(model.transform(xp(new)))), new, atol=tol)
    assert_allclose(xp.numpy(model.outliers(xp(X)).t2).sum(), 39 * 3, rtol=tol)


def test_eps_reaches_the_estimator_and_the_file(tmp_path):
    X = decaying(40, 4)
    expected = anypca.fit(X, whiten=True, eps=0.5)
    expected.save(tmp_path / "model")
    later = anypca.PCA(whiten=True).fit(X).set_params(eps=0.5)
    for each in (anypca.PCA(whiten=True, eps=0.5).fit(X), later, anypca.load(tmp_path / "model")):
        assert_allclose(each.transform(X), expected.transform(X))


@pytest.mark.only("numpy", "torch-sim", "torch-cuda", "cupy")
@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_a_start_never_changes_the_answer(xp, dtype, solver):
    X = decaying(500, 300, dtype)
    every = anypca.fit(X, 40)
    starts = {
        "right": every.truncate(8),
        "without the first": every._with(
            components=every.components[1:9], deviations=every.deviations[1:9]
        ),
        "of other data": anypca.fit(decaying(50, 300, seed=4), 3),
        "larger": every,
    }
    for init in starts.values():
        assert_promise(anypca.fit(xp(X), 8, solver=solver, init=init), X, xp)


def test_a_good_start_spares_passes():
    X = planted(600, 400, np.r_[10 - np.arange(10) / 2, np.linspace(3, 1, 300)])
    cold = anypca.fit(X, 10, solver="krylov")
    assert (
        anypca.PCA(10, svd_solver="krylov", init=cold).fit(X).model_.report.passes
        < cold.report.passes
    )


def test_moments_can_be_read(xp, dtype):
    X = (decaying(700, 4) + 100).astype(dtype)
    moments = anypca.Moments.of(xp(X[:600])) + anypca.Moments.of(xp(X[600:]))
    assert xp.owns(moments.mean)
    assert moments.mean.dtype == moments.covariance().dtype == xp(X).dtype
    assert_allclose(xp.numpy(moments.mean), X.mean(axis=0, dtype=float), rtol=1e-6)
    assert_allclose(xp.numpy(moments.covariance()), np.cov(X.T), atol=1e-5)


def test_a_dtype_changes_the_precision_alone(xp):
    x = xp(normal(9, 3))
    model = anypca.fit(x).to(xp([0.0], "float32").dtype)
    assert xp.owns(model.components)
    assert model.components.dtype == xp([0.0], "float32").dtype
    assert model.to(np.float64).components.dtype == x.dtype
