"""What each call costs a GPU, counted on the stand-ins: launches, waits, traffic and arithmetic."""

import numpy as np
import pytest
from libraries import CARDS, tune
from stand_ins import billed

import anypca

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
    assert bill.waits <= len(tests) + 2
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
