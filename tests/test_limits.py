"""Control limits, by simulation: about `alpha` of new clean rows pass them."""

import numpy as np
import pytest
from reference import normal

import anypca

VARIANCES = {
    "k factors": lambda j, k: 1 + len(j) * (j <= k),
    "fewer factors": lambda j, k: 1 + len(j) * (j <= k // 2),
    "more factors": lambda j, k: 1 + len(j) * (j <= 2 * k),
    "noise": lambda j, k: j * 0 + 1,
    "power law": lambda j, k: 1 / j,
}


def passing(n, variances, count, fits, alpha=0.05, **options):
    """Return the shares of new rows above the limits of T² and Q, over several fits."""
    rng, d, shares = np.random.default_rng(0), len(variances), []
    mixing = np.sqrt(variances)[:, None] * np.linalg.qr(normal(d, d))[0]
    new = rng.normal(size=(2000, d)) @ mixing
    for _ in range(fits):
        model = anypca.fit(rng.normal(size=(n, d)) @ mixing, count, **options)
        found = model.outliers(new, alpha)
        shares.append([np.mean(found.t2 > found.t2_limit), np.mean(found.q > found.q_limit)])
    return np.mean(shares, axis=0)


@pytest.mark.parametrize("kind", VARIANCES)
@pytest.mark.parametrize(
    ("n", "d", "k"), [(12, 5, 3), (40, 200, 10), (60, 30, 15), (100, 500, 20), (600, 20, 4)]
)
def test_the_q_limit_holds_for_new_rows(n, d, k, kind):
    variances = VARIANCES[kind](np.arange(1, d + 1), k)
    t2, q = passing(n, variances, k, fits=60 if n < 20 else 15)
    assert 0.02 < q < 0.1
    assert t2 < 0.1


@pytest.mark.parametrize("options", [{"scale": True}, {"center": False}], ids=str)
@pytest.mark.parametrize(("n", "d", "k"), [(20, 60, 5), (40, 200, 10), (60, 30, 5)])
def test_with_other_options(n, d, k, options):
    variances = VARIANCES["k factors"](np.arange(1, d + 1), k)
    assert 0.02 < passing(n, variances, k, fits=25, **options)[1] < 0.1


@pytest.mark.parametrize(("alpha", "count"), [(0.005, 5), (0.3, 5), (0.05, 0)])
def test_at_other_levels(alpha, count):
    variances = VARIANCES["k factors"](np.arange(1, 41), count)
    assert 0.4 < passing(50, variances, count, 30, alpha)[1] / alpha < 2


@pytest.mark.parametrize("power", [0, 0.5, 1])
@pytest.mark.parametrize(("n", "d", "k"), [(900, 600, 3), (60, 3000, 10)])
def test_the_limit_is_the_same_for_every_solver_and_seed(dtype, n, d, k, power):
    X = (normal(n, d) / np.arange(1, d + 1) ** power).astype(dtype)
    ways = [("gram", 0), *(("krylov", seed) for seed in range(4))]
    ways += [("randomized", seed) for seed in range(3 if power else 0)]
    limits = [anypca.fit(X, k, solver=way, seed=seed).outliers(X[:1]).q_limit for way, seed in ways]
    assert max(limits) < 1.02 * min(limits)


@pytest.mark.parametrize("spread", [0, 1e-7, 1e-4, 1e-2])
@pytest.mark.parametrize(("d", "k"), [(3, 1), (10, 3), (10, 9), (40, 20)])
def test_ties_across_the_cut(d, k, spread):
    X = np.vstack([np.eye(d), -np.eye(d)] * 30) * (1 + spread * normal(d))
    found = anypca.fit(X, k).outliers(X)
    assert found.q.mean() < found.q_limit < 30 * found.q.mean()


@pytest.mark.parametrize("low", [0, 1])
def test_unequal_weights_count_as_fewer_rows(low):
    variances = VARIANCES["k factors"](np.arange(1, 201), 10)
    weights = np.random.default_rng(0).uniform(low, 1 + 4 * low, 60)
    assert 0.02 < passing(60, variances, 10, 25, sample_weight=weights)[1] < 0.1


def test_a_known_limit():
    X = (normal(3000, 2000) / np.arange(1, 2001)).astype("float32")
    assert anypca.fit(X, 3).outliers(X[:1]).q_limit == pytest.approx(0.514, rel=0.02)


def test_rows_with_estimated_gaps_are_flagged_as_often():
    rows = normal(9000, 3) @ (3 * normal(3, 30, seed=1)) + normal(9000, 30, seed=2)
    gappy = np.where(normal(9000, 30, seed=3) > 0.5, np.nan, rows)
    model = anypca.fit(gappy[:1000], 3, missing="em")
    for new in (rows[1000:], gappy[1000:]):
        found = model.outliers(new)
        assert 0.025 < np.mean(found.q > found.q_limit) < 0.075
