"""Derivatives of every order and mode, at ties and by every solver."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import decaying, normal, planted

import anypca

ROTATION = np.linalg.qr(normal(3, 3))[0]
TIED = np.vstack([np.diag([2.0, 2, 1]), -np.diag([2.0, 2, 1])]) @ ROTATION
WHITE = planted(9, 4, [1.0] * 4)
#: Functions of the rows that have derivatives at ties.
SMOOTH = {
    "covariance": lambda x, k: anypca.fit(x, k).covariance(),
    "precision": lambda x, k: anypca.fit(x, k).precision(),
    "zca": lambda x, k: anypca.fit(x, k, whiten="zca").transform(x + 1),
    "undone zca": lambda x, k: anypca.fit(x, k, whiten="zca").inverse_transform(x + 1),
    "density": lambda x, k: anypca.fit(x, k).score_samples(x + 1),
    "rebuilt": lambda x, k: (m := anypca.fit(x, k, whiten=True)).inverse_transform(
        m.transform(x + 1)
    ),
    "distances": lambda x, k: (anypca.fit(x, k, whiten=True).transform(x + 1) ** 2).sum(-1),
    "truncated": lambda x, k: anypca.fit(x).truncate(k).covariance(),
}


def check_two_orders(function, *inputs):
    torch = pytest.importorskip("torch")
    inputs = [x.requires_grad_() for x in inputs]
    torch.manual_seed(0)  # It draws the gradients that come in.
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    # A step opens a tie to a gap of its own size, beside which gradients round by eps over it.
    modes = {"check_fwd_over_rev": True, "fast_mode": True}
    assert torch.autograd.gradgradcheck(function, inputs, eps=1e-4, **modes)


def everything(x, weights=None, **options):
    model = anypca.fit(x, 2, sample_weight=weights, **options)
    spread = (model.explained_variance, model.noise_variance, model.mean, model.scale)
    return model.components, model.transform(x), model.score_samples(x), *spread


@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize(("X", "count"), [(TIED, 2), (TIED, 3), (WHITE, 4)])
def test_exact_at_ties(xp, name, X, count):
    check_two_orders(lambda x: SMOOTH[name](x, count), xp(X))


@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize("name", ["covariance", "zca", "density"])
def test_exact_beside_ties(xp, name):
    check_two_orders(lambda x: SMOOTH[name](x, 4), xp(WHITE + 1e-8 * normal(9, 4, seed=3)))


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_second_derivatives_of_scores_near_a_tie_round_with_the_squared_gap(xp):
    torch = pytest.importorskip("torch")
    x, weights = xp(WHITE + 1e-4 * normal(9, 4, seed=3)), xp(normal(9))

    def by_inverse(x):
        rows = x + 1 - x.mean(0)
        return (rows @ torch.linalg.inv(torch.cov(x.T)) * rows).sum(-1) @ weights

    hessian = torch.autograd.functional.hessian
    found = hessian(lambda x: SMOOTH["distances"](x, 4) @ weights, x)
    torch.testing.assert_close(found, hessian(by_inverse, x), rtol=0, atol=1e-5)


@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize("name", ["covariance", "zca", "rebuilt"])
def test_exact_with_null_components(xp, name):
    check_two_orders(lambda x: SMOOTH[name](x, 4), xp(normal(4, 6)))


@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize(("dead", "count"), [(1, 3), (1, 4), (2, 2), (2, 4)])
def test_null_variances_grow_at_the_second_order(xp, dead, count):
    def variances(x):
        model, every = anypca.fit(x, count), anypca.fit(x, whiten="zca", eps=0.5)
        totals = (model.explained_variance.sum(), model.explained_variance_ratio.sum())
        cut = (every.truncate(kept).covariance() for kept in (1, 4 - dead))
        return model.covariance(), model.noise_variance, *totals, every.transform(x + 1), *cut

    check_two_orders(variances, xp(normal(9, 4) * (np.arange(4) >= dead)))


@pytest.mark.sampled(4)
@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize("shape", [(9, 4), (5, 8), (2, 6, 4)])
@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "svd"])
@pytest.mark.parametrize(
    "options", [{}, {"scale": True, "whiten": True}, {"center": False}], ids=str
)
def test_rows_and_weights_to_two_orders(xp, shape, solver, options):
    weights = xp(np.random.default_rng(0).uniform(0.2, 0.9, shape[-2]))
    check_two_orders(
        lambda *each: everything(*each, solver=solver, **options), xp(normal(*shape) + 1), weights
    )


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_weights_alone_and_weights_made_of_the_rows(xp):
    x, gaps = xp(normal(12, 4)), xp(normal(12, 4, seed=1) > 1.2)
    holed = x.masked_fill(gaps, np.nan)
    check_two_orders(lambda w: everything(holed, w, missing="mean"), xp(1.5 + np.arange(12) / 7))
    check_two_orders(lambda x: everything(x, 1 + x[:, 0] ** 2), x)


@pytest.mark.only("torch")
@pytest.mark.parametrize("solver", ["auto", "gram", "krylov"])
@pytest.mark.parametrize("shape", [(60, 8), (3000, 100)])
def test_one_column_far_larger_than_the_rest(xp, dtype, shape, solver):
    if solver == "gram" and shape[0] > 1000:
        shape = (300, 100)
    torch, X = pytest.importorskip("torch"), decaying(*shape, dtype)
    X[:, 2] *= 1e5
    ours, theirs, target = (
        xp(X).requires_grad_(),
        xp(X, "float64").requires_grad_(),
        xp(normal(3, shape[1])),
    )
    (anypca.fit(ours, 3, solver=solver).components ** 2 * target).sum().backward()
    (torch.linalg.svd(theirs - theirs.mean(0), False).Vh[:3] ** 2 * target).sum().backward()
    assert (ours.grad - theirs.grad).norm() < 2e-3 * theirs.grad.norm()


@pytest.mark.only("torch")
@pytest.mark.parametrize("solver", ["covariance", "krylov"])
@pytest.mark.parametrize("values", [[3, 1, 1, 0.5], [3, 1, 1, 1, 1], [2]])
def test_without_a_derivative_only_real_gaps_are_divided_by(xp, dtype, values, solver):
    x, target = xp(planted(40, 30, values), dtype).requires_grad_(), normal(2, 30)
    (anypca.fit(x, 2, solver=solver).components * xp(target, dtype)).sum().backward()
    # An axis moves by at most the change of the data over its gap, and no real gap is under 1/2.
    assert x.grad.norm() <= np.linalg.norm(target) / 0.5 / np.sqrt(39)


@pytest.mark.only("torch")
@pytest.mark.parametrize("first", [1, 1e5])
def test_a_gradient_along_the_kept_axes(xp, dtype, first):
    X, gradients = normal(300, 50) * np.where(np.arange(50), 1, first), []
    for solver in ("krylov", "svd"):
        x = xp(X, dtype).requires_grad_()
        model = anypca.fit(x, 3, solver=solver)
        (model.transform(x).pow(2).sum() + model.components.pow(2).sum()).backward()
        gradients.append(x.grad)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


@pytest.mark.only("torch")
@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_with_checkpointing_and_reused_weights(xp, solver):
    torch, x = pytest.importorskip("torch"), xp(normal(20, 6)).requires_grad_()
    weights = xp(np.arange(1.0, 21))

    def cubes(x):
        return anypca.fit(x, 2, sample_weight=weights, solver=solver).transform(x).pow(3).sum()

    expected, later = torch.autograd.grad(cubes(x), x), cubes(x)
    repeated = pytest.importorskip("torch.utils.checkpoint").checkpoint(
        cubes, x, use_reentrant=False
    )
    torch.testing.assert_close(torch.autograd.grad(repeated, x), expected)
    weights.copy_(weights.flip(0))
    torch.testing.assert_close(torch.autograd.grad(later, x), expected)


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_a_third_derivative_is_nan_and_not_wrong(xp):
    torch, x = pytest.importorskip("torch"), xp(normal(9, 4)).requires_grad_()
    value = anypca.fit(x, 2).components[0, 0]
    for _ in range(3):
        assert value.isfinite()
        value = torch.autograd.grad(value, x, create_graph=True)[0][1, 1]
    assert value.isnan()


@pytest.mark.only("torch")
def test_few_components_of_large_data_need_no_square_matrix(xp):
    X = normal(3000, 3000).astype("float32") * 0.01
    X[:, :3] *= [900, 600, 300]
    x = xp(X).requires_grad_()
    tracemalloc.start()
    model = anypca.fit(x, 2)
    (model.components[:, 5:] * xp(normal(2, 2995))).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.report.solver == "krylov"
    assert peak < X.nbytes / 4
    assert x.grad.abs().max() > 0


@pytest.mark.only("torch", "jax")
def test_size_limits_hold_for_stacks_and_gradients(xp, monkeypatch):
    monkeypatch.setattr("anypca._solvers.plan.MAX_SQUARE", 16)
    X = decaying(31, 37)
    givens = [xp(X[None])] + [xp(X).requires_grad_() for _ in range(xp.name != "jax")]
    for given in givens:
        assert anypca.fit(given, 2).report.solver == "krylov"
        with pytest.raises(ValueError, match="limit"):
            anypca.fit(given, 2, solver="covariance")


def loss(x, weights):
    model = anypca.fit(x, 2, sample_weight=weights, whiten="zca", scale=True, missing="mean")
    return (model.transform(x) ** 3).sum() + model.singular_values.sum()


X, WEIGHTS = normal(8, 4), 1.3 + np.arange(8) % 3


def by_differences(function, step=1e-4):
    """Return the slope and the curvature of a function of the rows and weights, along one line."""
    along = (normal(8, 4, seed=1), normal(8, seed=2))
    low, middle, high = (
        function(X + t * along[0], WEIGHTS + t * along[1]) for t in (-step, 0, step)
    )
    return along, (middle, (high - low) / (2 * step), (high - 2 * middle + low) / step**2)


@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize(
    ("modes", "compiler"),
    [
        ("grad grad", None),
        ("jacfwd grad", None),
        ("jacfwd jacfwd", None),
        ("grad grad", "aot_eager"),
    ],
)
def test_under_torch_transforms(xp, modes, compiler):
    torch = pytest.importorskip("torch")
    along, expected = by_differences(loss)
    x, weights, dx, dw = map(xp, (X, WEIGHTS, *along))
    outer, inner = (getattr(torch.func, mode) for mode in modes.split())

    def moved(t):
        return loss(x + t * dx, weights + t * dw)

    function = torch.vmap(outer(inner(moved)))
    torch.compiler.reset()
    function = torch.compile(function, fullgraph=True, backend=compiler) if compiler else function
    assert_allclose(xp.numpy(function(xp([0.0, 0.0]))), expected[2], rtol=1e-4)


@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.thorough
def test_with_inductor(xp):
    torch, (along, expected) = pytest.importorskip("torch"), by_differences(loss)
    inputs = [xp(X).requires_grad_(), xp(WEIGHTS).requires_grad_()]
    value = torch.compile(loss, fullgraph=True)(*inputs)
    slope = sum(
        (xp.numpy(g) * d).sum()
        for g, d in zip(torch.autograd.grad(value, inputs), along, strict=True)
    )
    assert_allclose([xp.numpy(value), slope], expected[:2], rtol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.only("jax")
@pytest.mark.parametrize("wrap", ["eager", "jit", "vmap"])
def test_under_jax_transforms(xp, wrap):
    jax, (along, expected) = pytest.importorskip("jax"), by_differences(loss)

    def moved(t):
        return loss(X + t * along[0], WEIGHTS + t * along[1])

    def orders(t):
        return moved(t), jax.jacfwd(moved)(t), jax.grad(jax.grad(moved))(t)

    with jax.enable_x64(True):
        run = {"eager": orders, "jit": jax.jit(orders), "vmap": jax.jit(jax.vmap(orders))}[wrap]
        found = run(jax.numpy.zeros((1,) * (wrap == "vmap")))
    assert_allclose(np.ravel(found), expected, rtol=1e-4)


@pytest.mark.only("jax")
def test_krylov_under_a_jax_gradient(xp):
    jax, reports = pytest.importorskip("jax"), []

    def cubes(x, solver):
        reports.append((model := anypca.fit(x, 2, solver=solver)).report.solver)
        return (model.components**3).sum()

    x = xp(decaying(30, 12))
    assert_allclose(*(jax.grad(cubes)(x, solver) for solver in ("krylov", "svd")), atol=1e-4)
    assert reports == ["krylov", "svd"]


@pytest.mark.only("jax")
def test_another_report_does_not_compile_again(xp):
    jax, x, traces = pytest.importorskip("jax"), xp(decaying(30, 5)), []
    project = jax.jit(lambda model: traces.append(1) or model.transform(x))
    assert_allclose(
        *(project(anypca.fit(x, 2, solver=way)) for way in ("svd", "krylov")), atol=1e-4
    )
    assert len(traces) == 1
