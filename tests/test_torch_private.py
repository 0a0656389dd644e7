"""Each use of torch that has no public API, so that a release that changes one is noticed."""

import re
from pathlib import Path

import pytest

import anypca

torch = pytest.importorskip("torch")
private = pytest.importorskip("anypca._backends.torch_private")


def test_there_is_none_elsewhere():
    for path in Path(anypca.__file__).parent.rglob("*.py"):
        used = re.search(r"torch(\.\w+)*\._[a-zA-Z]|def _apply\(self, fn", path.read_text("utf-8"))
        assert bool(used) == (path.name == "torch_private.py"), path


def test_fake_tensors_are_recognised():
    with torch._subclasses.FakeTensorMode():
        assert private.is_fake(torch.empty(2))
    assert not private.is_fake(torch.empty(2))


def test_function_transforms_are_recognised():
    seen = []
    torch.vmap(lambda x: seen.append(private.in_function_transform()) or x)(torch.ones(2))
    assert (seen, private.in_function_transform()) == ([True], False)


def test_a_model_is_a_pytree():
    assert torch.vmap(lambda x: anypca.fit(x, 1))(torch.rand(3, 5, 2)).components.shape == (3, 1, 2)


def test_checkpoints_are_recognised():
    from torch.utils.checkpoint import checkpoint

    def look(x):
        seen.append(private.may_be_repeated())
        return x.exp()

    seen, x = [], torch.ones(2, requires_grad=True)
    checkpoint(look, x, use_reentrant=True), checkpoint(look, x, use_reentrant=False), look(x)
    with torch.inference_mode():
        look(x)
    assert seen == [True, True, False, False]


def test_a_layer_sees_its_buffers_written_to():
    layer = anypca.nn.PCA(3, 2)
    stamp = layer._stamped(("components",))
    assert layer._stands_as(stamp)
    layer.components.mul_(1)
    assert not layer._stands_as(stamp)


def test_a_layer_converts_its_own_buffers():
    layer = torch.nn.Sequential(anypca.nn.PCA(3, 2)).half()[0]
    assert (layer.like.dtype, layer.components.dtype) == (torch.float16, torch.float64)
