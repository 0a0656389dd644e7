"""Gradients through the fit, mixed precision, and function transforms, in torch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_promise, decaying, normal, planted

import anypca

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.only("torch")


def projector(x, count=2):
    axes = anypca.fit(x, count).components
    return axes.mT @ axes


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(9, 4), (5, 8), (2, 6, 4)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": True},
        {"whiten": True},
        {"whiten": "zca", "scale": True},
        {"center": False},
        {"solver": "svd"},
    ],
    ids=str,
)
def test_gradcheck(xp, shape, options):
    def outputs(x):
        model = anypca.fit(x, 2, **options)
        scores = model.transform(x)
        spread = (model.explained_variance, model.explained_variance_ratio, model.noise_variance)
        return scores, model.inverse_transform(scores), model.score_samples(x), *spread

    assert torch.autograd.gradcheck(
        outputs, xp(normal(*shape) + 1).requires_grad_(), fast_mode=True
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("scale", [True, False])
def test_gradcheck_with_weights_and_gaps(xp, center, scale):
    gaps = xp(normal(12, 4, seed=1) > 1.2)

    def scores(x):
        x = torch.where(gaps, torch.nan, x)
        options = {"missing": "mean", "sample_weight": np.arange(12) % 3}
        model = anypca.fit(x, 2, center=center, scale=scale, **options)
        return model.transform(x), model.cos2(), model.explained_variance_ratio

    assert torch.autograd.gradcheck(scores, xp(normal(12, 4)).requires_grad_())


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "X",
    [
        np.hstack([normal(30, 3), np.zeros((30, 3))]),
        np.hstack([normal(4, 5), np.zeros((4, 4))]),
        np.vstack([np.diag([3, 3, 1, 0.5]), -np.diag([3, 3, 1, 0.5])]),
        planted(12, 5, [3, 2, 1, 1, 1]),
    ],
    ids=["dead columns", "wide and dead", "kept tie", "discarded tie"],
)
def test_ties_have_the_true_gradient(xp, X):
    assert torch.autograd.gradcheck(projector, xp(X).requires_grad_())


@pytest.mark.parametrize(
    "X",
    [planted(12, 5, [3, 1, 1, 0.5]), planted(12, 5, [2]), np.zeros((6, 4)), planted(4, 9, [2])],
    ids=["tie at the cut", "above the rank", "zeros", "wide above the rank"],
)
@pytest.mark.parametrize("options", [{}, {"whiten": True, "scale": True}], ids=str)
def test_without_a_derivative_the_gradient_is_bounded(xp, dtype, X, options):
    x = xp(X, dtype).requires_grad_()
    model = anypca.fit(x, 2, **options)
    parts = (model.transform(x) ** 3, model.components**3, model.singular_values)
    sum(part.sum() for part in parts).backward()
    assert x.grad.abs().max() < 100  # Dividing by a gap of rounding would give 1e6 or more.


@pytest.mark.parametrize("shape", [(300, 80), (60, 200), (2000, 300)])
def test_float32_gradient_matches_autograd_in_float64(xp, shape):
    X, target = decaying(*shape, "float32"), xp(normal(shape[1], shape[1]))
    ours, theirs = xp(X).requires_grad_(), xp(X, "float64").requires_grad_()
    (projector(ours, 5) * target).sum().backward()
    axes = torch.linalg.svd(theirs - theirs.mean(0), full_matrices=False).Vh[:5]
    (axes.T @ axes * target).sum().backward()
    assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


def test_backward_keeps_full_precision_under_autocast(xp):
    x = xp(decaying(200, 40), "float32").requires_grad_()
    (expected,) = torch.autograd.grad(anypca.fit(x, 3).components.pow(3).sum(), x)
    with torch.autocast(xp.device.type, torch.bfloat16):
        (gradient,) = torch.autograd.grad(anypca.fit(x, 3).components.pow(3).sum(), x)
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_keeps_the_promise_and_the_settings(xp, dtype, tracked):
    x = xp(decaying(1000, 100) * 10 + 20).to(dtype).requires_grad_(tracked)
    settings = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    state = torch.get_rng_state()
    torch.set_float32_matmul_precision("medium")
    try:
        before = [setting.fp32_precision for setting in settings]
        with torch.autocast(xp.device.type, torch.bfloat16):
            model = anypca.fit(x, 5)
            scores = model.transform(x)
            assert torch.is_autocast_enabled(xp.device.type)
        assert [setting.fp32_precision for setting in settings] == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(torch.get_rng_state(), state)
    assert_promise(model, xp.numpy(x.double()), xp)
    torch.testing.assert_close(
        scores,
        model.transform(x.double()).to(dtype),
        atol=1e-4,
        rtol=1e-4 if dtype == torch.float32 else 1e-2,
    )


@pytest.mark.parametrize("shape", [(20, 6), (5, 60), (2, 9, 4)])
def test_small_bfloat16(xp, shape):
    x = xp(normal(*shape)).bfloat16()
    torch.testing.assert_close(*(anypca.fit(each, 2).deviations for each in (x, x.float())))


def loss(x):
    return anypca.fit(x, 2, whiten=True).transform(x)[..., 0, :].square().sum()


@pytest.mark.parametrize("shape", [(3, 12, 5), (3, 5, 12)])
def test_vmap_and_grad(xp, dtype, shape):
    stack = xp(normal(*shape), dtype)
    (expected,) = torch.autograd.grad(loss(stack.requires_grad_()), stack)
    stack, close = stack.detach(), {"atol": 1e-4, "rtol": 1e-3}
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(stack), expected, **close)
    models = torch.vmap(lambda x: anypca.fit(x, 2))(stack)
    torch.testing.assert_close(models.components, anypca.fit(stack, 2).components, **close)


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_full_graph_compile(xp):
    x = xp(decaying(20, 6), "float32").requires_grad_()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    with torch.autocast(xp.device.type, torch.bfloat16):
        value = compiled(x)
    torch.testing.assert_close(value, loss(x))
    gradients = (torch.autograd.grad(each, x)[0] for each in (value, loss(x)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    model = anypca.fit(x.detach(), 2)
    compiled = torch.compile(model.transform, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), model.transform(x))


@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.thorough
def test_compiles_for_changing_batch_sizes(xp, tracked):
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for rows in (20, 17, 4):
        x = xp(decaying(rows, 6)).requires_grad_(tracked)
        torch.testing.assert_close(compiled(x), loss(x))


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_a_gradient_passes_through_a_compiled_vmap(xp):
    stack = xp(normal(3, 12, 5)).requires_grad_()
    compiled = torch.compile(
        lambda x: torch.vmap(loss)(x).sum(), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(*(torch.autograd.grad(f(stack), stack) for f in (compiled, loss)))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_under_a_trace_a_bad_cell_spreads_to_its_own_result(xp, bad):
    stack = xp(normal(2, 9, 4))
    stack[1, 3, 2] = bad
    models = torch.vmap(lambda x: anypca.fit(x, 2))(stack)
    for array in (models.components, models.explained_variance, models.explained_variance_ratio):
        assert array[0].isfinite().all()
        assert array[1].isnan().all()


@pytest.mark.parametrize("size", [1e-22, 1e25])
@pytest.mark.parametrize("options", [{"whiten": True}, {"scale": True}], ids=str)
def test_gradients_at_any_magnitude(xp, size, options):
    def gradient(x):
        scores = anypca.fit(x.requires_grad_(), 3, **options).transform(x)
        return torch.autograd.grad(scores.pow(4).mean(), x)[0].double() * size

    x = xp(decaying(40, 8) * size, "float32")
    expected = gradient(x.double())
    assert (gradient(x) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_forward_mode_passes_through_transform(xp):
    x, forward = xp(normal(9, 4)), torch.autograd.forward_ad
    model = anypca.fit(x, 2)
    with forward.dual_level():
        tangent = forward.unpack_dual(model.transform(forward.make_dual(x, x))).tangent
    torch.testing.assert_close(tangent, x @ model.components.T)


def test_an_attribute_read_without_gradients_keeps_its_graph(xp):
    fitted = anypca.PCA(2).fit(xp(normal(9, 4)).requires_grad_())
    with torch.no_grad():
        assert not fitted.explained_variance_.requires_grad
    assert fitted.explained_variance_.requires_grad


def test_to_keeps_the_graph(xp):
    x = xp(normal(9, 4), "float32").requires_grad_()
    anypca.fit(x, 4).to(x.double()).explained_variance.sum().backward()
    assert_allclose(xp.numpy(x.grad), xp.numpy((x - x.mean(0)) / 4), atol=1e-5)


def test_a_fixed_model_passes_gradients_to_its_input(xp):
    model = anypca.fit(xp(decaying(30, 4)), 2, whiten=True)
    assert torch.autograd.gradcheck(model.transform, xp(normal(3, 4)).requires_grad_())


@pytest.mark.only("torch-cpu")
@pytest.mark.parametrize("shape", [(20, 6), (2, 6, 20)])
def test_no_array_is_made_on_another_device(xp, shape):
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(shape, device="meta")
        model = anypca.fit(x, 2, scale=True, whiten=True)
        assert model.inverse_transform(model.transform(x)).device.type == "meta"
