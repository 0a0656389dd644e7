"""What each call costs a GPU, counted on the stand-ins: launches, waits, traffic and arithmetic."""

import numpy as np
import pytest
import scipy.sparse
from libraries import CARDS, tune
from reference import assert_promise, normal, one_of
from stand_ins import billed, memory

import anypca
from anypca._backends import backend_of
from anypca._data import as_source
from anypca._data.inputs import open_input
from anypca._options import Options
from anypca._solvers.plan import plan_for

pytestmark = pytest.mark.only("torch-sim", "cupy-sim")


@pytest.fixture(autouse=True, params=CARDS)
def card(request, xp, monkeypatch):
    tune(xp, monkeypatch, request.param)
    return request.param


def rows(*shape):
    """Return float32 data with a falling spectrum, and means beside it."""
    X = np.random.default_rng(0).standard_normal(shape, np.float32)
    return X / np.sqrt(np.arange(1, shape[-1] + 1, dtype=np.float32)) + 1


def cost_of(call, *arguments, **options):
    with billed() as bill:
        call(*arguments, **options)
    return bill


def share_of_float64(bill):
    return bill.arithmetic["float64"] / bill.arithmetic.total()


@pytest.mark.parametrize(("given", "traffic"), [("float32", 8), ("half", 12)])
def test_a_tall_fit(xp, given, traffic):
    x = xp(rows(40_000, 256))
    if given == "half":
        x = x.bfloat16() if xp.name == "torch-sim" else x.astype("float16")
    bill = cost_of(anypca.fit, x, 10)
    assert bill.launches <= 50
    assert bill.waits <= 3
    assert bill.traffic <= traffic * x.nbytes
    assert share_of_float64(bill) <= 0.25


@pytest.mark.parametrize(
    ("shape", "count", "launches"), [((256, 768), 32, 60), ((64, 196, 64), 3, 50)]
)
def test_small_fits(xp, shape, count, launches):
    bill = cost_of(anypca.fit, xp(rows(*shape)), count)
    assert bill.launches <= launches
    assert bill.waits <= 3


def test_krylov_waits_only_to_test_convergence(xp, monkeypatch):
    from anypca._solvers.lanczos import Lanczos

    tests, decomposed = [], Lanczos._decomposed
    monkeypatch.setattr(
        Lanczos, "_decomposed", lambda *given: tests.append(1) or decomposed(*given)
    )
    bill = cost_of(anypca.fit, xp(rows(6000, 4096)), 50, solver="krylov")
    assert bill.waits <= 2 * len(tests) + 2  # A test waits for its eigensolver, then reads.
    assert share_of_float64(bill) <= 0.25


def test_transform(xp):
    x = xp(rows(40_000, 256))
    bill = cost_of(anypca.fit(x[:1000], 10).transform, x)
    assert bill.launches <= 8
    assert bill.waits <= 1


@pytest.mark.only("torch-sim")
def test_a_training_step(xp):
    x = xp(rows(4096, 256)).requires_grad_()
    bill = cost_of(lambda: anypca.fit(x, 10).transform(x).square().sum().backward())
    assert bill.launches <= 120
    assert bill.waits <= 3


@pytest.mark.only("torch-sim")
@pytest.mark.parametrize("momentum", [None, 0.1])
def test_the_layer_never_waits_between_refreshes(xp, momentum):
    layer = anypca.nn.PCA(256, 16, momentum=momentum, refresh_every=10, device=xp.device)
    x, real = xp(rows(2048, 256)), xp(np.arange(2048) % 3 > 0)
    layer(x), layer(x)
    training, masked = cost_of(layer, x), cost_of(layer, x, real)
    assert training.launches <= 30
    assert training.waits == masked.waits == 0
    bill = cost_of(layer.eval(), x.bfloat16())
    assert bill.launches <= 6
    assert bill.waits == 0


@pytest.mark.parametrize("entry", ["fit", "sent", "transform", "stream"])
def test_no_cost_of_a_block_grows_with_the_input(xp, monkeypatch, entry):
    backend, X = backend_of(xp([0.0])), rows(2**16, 64)
    for name in ("block_budget", "best_block"):
        monkeypatch.setattr(backend, name, 2**20)
    monkeypatch.setattr("anypca._model.rows._GPU_CELLS", 0)
    call = {
        "fit": lambda x: anypca.fit(x, 5),
        "sent": lambda x: anypca.fit(X[: len(x)], 5, device=x),
        "transform": anypca.fit(xp(X), 5).transform,
        "stream": lambda x: anypca.fit_batches(
            (x[i : i + 2048] for i in range(0, len(x), 2048)), 5
        ),
    }[entry]
    small, medium, large = (cost_of(call, xp(X[: part * 2**14])) for part in (2, 3, 4))
    assert large.launches - medium.launches <= medium.launches - small.launches
    assert large.waits - medium.waits <= (medium.waits - small.waits) * (entry != "fit")
    assert large.largest <= 2 * 2**20


def test_the_rate_of_float64_decides_only_the_plan(xp, card):
    bill = cost_of(anypca.fit, xp(rows(20_000, 100)), 5)
    assert share_of_float64(bill) == (card == "data centre")


def test_a_wide_product_is_one_triangle_and_holds_nothing_larger_than_its_block(xp):
    x = xp(rows(16_384, 1024))
    bill = cost_of(anypca.fit, x, 400)
    assert bill.arithmetic["float32"] <= 0.65 * 2 * 16_384 * 1024**2
    assert bill.largest <= x.nbytes


@pytest.mark.sampled(2)
def test_half_precision_reaches_the_tensor_cores_and_is_not_widened_whole(xp, monkeypatch):
    tune(xp, monkeypatch, scaled_down=True)
    X = rows(40_000, 512).astype("float16")
    x = xp(X)
    with billed() as bill:
        model = anypca.fit(x, 8)
    assert "tensor cores" in model.report.reason
    assert bill.arithmetic["float16"] > 0.8 * bill.arithmetic.total()
    assert bill.largest < x.nbytes / 4
    assert_promise(model, X, xp)


@pytest.mark.sampled(2)
def test_very_sparse_data_is_never_made_dense(xp):
    X = scipy.sparse.random_array((2000, 100_000), density=1e-4, dtype="float32", rng=0)
    bill = cost_of(anypca.fit, xp.convert_sparse(X.multiply(rows(2000, 1)).tocsr()), 10)
    assert bill.calls["sparse product"]
    assert not bill.calls["to_dense"]


def test_host_data_crosses_the_link_once(xp):
    X = np.broadcast_to(np.float32(0), (1_000_000, 8192))
    source = as_source(open_input(X), target=backend_of(xp([0.0])))
    first = plan_for(source, Options(50), None).attempts[0]
    assert (first.solver, first.proposed) == ("covariance", False)


@pytest.mark.parametrize("shape", [(300, 12, 400), (300, 40, 16)])
def test_wide_and_deficient_stacks_take_no_call_for_each_matrix(xp, shape):
    X = rows(*shape)
    X[..., 8:] *= shape[-1] > 16
    with billed() as bill:
        model = anypca.fit(xp(X), 12)
    assert bill.launches < len(X)
    assert_promise(one_of(model, 7), X[7], xp)


@pytest.mark.sampled(4)
def test_a_steep_spectrum_stays_in_float32_where_float64_is_dear(xp, monkeypatch):
    tune(xp, monkeypatch, "consumer")
    X = rows(6000, 2048) + 0.7 * normal(6000, 1).astype("float32")
    monkeypatch.setattr("anypca._solvers.plan.KRYLOV_MARGIN", 0.1)
    monkeypatch.setattr("anypca._solvers.plan._cached_plan", anypca._solvers.plan._plan)
    with billed() as bill:
        model = anypca.fit(xp(X), 4)
    assert model.report.passes > 3
    assert share_of_float64(bill) <= 0.25
    assert_promise(model, X, xp)


def test_running_out_of_memory_names_the_way_out_and_loses_nothing(xp, monkeypatch):
    monkeypatch.setattr(backend_of(xp([0.0])), "block_budget", 2**22)
    X = rows(6000, 300)
    first, second = xp(X[:3000]), xp(X[3000:])
    pca, moments = anypca.PCA(3).partial_fit(first), anypca.Moments.of(first)
    calls = [pca.partial_fit, lambda x: anypca.fit(x, 3), lambda x: moments + anypca.Moments.of(x)]
    with monkeypatch.context() as patch:
        patch.setitem(memory, "limit", 2**19)
        for call in [*calls, lambda _: moments + moments]:
            with pytest.raises((MemoryError, RuntimeError), match=r"ut of memory.*pass device="):
                call(second)
    assert_promise(pca.partial_fit(second).model_, X, xp)
    assert_promise(anypca.fit(moments + anypca.Moments.of(second), 3), X, xp)
