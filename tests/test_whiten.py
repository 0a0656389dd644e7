"""`anypca.nn.Whiten`, `anypca.nn.collect`, and `eps`."""

import copy
import gc
import weakref

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from reference import assert_promise, decaying, normal

import anypca

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
assert_close = torch.testing.assert_close
pytestmark = pytest.mark.only("torch")


def zca(X, eps, of=None):
    of = X if of is None else of
    root = scipy.linalg.sqrtm(np.cov(of.T) + eps * np.eye(X.shape[1]))
    return (X - of.mean(axis=0)) @ np.linalg.inv(root)


@pytest.mark.parametrize("groups", [1, 3])
def test_each_group_is_whitened_at_any_offset(xp, dtype, groups):
    X = (decaying(200, 6) + 1e4).astype(dtype)
    layer = anypca.nn.Whiten(6, groups, 1e-3, device=xp.device)
    expected = np.hstack([zca(part, 1e-3) for part in np.split(X.astype(float), groups, axis=1)])
    assert_allclose(xp.numpy(layer(xp(X))), expected, atol=2e-5)
    assert_allclose(xp.numpy(layer.eval()(xp(X))), expected, atol=2e-5)


@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize("data", ["noise", "tied", "fewer rows than features"])
def test_gradients_flow_through_the_statistics(xp, data):
    X = {"noise": normal(9, 4), "tied": zca(normal(9, 4), 0)}.get(data, normal(3, 4))
    layer, x = anypca.nn.Whiten(4, eps=0.01, device=xp.device), xp(X).requires_grad_()
    assert torch.autograd.gradcheck(layer, x)
    assert torch.autograd.gradgradcheck(layer, x, xp(normal(*X.shape, seed=1)).requires_grad_())


def test_padding_has_no_say_in_values_or_gradients(xp):
    tokens, mask = xp(normal(3, 4, 10)), xp(normal(3, 10, seed=1) > -0.5)
    padded = torch.where(mask[:, None], tokens, torch.nan).requires_grad_()
    real = tokens.movedim(1, -1)[mask].requires_grad_()
    white = anypca.nn.Whiten(4, 2, channel_dim=1, device=xp.device)(padded, mask)
    expected = anypca.nn.Whiten(4, 2, device=xp.device)(real)
    (white.pow(3).sum() + expected.pow(3).sum()).backward()
    for ours, theirs in ((white, expected), (padded.grad, real.grad)):
        assert_close(ours.movedim(1, -1)[mask], theirs)
        assert not ours.movedim(1, -1)[~mask].any()


def test_eval_follows_the_running_statistics_however_they_change(xp):
    X, layer = decaying(90, 4), anypca.nn.Whiten(4, momentum=None, device=xp.device)
    loaded, copied = copy.deepcopy(layer).eval(), copy.deepcopy(layer).eval()
    for stop in (30, 60, 90):
        layer.train()(xp(X[stop - 30 : stop]))
        loaded.load_state_dict(layer.state_dict())
        for theirs, ours in zip(copied.buffers(), layer.buffers(), strict=True):
            theirs.data.copy_(ours.data)
        for each in (layer.eval(), loaded, copied):
            assert_allclose(xp.numpy(each(xp(X))), zca(X, 1e-5, X[:stop]), atol=1e-9)


def test_batches_without_statistics_take_the_running_ones(xp):
    X, layer = decaying(30, 4), anypca.nn.Whiten(4, device=xp.device)
    layer(xp(X))
    before, bad = copy.deepcopy(layer.state_dict()), X.copy()
    bad[0, 0] = np.nan
    assert_allclose(xp.numpy(layer(xp(bad)))[1:], zca(X, 1e-5)[1:], atol=1e-9)
    assert layer(xp(X[:0])).shape == (0, 4)
    assert_close(layer.state_dict(), before, atol=0, rtol=0)
    assert_allclose(xp.numpy(layer(xp(X[:1]))), zca(X, 1e-5)[:1], atol=1e-9)


def test_checkpointing_and_half_precision(xp):
    plain, repeated = (anypca.nn.Whiten(4, device=xp.device) for _ in range(2))
    x, y = (xp(decaying(30, 4)).bfloat16().requires_grad_() for _ in range(2))
    plain(x).pow(3).sum().backward()
    checkpoint(repeated, y, use_reentrant=False).pow(3).sum().backward()
    assert_close(y.grad, x.grad)
    assert_close(repeated.bfloat16().state_dict(), plain.state_dict())


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_compiles_in_training_and_whole_in_eval(xp):
    x = xp(decaying(30, 4), "float32")
    eager, layer = (anypca.nn.Whiten(4, 2, device=xp.device) for _ in range(2))
    assert_close(torch.compile(layer, backend="eager")(x), eager(x))
    compiled = torch.compile(layer.eval(), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), eager.eval()(x))
    eager.train()(2 * x)
    for theirs, ours in zip(layer.buffers(), eager.buffers(), strict=True):
        theirs.data.copy_(ours.data)
    assert_close(compiled(x), eager.eval()(x))


def test_bad_options(xp):
    with pytest.raises(ValueError, match="groups=3 must divide n_features=4"):
        anypca.nn.Whiten(4, 3)
    with pytest.raises(ValueError, match=r"mask has shape \(3,\)"):
        anypca.nn.Whiten(4)(torch.ones(2, 3, 4), torch.ones(3))
    with pytest.raises(ValueError, match="groups=2, but"):
        anypca.nn.Whiten(4).load_state_dict(anypca.nn.Whiten(4, 2).state_dict())


@pytest.mark.only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize("X", [normal(9, 4), zca(normal(9, 4), 0)], ids=["noise", "tied"])
def test_eps_has_derivatives(xp, X):
    def white(x):
        model = anypca.fit(x, whiten="zca", eps=0.3)
        return model.transform(x), model.inverse_transform(x)

    x = xp(X).requires_grad_()
    assert_allclose(xp.numpy(white(x)[0]), zca(X, 0.3), atol=1e-12)
    assert torch.autograd.gradcheck(white, x)
    assert torch.autograd.gradgradcheck(white, x, fast_mode=True)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.pair = torch.nn.Linear(5, 4), Pair()

    def forward(self, x):
        return self.pair(hidden=self.first(x))[0]


class Pair(torch.nn.Module):
    def forward(self, hidden):
        return hidden.relu_().mT, None


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_collected_moments_are_those_of_the_real_rows(xp):
    net, kept = Net().to(xp.device), {"first": [], "pair": []}
    axes = {"pair": 1}
    with (
        anypca.nn.collect(net, kept, feature_axes=axes) as seen,
        anypca.nn.collect(net, "pair", inputs=True) as entering,
    ):
        for length in (7, 3, 12):
            x, mask = xp(normal(6, length, 5, seed=length), "float32"), xp(normal(6, length) > -1)
            seen.mask = entering.mask = mask.long()
            output = checkpoint(net, x, use_reentrant=False)
            output.sum().backward()
            kept["first"].append(torch.nn.functional.linear(x, *net.first.parameters())[mask])
            kept["pair"].append(output.mT[mask])
    for moments, name in (
        (seen["first"], "first"),
        (seen["pair"], "pair"),
        (entering["pair"], "first"),
    ):
        assert_promise(anypca.fit(moments, 2), xp.numpy(torch.cat(kept[name])), xp)
    assert anypca.fit(seen["pair"], 2).transform(output).shape == (6, 2, 12)


@pytest.mark.only("torch-cpu")
def test_a_collector_holds_no_activations_and_leaves_no_hooks(xp):
    net, x = torch.nn.Sequential(torch.nn.Identity()), torch.randn(3, 4)
    storage = weakref.ref(x.untyped_storage())
    with anypca.nn.collect(net, "0") as seen:
        net(x)
        del x
        gc.collect()
        assert storage() is None
        assert not seen["0"]._waiting
    with pytest.raises(ValueError, match=r"submodule '0'.*NaN"), anypca.nn.collect(net, "0"):
        net(torch.full((3, 4), torch.nan))
    net(torch.full((3, 4), torch.nan))
    assert seen["0"].n_samples == 3


@pytest.mark.only("torch-cpu")
def test_a_collector_names_what_is_wrong(xp):
    with pytest.raises(ValueError, match=r"no submodule 'frist'.*'first'"):
        anypca.nn.collect(Net(), ["frist"]).__enter__()
    with anypca.nn.collect(net := Net(), "first") as seen:
        seen.mask = torch.ones(2, 4)
        with pytest.raises(ValueError, match=r"mask has shape \(2, 4\).*\(2, 3\)"):
            net(torch.ones(2, 3, 5))
    with pytest.raises(KeyError, match="not been called"):
        seen["first"]


@pytest.mark.only("torch-cpu")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_collector_takes_the_nested_tensors_of_torchs_encoder(xp):
    block = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder, real = torch.nn.TransformerEncoder(block, 1).eval(), xp(np.arange(5) < np.c_[[3, 5]])
    with torch.no_grad(), anypca.nn.collect(encoder, "layers.0") as seen:
        seen.mask = real
        output = encoder(xp(normal(2, 5, 8), "float32"), src_key_padding_mask=~real)
    assert_close(seen["layers.0"].mean, output[real].mean(0))


def test_a_model_fitted_in_inference_mode_can_be_trained_through(xp):
    with torch.inference_mode(xp.name != "torch-sim"):
        model = anypca.fit(xp(decaying(20, 4)), 2)
        model.transform(xp(decaying(20, 4)))
    x = xp(normal(3, 4)).requires_grad_()
    model.inverse_transform(model.transform(x)).sum().backward()
    assert_close(x.grad[0], model.components.sum(1) @ model.components)


@pytest.mark.only("torch-cpu")
@pytest.mark.usefixtures("two_threads")
def test_torch_limits_the_threads_of_a_fit(xp, monkeypatch):
    import threading

    import threadpoolctl

    from anypca._backends import HOST

    seen, before, shifted = set(), torch.get_num_threads(), HOST.shifted

    def spy(*given):
        blas = threadpoolctl.ThreadpoolController().select(threading_layer="pthreads").info()
        seen.add((threading.get_ident(), max(each["num_threads"] for each in blas)))
        return shifted(*given)

    monkeypatch.setattr(HOST, "shifted", spy)
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            anypca.fit(xp(normal(20_000, 64)), 2)
            assert len(seen) == threads
        torch.set_num_threads(1)
        seen.clear()
        anypca.fit(xp(normal(1600, 1600)), 1000)
        assert seen == {(threading.get_ident(), 1)}
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.only("torch-cpu")
def test_nested_tensors_are_refused_with_a_way_out(xp):
    nested = torch.nested.nested_tensor([torch.rand(6, 4), torch.rand(3, 4)], layout=torch.jagged)
    for call in (anypca.nn.Whiten(4), anypca.nn.PCA(4, 2), anypca.fit):
        with pytest.raises(TypeError, match=r"nested tensor.*values\(\)"):
            call(nested)
        call(nested.values())
