"""The accuracy promise: every exact solver, on every kind of hard matrix."""

import numpy as np
import pytest
from libraries import open_library
from reference import assert_promise, assert_same, decaying, normal, planted, tolerance

import anypca

SOLVERS = ["auto", "covariance", "gram", "krylov", "svd"]
HARD = {
    "tall": (lambda: decaying(3000, 60), 8),
    "wide": (lambda: decaying(50, 1500), 8),
    "square": (lambda: normal(300, 300) / np.sqrt(np.arange(1, 301)), 25),
    "all": (lambda: decaying(40, 70), None),
    "flat": (lambda: normal(400, 150), 5),
    "repeated": (lambda: planted(300, 200, [3.0] * 20 + [1.0] * 40), 24),
    "low rank": (lambda: planted(300, 120, [3.0, 2.0, 1.0]) + 1, 10),
    "graded": (lambda: planted(400, 80, np.logspace(0, -11, 80)), None),
    "graded wide": (lambda: planted(60, 400, np.logspace(0, -8, 59)), 50),
    "one spike": (lambda: planted(500, 100, [1e4, *np.linspace(1, 0.1, 99)]), 6),
    "unlike columns": (lambda: normal(500, 60) * np.logspace(3, -3, 60), 40),
    "offset": (lambda: decaying(2000, 50) + 1e4, 5),
    "sorted": (lambda: np.sort(normal(4000, 30) ** 3, axis=0) + 100, 5),
    "one outlier": (lambda: np.vstack([np.full(20, 1e4), normal(2000, 20)]), 4),
    "one-hot": (lambda: np.eye(50)[np.random.default_rng(0).zipf(1.5, 5000) % 50], 20),
    "constant": (lambda: np.full((50, 4), 0.1), None),
    "two rows": (lambda: normal(2, 5), None),
    "one column": (lambda: normal(30, 1), None),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("case", HARD)
def test_promise(xp, dtype, solver, case):
    make, count = HARD[case]
    if solver == "gram" and case in ("tall", "offset", "sorted", "one outlier", "one-hot"):
        X = xp(make()[:400], dtype)
    else:
        X = xp(make(), dtype)
    assert_promise(anypca.fit(X, count, solver=solver), xp.numpy(X), xp)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("center", "scale"), [(True, True), (False, False), (False, True)])
def test_centring_and_scaling(xp, dtype, solver, center, scale):
    X = decaying(200, 30) * np.logspace(-2, 2, 30)
    X[:, 3] = 7.0
    X = xp(X, dtype)
    model = anypca.fit(X, 6, center=center, scale=scale, solver=solver)
    assert_promise(model, xp.numpy(X), xp, center=center, scale=scale)
    assert xp.numpy(model.scale)[3] == 1


@pytest.mark.sampled(2)
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("exponent", [-0.66, 0.5, 0.9])
def test_any_magnitude(xp, dtype, solver, exponent, scale):
    dtype = dtype if xp.has_float64 else "float32"
    X = xp(decaying(600, 120) * float(np.finfo(dtype).max) ** exponent, dtype)
    assert_promise(anypca.fit(X, 4, solver=solver, scale=scale), xp.numpy(X), xp, scale=scale)


@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers_and_libraries_agree_with_signs(xp, dtype, solver):
    X = decaying(120, 40, dtype)
    assert_same(anypca.fit(xp(X), 5, solver=solver), anypca.fit(X, 5), xp, tolerance(xp, dtype))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("fraction", [0.3, 0.9, 0.999])
def test_fraction_keeps_the_fewest_that_explain_more(xp, solver, fraction):
    X = decaying(300, 150)
    shares = np.cumsum(anypca.fit(X, solver="svd").explained_variance_ratio)
    model = anypca.fit(xp(X), fraction, solver=solver)
    assert model.n_components == np.searchsorted(shares, fraction, side="right") + 1


@pytest.mark.parametrize(
    ("shape", "count", "solver"),
    [((20_000, 50), 5, "covariance"), ((100, 20_000), 5, "gram"), ((3000, 3000), 5, "krylov")],
)
@pytest.mark.only("numpy")
def test_auto_chooses_by_shape(shape, count, solver):
    X = (normal(*shape) / np.arange(1, shape[1] + 1)).astype(np.float32)
    report = anypca.fit(X, count).report
    assert report.solver == solver
    assert f"{shape[0]} x {shape[1]}" in report.reason


def test_tall_data_is_read_once(xp, monkeypatch):
    monkeypatch.undo()  # It plans as for this size, where tensor cores would save nothing.
    assert anypca.fit(xp(decaying(20_000, 64), "float32"), 5).report.passes == 1


@pytest.mark.sampled(3)
@pytest.mark.parametrize("shape", [(40_000, 200), (3000, 900), (700, 12_000)])
@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.usefixtures("two_threads")
def test_blocked_and_threaded_sizes(xp, shape):
    X = xp(normal(*shape) / np.sqrt(np.arange(1, shape[1] + 1)) + 3, "float32")
    assert_promise(anypca.fit(X, 12), xp.numpy(X), xp)


@pytest.mark.parametrize("seed", range(8))
def test_krylov_resolves_each_step_of_a_steep_spectrum(xp, seed):
    X = xp(planted(4, 3, [1, 3e-7, 1e-13], seed))
    assert_promise(anypca.fit(X, 3, solver="krylov"), xp.numpy(X), xp)


@pytest.mark.only("strict-no-float64")
def test_a_model_leaves_a_device_without_float64(xp):
    X, other = decaying(30, 4, "float32"), open_library("strict")
    assert_promise(anypca.fit(xp(X), 2).to(other(X)), X, other)


def test_a_looser_tol_makes_fewer_passes(xp):
    X = xp(decaying(400, 300))
    loose, exact = (anypca.fit(X, 5, solver="krylov", tol=tol).report for tol in (0.1, None))
    assert loose.passes < exact.passes
    assert exact.residual < loose.residual <= 0.1


def test_randomized_improves_with_iterations_and_repeats_by_seed(xp):
    X, truth = xp(decaying(300, 200)), np.arange(1, 6) ** -1.4

    def error(**options):
        fitted = anypca.PCA(5, svd_solver="randomized", **options).fit(X)
        return np.abs(xp.numpy(fitted.explained_variance_) / truth - 1).max()

    assert error(iterated_power=7) < 1e-4 < error(iterated_power=0)
    assert error(iterated_power=0, n_oversamples=100) < error(iterated_power=0, n_oversamples=1)
    assert error(iterated_power=0, random_state=1) == error(iterated_power=0, random_state=1)
    assert error(iterated_power=0, random_state=1) != error(iterated_power=0, random_state=2)
