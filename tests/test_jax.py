"""JAX's function transforms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_promise, decaying, normal, planted

import anypca

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.only("jax")


@pytest.mark.parametrize("shape", [(200, 12), (12, 200)])
def test_jit_returns_a_model_that_keeps_the_promise(xp, shape):
    X = xp(planted(*shape, np.logspace(0, -4, 11)) + 100)
    model = jax.jit(lambda x: anypca.fit(x, 8))(X)
    assert_promise(model, xp.numpy(X), xp)
    scores = jax.jit(lambda model, x: model.transform(x))(model, X)
    assert_allclose(scores, model.transform(X), atol=1e-4)
    assert_allclose(jax.jit(model.transform)(X), scores, atol=1e-4)


def test_vmap_equals_a_stack(xp):
    stack = xp(normal(3, 20, 5))
    mapped = jax.vmap(lambda x: anypca.fit(x, 2))(stack)
    assert_allclose(mapped.transform(stack), anypca.fit(stack, 2).transform(stack), atol=1e-4)


def test_grad_with_dead_columns_matches_differences(xp):
    def loss(x):
        axes = anypca.fit(x, 2).components
        return ((axes.T @ axes) * normal(6, 6)).sum()

    X, step = np.hstack([normal(30, 3), np.zeros((30, 3))]), 1e-6 * normal(30, 6, seed=1)
    gradient = xp.numpy(jax.jit(jax.grad(loss))(xp(X)))
    assert_allclose((gradient * step).sum(), (loss(X + step) - loss(X - step)) / 2, rtol=1e-3)


def test_forward_mode_agrees(xp):
    def loss(x):
        return (anypca.fit(x, 2, scale=True, whiten=True).transform(x) ** 3).sum()

    X = xp(normal(12, 4))
    assert_allclose(jax.jit(jax.jacfwd(loss))(X), jax.jit(jax.grad(loss))(X), atol=1e-3)


def test_every_product_asks_for_full_precision(xp):
    gradient = jax.grad(lambda x: anypca.fit(x, 2).transform(x)[0, 0])
    trace = str(jax.make_jaxpr(gradient)(xp(decaying(20, 5))))
    assert 0 < trace.count("dot_general[") == trace.count("precision=(Precision.HIGHEST")


def test_float64_and_bfloat16(xp):
    X = decaying(100, 8)
    with jax.enable_x64(True):
        model = anypca.fit(jax.numpy.asarray(X), 3)
        assert model.components.dtype == np.float64
        assert_promise(model, X)
    half = xp(X).astype(jax.numpy.bfloat16)
    assert_promise(anypca.fit(half, 3), np.asarray(half, float), xp)
    assert anypca.fit(half, 3).transform(half).dtype == half.dtype
