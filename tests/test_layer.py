"""`anypca.nn.PCA`."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_promise, decaying, normal
from structured import binary, counts, quantised, repeated, waves

import anypca

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
assert_close = torch.testing.assert_close
pytestmark = pytest.mark.only("torch")


@pytest.fixture
def layer(xp):
    return lambda *shape, **options: anypca.nn.PCA(*shape, device=xp.device, **options)


@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
def test_accumulates_the_exact_fit(xp, dtype, layer, options):
    X = decaying(900, 12, dtype) + 1000
    pca = layer(12, 5, **options).to(xp(X).dtype)
    for batch in xp(X).split([1, 0, 2, 297, 600]):
        assert pca(batch).shape == (len(batch), 5)
    model = pca.model
    signs = model.components.gather(1, model.components.abs().argmax(1, keepdim=True)).sign()
    assert_promise(
        model._with(components=model.components * signs), X, xp, one_pass=True, **options
    )
    assert_close(pca.eval()(xp(X)), model.transform(xp(X)), atol=1e-3, rtol=1e-4)


def test_momentum_is_an_exponential_average(xp, layer):
    pca, batches = (
        layer(3, 3, momentum=0.25).double(),
        [normal(n, 3, seed=n) + n for n in (5, 9, 7)],
    )
    for batch in batches:
        pca(xp(batch))
    weights = np.repeat([0.75**2 / 5, 0.75 * 0.25 / 9, 0.25 / 7], [5, 9, 7])
    rows = np.vstack(batches)
    assert_allclose(xp.numpy(pca.model.mean), weights @ rows)
    assert_allclose(xp.numpy(pca.model.covariance()), np.cov(rows.T, aweights=weights))


def test_refreshes_on_schedule_and_is_frozen_in_eval(xp, layer):
    pca, seen = layer(4, 2, refresh_every=3), []
    for seed in range(7):
        pca(xp(normal(10, 4, seed=seed)))
        seen.append(pca.model.n_samples)
    assert seen == [10, 10, 30, 30, 30, 60, 60]
    pca.eval()(xp(normal(10, 4)))
    pca.refresh()
    assert pca.model.n_samples == 70


def test_signs_follow_a_turning_axis(xp, layer):
    pca = layer(2, 1, momentum=1.0)
    for angle in np.linspace(0, 2 * np.pi, 30):
        axis = np.array([np.cos(angle), np.sin(angle)])
        pca(xp(normal(8, 1) * axis))
        assert_allclose(xp.numpy(pca.components)[0], axis, atol=1e-6)


def test_padding_is_ignored_and_maps_are_channel_first(xp, layer):
    tokens, mask = xp(normal(3, 10, 4)), xp(normal(3, 10, seed=1) > -0.5)
    padded = torch.where(mask[..., None], tokens, torch.nan).requires_grad_()
    scores = layer(4, 2)(padded, mask.long())
    assert_close(scores[mask], layer(4, 2)(tokens[mask]))
    scores.square().sum().backward()
    assert not scores[~mask].any()
    assert padded.grad.isfinite().all()
    maps = xp(normal(2, 4, 5, 3))
    assert_close(layer(4, 2, channel_dim=1)(maps), layer(4, 2)(maps.movedim(1, -1)).movedim(-1, 1))


def test_two_calls_before_one_backward(xp, dtype, layer):
    pca, (a, b) = layer(4, 2), (xp(normal(9, 4, seed=s), dtype).requires_grad_() for s in (0, 1))
    first, axes = pca(a), pca.components.clone()
    (first.sum() + pca(b).sum()).backward()
    assert_close(a.grad[0], axes.sum(0).to(a.dtype))
    assert_close(b.grad[0], pca.components.sum(0).to(a.dtype))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_overflowed_batch_passes_through_uncounted(xp, layer, bad):
    pca, X = layer(4, 2), normal(9, 4)
    pca(xp(X))
    before, X[3, 1] = copy.deepcopy(pca.state_dict()), bad
    assert not pca(xp(X)).isfinite().all()
    assert_close(pca.state_dict(), before, atol=0, rtol=0)


def test_statistics_survive_a_cast_to_half(xp, layer):
    net, x = torch.nn.Sequential(layer(4, 2, whiten=True)), xp(normal(50, 4) + 20, "float32")
    with torch.autocast(xp.device.type, torch.bfloat16):
        assert_allclose(xp.numpy(net(x)).std(axis=0, ddof=1), 1, rtol=1e-4)
    before = copy.deepcopy(net.state_dict())
    assert_close(net.half().state_dict(), before, atol=0, rtol=0)
    assert net(x.half()).dtype == net[0].to_linear().weight.dtype == torch.float16


def test_state_dict_resumes_exactly(xp, layer):
    first, second = (layer(6, 3, momentum=0.1, refresh_every=3) for _ in range(2))
    batches, file = xp(normal(8, 10, 6), "float32"), io.BytesIO()
    for batch in batches[:4]:
        first(batch)
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for batch in batches[4:]:
        assert torch.equal(first(batch), second(batch))


def test_a_released_state_dict_still_loads(xp, layer):
    pca = layer(2, 1, whiten=True)
    pca.load_state_dict(
        torch.load(Path(__file__).parent / "fixtures/layer-v1.pt", weights_only=True)
    )
    assert_close(pca.eval()(xp([[6.0, 8.0]])), xp([[1.0]]))
    pca.train()(xp([[9.0, 12.0]]))
    assert_allclose(xp.numpy(pca.model.mean), [4.5, 6])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_a_batch_once(xp, reentrant):
    plain, repeated = (anypca.nn.PCA(8, 3, momentum=0.5, device=xp.device) for _ in range(2))
    for seed in range(2):
        x, y = (xp(decaying(30, 8, seed=seed)).requires_grad_() for _ in range(2))
        plain(x).square().sum().backward()
        checkpoint(repeated, y, use_reentrant=reentrant).square().sum().backward()
    assert_close(y.grad, x.grad)
    assert_close(repeated.state_dict(), plain.state_dict())


def test_buffers_can_be_shared_between_processes(xp):
    assert anypca.nn.PCA(8, 3).share_memory().running_scatter.is_shared()


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_from_model_to_linear_and_export(xp, whiten):
    x = xp(decaying(60, 6), "float32")
    model = anypca.fit(x, 3, whiten=whiten, scale=True)
    pca, state = anypca.nn.PCA.from_model(model), torch.get_rng_state()
    exported = torch.export.export(pca, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}]).module()
    for each in (
        pca,
        pca.to_linear(),
        exported,
        anypca.nn.PCA.from_model(model, frozen=True).train(),
    ):
        assert_close(each(x[:9]), model.transform(x[:9]), atol=1e-4, rtol=1e-4)
    assert torch.equal(torch.get_rng_state(), state)


def test_training_continues_from_a_model(xp):
    X = decaying(60, 4)
    pca = anypca.nn.PCA.from_model(anypca.fit(X[:40]), device=xp.device).train()
    pca(xp(X[40:]))
    assert_allclose(xp.numpy(pca.model.covariance()), np.cov(X.T))


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_compiles_in_training_and_whole_in_eval(xp, layer):
    x, eager, pca = xp(decaying(30, 5), "float32"), layer(5, 2), layer(5, 2)
    assert_close(torch.compile(pca, backend="aot_eager")(x), eager(x))
    assert_close(torch.compile(pca.eval(), backend="aot_eager", fullgraph=True)(x), eager.eval()(x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("second", ["another view", "the same rows"])
def test_checkpointing_two_views_before_one_backward(xp, dtype, layer, reentrant, second):
    seeds = (0, 1) if second == "another view" else (0, 0)
    gradients = []
    for call in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        pca = layer(8, 3, whiten=True, momentum=0.5)
        pca(xp(decaying(30, 8, dtype, seed=5)))
        views = [xp(decaying(30, 8, dtype, seed=seed)).requires_grad_() for seed in seeds]
        (call(pca, views[0]).pow(4).sum() + call(pca, views[1]).pow(2).sum()).backward()
        gradients.append([view.grad for view in views])
    assert_close(*gradients)


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_an_average_of_layers_is_a_pca(xp, layer):
    pca = layer(6, 3, momentum=1.0)
    averaged = torch.optim.swa_utils.AveragedModel(pca, use_buffers=True)
    batches = [decaying(50, 6, "float32", seed) for seed in range(4)]
    for batch in batches:
        pca(xp(batch))
        averaged.update_parameters(pca)
    x, values = xp(batches[0]), np.linalg.eigvalsh(np.mean([np.cov(b.T) for b in batches], axis=0))
    scores, model = averaged.eval()(x), averaged.module.model
    assert_allclose(xp.numpy(model.explained_variance), values[:2:-1], rtol=1e-4)
    assert_close(scores, model.transform(x))


def test_a_teacher_follows_copies_made_through_data(xp, layer):
    x, student, teacher = xp(decaying(40, 6, "float32")), layer(6, 2), layer(6, 2).eval()
    teacher(x), student(x)
    for name, theirs in teacher.state_dict().items():
        theirs.data.copy_(student.state_dict()[name])
    assert_close(teacher(x), student.eval()(x))


@pytest.mark.parametrize("option", [{"whiten": True}, {"scale": True}, {"eps": 0.01}], ids=str)
def test_the_state_of_other_options_is_refused_and_changes_nothing(xp, layer, option):
    theirs, ours = layer(4, 2, **option), layer(4, 2)
    theirs(xp(normal(9, 4)))
    before = copy.deepcopy(ours.state_dict())
    with pytest.raises(ValueError, match="with {}={}, but".format(*next(iter(option.items())))):
        ours.load_state_dict(theirs.state_dict())
    assert_close(ours.state_dict(), before)


def test_a_live_state_loads_into_a_frozen_layer(xp, layer):
    x, live, frozen = xp(normal(9, 4), "float32"), layer(4, 2), layer(4, 2, frozen=True)
    frozen(x), live(x)
    frozen.load_state_dict(live.state_dict())
    assert_close(frozen(x), live.eval()(x))


def test_null_components_do_not_wait_for_the_schedule(xp, layer):
    pca = layer(6, 4, refresh_every=100)
    for seed, live in enumerate([1, 3, 4]):
        pca(xp(normal(2, 6, seed=seed)))
        assert int(pca.model.explained_variance.count_nonzero()) == live


@pytest.mark.only("torch-cpu")
@pytest.mark.parametrize("kind", ["PCA", "Whiten"])
@pytest.mark.parametrize("way", ["to_empty", "assigned"])
def test_memory_that_was_never_written_gives_a_fresh_layer(xp, kind, way):
    x, make = xp(decaying(30, 4, "float32")), getattr(anypca.nn, kind)
    with torch.device("meta"):
        built = make(4, 2)
    if way == "to_empty":
        built.to_empty(device="cpu")
    for name, buffer in built.named_buffers() if way == "assigned" else ():
        setattr(built, name, torch.full_like(buffer, 7, device="cpu"))
    assert_close(built(x), make(4, 2)(x))


@pytest.mark.only("torch-cpu")
@pytest.mark.parametrize("kind", ["PCA", "Whiten"])
def test_a_layer_works_however_it_was_loaded(xp, kind):
    x, make = xp(decaying(30, 4, "float32")), getattr(anypca.nn, kind)
    trained, loaded, assigned = make(4, 2), make(4, 2).eval(), make(4, 2, device="meta").eval()
    trained(x)
    loaded.load_state_dict(trained.eval().state_dict())
    assert_close(torch.export.export(loaded, (x,)).module()(x), trained(x))
    assigned.load_state_dict(
        {k: v.float() if v.is_floating_point() else v for k, v in trained.state_dict().items()},
        assign=True,
    )
    with torch.inference_mode():
        copied = copy.deepcopy(trained)
    for each in (assigned, copied):
        assert_close(each(x), trained(x))
        assert_close(each.train()(x), copy.deepcopy(trained).train()(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="call eval"):
        torch.export.export(copied, (x,))


@pytest.mark.only("torch-cpu")
@pytest.mark.parametrize("kind", ["PCA", "Whiten"])
def test_checkpointed_single_rows(xp, kind):
    gradients = []
    for call in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)):
        layer = getattr(anypca.nn, kind)(4, 2, momentum=0.5)
        layer(xp(decaying(30, 4)))
        rows = [xp(normal(1, 4, seed=seed)).requires_grad_() for seed in range(2)]
        losses = [call(layer, row).pow(3).sum() for row in rows]
        gradients.append([torch.autograd.grad(*pair) for pair in zip(losses, rows, strict=True)])
    assert_close(*gradients)


def test_a_linear_that_would_lose_digits_is_refused(xp, layer):
    pca, X = layer(4, 2), (decaying(50, 4) + 1e4).astype("float32")
    assert_allclose(
        abs(xp.numpy(pca(xp(X)))), abs(anypca.fit(X.astype(float), 2).transform(X)), atol=1e-3
    )
    with pytest.raises(ValueError, match="call double"):
        pca.to_linear()
    assert_close(pca.double().to_linear()(xp(X).double()), pca.eval()(xp(X).double()))


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_inverse(xp, layer, whiten):
    maps = xp(normal(3, 4, 5, 2) + 3, "float32").requires_grad_()
    pca = layer(4, 4, whiten=whiten, eps=0.1, scale=True, channel_dim=1)
    rebuilt = pca.inverse(pca(maps))
    assert_close(rebuilt, maps)
    assert_close(torch.autograd.grad(rebuilt.sum(), maps)[0], torch.ones_like(maps))


@pytest.mark.only("torch-cpu")
@pytest.mark.parametrize("kind", ["PCA", "Whiten"])
def test_fx_keeps_the_layer_as_one_node(xp, kind):
    x, eager = xp(decaying(30, 4, "float32")), getattr(anypca.nn, kind)(4, 2)
    for root in (copy.deepcopy(eager), torch.nn.Sequential(copy.deepcopy(eager))):
        assert_close(torch.fx.symbolic_trace(root)(x), copy.deepcopy(eager)(x))


@pytest.mark.only("torch-cpu")
def test_a_compiled_layer_has_no_float32_product_to_lower(xp):
    x, products = xp(decaying(30, 5), "float32"), []

    def backend(graph, _):
        results = (
            node.meta.get("example_value")
            for node in graph.graph.nodes
            if "linear" in str(node.target)
        )
        products.extend(result.dtype for result in results)
        return graph

    pca = anypca.nn.PCA.from_model(anypca.fit(x, 2))
    assert_close(torch.compile(pca, backend=backend, fullgraph=True)(x), pca(x))
    assert products == [torch.float64]


@pytest.mark.only("torch-cpu")
def test_torch_loads_a_model_and_moments_without_running_code(xp):
    x, file = xp(decaying(30, 5)), io.BytesIO()
    model = anypca.fit(x, 2, feature_weight=[1, 2, 0, 1, 1])
    torch.save([model, anypca.Moments.of(x)], file)
    loaded, moments = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_close(loaded.transform(x), model.transform(x))
    assert_close(moments.mean, x.mean(0))


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("count", [3, 20])
def test_a_layer_from_a_scaled_model_keeps_its_scores_at_a_refresh(xp, center, count):
    x = xp(normal(500, 20) @ normal(20, 20, seed=1) + 1)
    pca = anypca.nn.PCA.from_model(anypca.fit(x, count, scale=True, center=center))
    before = pca(x)
    pca.refresh()
    # Here the exact moments would need a negative noise, so they are approximate.
    atol = 1e-2 if count == 3 and not center else 1e-6
    assert_allclose(xp.numpy(pca(x)), xp.numpy(before), rtol=0, atol=atol)


@pytest.mark.parametrize("rows", [8192, 9001])
def test_a_tall_narrow_batch(xp, rows):
    X, pca = decaying(rows, 6), anypca.nn.PCA(6, 3, device=xp.device).double()
    pca(xp(X))
    expected = anypca.fit(X, 3).explained_variance
    assert_allclose(xp.numpy(pca.model.explained_variance), expected, rtol=1e-10)


@pytest.mark.parametrize("kind", [binary, counts, quantised, waves])
def test_a_refresh_keeps_the_scale_of_a_model_with_a_constant_column(xp, kind):
    X = repeated(kind, 900, 16, "sorted", "float64")[0]
    model = anypca.fit(xp(np.c_[X, np.full(900, 3.0)]), 2, scale=True, center=False)
    pca = anypca.nn.PCA.from_model(model)
    pca.refresh()
    for name, rtol in (("scale", 1e-12), ("explained_variance", 1e-2)):
        assert_allclose(*(xp.numpy(getattr(each, name)) for each in (pca.model, model)), rtol=rtol)
