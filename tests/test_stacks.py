"""Leading axes are independent problems."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_promise, decaying, normal, one_of, planted, tolerance

import anypca


@pytest.mark.parametrize(("n", "d"), [(60, 9), (9, 60), (200, 64)])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
@pytest.mark.parametrize("count", [3, None])
def test_each_matrix_keeps_the_promise(xp, dtype, n, d, options, count):
    stack = [decaying(n, d), decaying(n, d) * 1e-20, normal(n, d) + 1e4, np.full((n, d), 0.1)]
    stack = xp([*stack, planted(n, d, [1, 1e-2, 1e-5]), planted(n, d, [1.0])], dtype)
    model = anypca.fit(stack, count, **options)
    for index, X in enumerate(xp.numpy(stack)):
        assert_promise(one_of(model, index), X, xp, **options)


def test_equals_separate_fits(xp):
    stack = np.reshape([decaying(20, 6, seed=seed) for seed in range(6)], (2, 3, 20, 6))
    stack[0, 1, 4, 2] = np.nan
    options = {"whiten": True, "scale": True, "missing": "mean", "sample_weight": np.arange(20) % 3}
    model, single = anypca.fit(xp(stack), 2, **options), anypca.fit(stack[0, 1], 2, **options)
    for method in ("transform", "score_samples", "cos2", "contributions"):
        together = xp.numpy(getattr(model, method)(xp(stack)))[0, 1]
        assert_allclose(together, getattr(single, method)(stack[0, 1]), atol=tolerance(xp))
    assert_allclose(
        xp.numpy(model.truncate(1).covariance())[0, 1],
        single.truncate(1).covariance(),
        atol=tolerance(xp),
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize("shape", [(70, 196, 64), (5, 14, 64, 196)])
@pytest.mark.usefixtures("two_threads")
def test_a_large_stack_is_fitted_in_pieces(xp, dtype, shape):
    n, d = shape[-2:]
    kinds = [decaying(n, d), normal(n, d), planted(n, d, [3, 1, 1, 1]), decaying(n, d) + 1e4]
    stack = (
        np.resize(np.array(kinds, dtype), shape)
        * np.resize(1 + np.arange(70), shape[:-2])[..., None, None]
    )
    stack = stack.astype(dtype)
    model = anypca.fit(xp(stack), 3)
    for index in list(np.ndindex(shape[:-2]))[::3]:
        assert_promise(one_of(model, index), xp.numpy(xp(stack[index])), xp)
    stack.reshape(-1, n, d)[68, 2, 1] = np.inf
    with pytest.raises(ValueError, match=r"matrix 68.*inf.*row 2, column 1"):
        anypca.fit(xp(stack), 3)


@pytest.mark.parametrize("seed", [5, 9])
def test_repeated_rows_leave_no_false_component(xp, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4, 40)).astype("float32")[rng.integers(0, 4, 30_000)]
    assert_promise(one_of(anypca.fit(xp(X[None]), 6), 0), X, xp)


@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_an_empty_stack(xp, solver):
    assert anypca.fit(xp(np.zeros((0, 5, 4))), 2, solver=solver).components.shape == (0, 2, 4)


def test_zca_is_white_and_nearest_to_the_data(xp):
    X = decaying(200, 5)
    white = xp.numpy(anypca.fit(xp(X), whiten="zca").transform(xp(X)))
    values, vectors = np.linalg.eigh(np.cov(X.T))
    assert_allclose(
        white, (X - X.mean(0)) @ (vectors / values**0.5) @ vectors.T, atol=tolerance(xp)
    )


def test_refusals(xp):
    stack = normal(3, 9, 4)
    with pytest.raises(ValueError, match="one fixed count"):
        anypca.fit(xp(stack), 0.9)
    with pytest.raises(ValueError, match=r"stack of \(3,\) models"):
        anypca.fit(xp(stack), 2).transform(xp(stack[:2]))
    stack[2, 5, 1] = np.nan
    with pytest.raises(ValueError, match=r"matrix 2.*NaN.*row 5, column 1"):
        anypca.fit(xp(stack), 2)
