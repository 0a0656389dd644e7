"""What only a GPU does: tensor cores, panels, transfers, and the quirks of its libraries."""

import copy
import pickle
import threading

import numpy as np
import pytest
from libraries import tune
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_promise, assert_same, decaying, normal, one_of, planted

import anypca
from anypca._backends import Backend, backend_of
from anypca._backends.costs import Card

pytestmark = pytest.mark.only("torch-sim", "torch-cuda", "cupy")

RANKS = np.arange(1, 161)
FACTORS = planted(6000, 160, RANKS**-0.5)
#: Data for which a float16 proposal should be certified.
PROPOSED = {
    "smooth": FACTORS + 3,
    "far from 0": FACTORS + 3000,
    "two-valued": np.where(FACTORS > 0.1, 0.7, -0.31),
    "sorted one-hot": 0.7 * (np.sort(60 * normal(6000) ** 2 // 1)[:, None] // 20 == RANKS - 1),
    "one large row": FACTORS * np.where(np.arange(6000) == 77, 100, 1)[:, None],
    "wide": FACTORS.T,
    "tiny": FACTORS * 1e-25,
}
#: And data that must fall through to the next attempt.
REFUSED = {
    "flat": planted(6000, 160, [1.0004] + [1] * 159),
    "steep": planted(6000, 160, 0.3**RANKS),
    "low rank": planted(6000, 160, [3, 2, 1]),
    "constant": np.ones((6000, 160)),
    "columns of unlike size": normal(6000, 160) * np.where(RANKS == 1, 1e6, 1 / RANKS),
}


@pytest.fixture
def eager(xp, monkeypatch):
    """Plan for small inputs as a large card would for large ones."""
    tune(xp, monkeypatch, scaled_down=True)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("name", PROPOSED | REFUSED)
def test_a_proposal_is_certified_or_falls_through(xp, name):
    X = (PROPOSED | REFUSED)[name].astype("float32")
    model = anypca.fit(xp(X), 5, solver="gram" if name == "wide" else "covariance")
    assert_promise(model, X, xp)
    assert ("tensor cores" in model.report.reason) == (name in PROPOSED)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("options", [{"scale": True}, {"center": False}, {"missing": "mean"}, {}])
def test_a_proposal_with_options(xp, options):
    X, weights = (FACTORS + 0.1).astype("float32", order="F"), np.arange(6000) % 3
    X[::7, ::5] *= np.nan if "missing" in options else 1
    options = options or {"sample_weight": weights}
    model = anypca.fit(xp(X), 5, solver="covariance", **options)
    assert "tensor cores" in model.report.reason
    assert_same(model, anypca.fit(X.astype(float), 5, **options), xp, 1e-3)


@pytest.mark.usefixtures("eager")
def test_a_wrong_float16_product_cannot_pass(xp, monkeypatch):
    backend, X = backend_of(xp([0.0])), FACTORS.astype("float32")
    halved, skew = backend.halved, xp(1 + 0.02 * normal(160), "float32")
    monkeypatch.setattr(backend, "halved", lambda x, origin, by: halved(x, origin, by * skew))
    model = anypca.fit(xp(X), 5, solver="covariance")
    assert "tensor cores" not in model.report.reason
    assert_promise(model, X, xp)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(9000, 520), (70_000, 7), (5, 777)])
def test_a_cross_sum_matches_the_plain_product(xp, shape, kind, order):
    X, backend = normal(*shape).astype(kind, order=order), backend_of(xp([0.0]))
    with backend.guard():
        total = backend.cross_sum()
        for part in (xp(X)[:-3], xp(X)[-3:]):
            total.add(part)
        found = xp.numpy(total.total()) / len(X)
    tol = {"float16": 2e-4, "float32": 1e-5, "float64": 1e-13}[kind]
    assert_allclose(found, X.T.astype(float) @ X / len(X), rtol=tol, atol=tol)


@pytest.mark.parametrize("kind", ["float16", "float32"])
def test_fused_kernels_match_their_standard_versions(xp, kind):
    X, origin, factor = normal(50, 9).astype(kind), *normal(2, 9, seed=1).astype("float32")
    backend, standard = backend_of(xp(X)), Backend("standard", np, "cpu", has_float64=True)
    with backend.guard():
        halved = xp.numpy(backend.halved(xp(X), xp(origin), xp(factor)))
        assert_allclose(halved, standard.halved(X, origin, factor), rtol=1e-3, atol=1e-6)
        for each in (origin, origin.astype(float)):
            assert_array_equal(xp.numpy(backend.shifted(xp(X), xp(each))), X - each)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("shape", [(40, 60, 48), (40, 12, 200)])
def test_stacks_of_every_rank(xp, dtype, shape):
    X = normal(*shape) / np.sqrt(np.arange(1, shape[-1] + 1))
    X[1], X[2, :, 2:], X[3] = 0, 0, normal(shape[1], 1) * normal(shape[2])
    model = anypca.fit(xp(X, dtype), 4)
    for index in range(5):
        assert_promise(one_of(model, index), X[index].astype(dtype), xp)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("layout", [">f4", "F", "int16"])
def test_host_data_is_sent_in_pieces(xp, monkeypatch, solver, layout):
    monkeypatch.setattr("anypca._data.chunked._MAX_PIECE", 2**16)
    X = 100 * decaying(700, 300)
    X = np.asfortranarray(X) if layout == "F" else X.astype(layout)
    model = anypca.fit(X, 4, solver=solver, device=xp([0.0]))
    assert xp.owns(model.components)
    assert_promise(model, X, xp)


def test_copies_stay_on_their_gpu(xp):
    X = decaying(900, 300)
    pca, moments = anypca.PCA(3).partial_fit(xp(X[:500])), anypca.Moments.of(xp(X[:500]))
    for twin in (copy.deepcopy(pca), pickle.loads(pickle.dumps(pca)))[
        : 1 + (xp.name != "cupy-sim")
    ]:
        assert_promise(twin.partial_fit(xp(X[500:])).model_, X, xp, one_pass=True)
    model = anypca.fit(copy.deepcopy(moments) + anypca.Moments.of(xp(X[500:]), np.ones(400)), 3)
    scores = model.transform(xp(X), out=xp(np.empty((900, 3))))
    assert xp.owns(model.components)
    assert_allclose(xp.numpy(scores), anypca.fit(X, 3).transform(X), atol=1e-7)


@pytest.mark.only("cupy")
def test_cupy_takes_bfloat16(xp):
    X = decaying(300, 12).astype(pytest.importorskip("ml_dtypes").bfloat16)
    model = anypca.fit(xp(X), 3)
    assert_promise(model, X.astype("float32"), xp)
    assert model.transform(xp(X)).dtype == X.dtype


@pytest.mark.only("cupy")
@pytest.mark.parametrize("entry", [lambda x: x, anypca.Moments.of])
def test_cupy_refuses_what_it_would_flush_to_zero(xp, entry):
    X = decaying(300, 12, "float32")
    for size in (1e-38, 1e-41):
        with pytest.raises(ValueError, match="convert it to float64"):
            anypca.fit(entry(xp(X * np.float32(size))), 3)
    X[:, 0] *= np.float32(1e-40)
    assert_promise(anypca.fit(entry(xp(X)), 3), X, xp)
    with pytest.raises(ValueError, match="convert it to float64"):
        anypca.fit(entry(xp(X)), 3, scale=True)


@pytest.mark.only("torch-sim", "torch-cuda")
def test_another_thread_can_read_the_old_tf32_flag_during_a_fit(xp):
    import torch

    flags, seen = torch.backends.cuda.matmul, []
    flags.allow_tf32 = True
    try:
        with backend_of(xp([0.0])).guard():
            reader = threading.Thread(target=lambda: seen.append(flags.allow_tf32))
            reader.start()
            reader.join()
        assert [*seen, flags.allow_tf32] == [False, True]
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.only("torch-sim")
@pytest.mark.parametrize("has_fp64", [False, True])
def test_an_intel_gpu_is_asked_for_float64(xp, monkeypatch, has_fp64):
    import torch

    from anypca._backends.torch import TorchBackend

    facts = type("Properties", (), {"has_fp64": has_fp64})
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: facts)
    assert (TorchBackend(torch.device("xpu")).wide == torch.float64) == has_fp64


@pytest.mark.only("cupy-sim")
def test_which_cards_have_fast_float64(xp):
    fast = {"V100": (7, 0), "A100": (8, 0), "H100": (9, 0), "B200": (10, 0)}
    slow = {"T4": (7, 5), "A10": (8, 6), "RTX 4090": (8, 9), "B300": (10, 3), "RTX 5090": (12, 0)}
    for name, capability in (fast | slow).items():
        assert Card.of(0, capability, is_amd=False).fast_float64 == (name in fast)
    assert Card.of(0, (9, 4), is_amd=True).fast_float64
    assert not Card.of(0, (11, 0), is_amd=True).fast_float64
