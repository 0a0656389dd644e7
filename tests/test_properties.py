"""Random problems. They are fixed and few by default; `--examples N` draws N new ones."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_promise, one_of, planted
from structured import KINDS, ORDERS, repeated

import anypca

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

SPECTRA = {
    "flat": lambda r: np.ones(r),
    "slow": lambda r: np.linspace(1, 0.8, r),
    "power": lambda r: 1 / np.arange(1, r + 1),
    "steps": lambda r: 10.0 ** -(np.arange(r) // 5),
    "graded": lambda r: np.logspace(0, -13, r),
    "cliff": lambda r: np.where(np.arange(r) < 2, 1, 1e-4 * np.linspace(1, 0.5, r)),
    "low rank": lambda r: np.linspace(1, 0.5, max(1, r // 4)),
}


@pytest.fixture
def for_all(request):
    """Run a function on values drawn by its one argument, `draw`."""
    count = request.config.getoption("examples")

    def run(check):
        @hypothesis.settings(
            max_examples=count or 40,
            derandomize=not count,
            database=None,
            phases=[hypothesis.Phase.generate],  # Shrinking large problems takes many minutes.
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(st.data())
        def test(data):
            check(data.draw)

        test()

    return run


def pick(draw, *choices):
    return draw(st.sampled_from(choices))


def matrix(draw, xp):
    n, d = draw(st.integers(2, 150)) * pick(draw, 1, 1, 8), draw(st.integers(1, 150))
    dtype = pick(draw, "float32", "float64") if xp.has_float64 else "float32"
    seed = draw(st.integers(0, 1000))
    X = planted(n, d, SPECTRA[pick(draw, *SPECTRA)](min(n - 1, d)), seed)
    rng = np.random.default_rng(seed)
    X = X * 10 ** rng.uniform(-pick(draw, 0, 0, 4), 0, d) + pick(draw, 0, 1, 1e3, 1e6) * rng.random(
        d
    )
    X[:, rng.random(d) < pick(draw, 0, 0, 0.3)] = pick(draw, 0, 0.1)
    X = X * float(np.finfo(dtype).max) ** pick(draw, 0, 0, -0.6, 0.7)
    return X.astype(dtype, order=pick(draw, "C", "F"))


def test_every_source_and_solver_keeps_the_promise(xp, for_all):
    def check(draw):
        X = matrix(draw, xp)
        options = {"center": pick(draw, True, True, False), "scale": pick(draw, False, True)}
        count = draw(st.integers(1, min(X.shape)))
        sources = ["memory", "weights", "batches", "stack"] + ["sparse"] * bool(xp.convert_sparse)
        sources += ["gradient"] * xp.name.startswith("torch") + ["dask"] * (xp.name == "numpy")
        source, given = pick(draw, *sources), xp(X)
        solver = pick(draw, "auto", "covariance", "krylov", "svd", *["gram"] * (len(X) < 400))
        if source == "batches":
            cuts = sorted(draw(st.lists(st.integers(0, len(X)), max_size=5)))
            model = anypca.fit_batches(map(xp, np.split(X, cuts)), count, **options)
        elif source == "stack":
            stack = anypca.fit(xp([X] * pick(draw, 1, 12)), count, **options)
            model = one_of(stack, 0)
        elif source == "gradient":
            model = anypca.fit(given.requires_grad_(), count, **options)
        elif source == "dask":
            chunks = [-(-size // draw(st.integers(1, 3))) for size in X.shape]
            array = pytest.importorskip("dask.array").from_array(X, chunks)
            model = anypca.fit(array, count, **options)
        else:
            weights = 1 + np.arange(len(X)) % 3 if source == "weights" else None
            data = xp.convert_sparse(scipy.sparse.csr_array(X)) if source == "sparse" else given
            model = anypca.fit(data, count, solver=solver, sample_weight=weights, **options)
        assert_array_equal(xp.numpy(given), X)
        rows = np.repeat(X, weights, axis=0) if source == "weights" else X
        assert_promise(model, rows, xp, one_pass=source == "batches", **options)

    for_all(check)


def routed(draw, xp, X, count, **options):
    """Return the fit of `X` by a drawn route, and whether that has one pass only."""
    routes = ["auto", "covariance", "krylov", "stack", "batches", *["gram"] * (len(X) < 600)]
    route, seed = pick(draw, *routes), draw(st.integers(0, 1000))
    if route == "stack":
        stack = xp([X] * (12 if X.size < 20_000 else 1))
        return one_of(anypca.fit(stack, count, **options), 0), False
    sparse = xp.convert_sparse and pick(draw, False, True)
    convert = (lambda rows: xp.convert_sparse(scipy.sparse.csr_array(rows))) if sparse else xp
    if route == "batches":
        return anypca.fit_batches(map(convert, np.array_split(X, 3)), count, **options), True
    return anypca.fit(convert(X), count, solver=route, seed=seed, **options), False


def test_structured_data_keeps_the_promise(xp, for_all, request):
    longest = 400_000 if request.config.getoption("examples") else 40_000

    def check(draw):
        d, dtype = (
            pick(draw, 2, 5, 16, 100),
            pick(draw, *["float32", "float64"][: 1 + xp.has_float64]),
        )
        n = draw(st.integers(longest // 20, longest)) * 2 // d
        kind, order, seed = pick(draw, *KINDS), pick(draw, *ORDERS), draw(st.integers(0, 1000))
        X, distinct, repeats = repeated(kind, max(n, 2 * d), d, order, dtype, seed)
        options = {"center": pick(draw, True, True, False), "scale": pick(draw, False, True)}
        model, one_pass = routed(draw, xp, X, draw(st.integers(1, min(d, 12))), **options)
        assert_promise(model, distinct, xp, repeats=repeats, one_pass=one_pass, **options)

    for_all(check)


def test_near_ties_at_and_across_the_cut(xp, for_all):
    def check(draw):
        size, count = pick(draw, 64, 260), draw(st.integers(1, 14))
        above, tied = draw(st.integers(0, count)), pick(draw, 2, 5, 17, size)
        raised = np.arange(tied) < pick(draw, 1, 3, tied)
        ties = 1 + 10 ** pick(draw, -9, -6, -4, -3.5, -3, -2) * np.linspace(1, 0, tied) * raised
        values = [*np.linspace(3, 1.5, above), *ties, *pick(draw, 0.999, 0.5) / np.arange(1, size)]
        X = planted(size + 20, size, values[:size], draw(st.integers(0, 1000)))
        X = xp.numpy(xp(X, pick(draw, "float32", "float64")))
        model, one_pass = routed(draw, xp, X, count)
        assert_promise(model, X, xp, one_pass=one_pass)

    for_all(check)


@pytest.mark.sampled(2)
def test_junk_under_zero_weights(xp, for_all):
    def check(draw):
        X, rng = matrix(draw, xp), np.random.default_rng(draw(st.integers(0, 1000)))
        largest = np.finfo(X.dtype).max
        junk = rng.choice([np.nan, np.inf, -largest, 0, 1], (pick(draw, 1, 100), X.shape[1]))
        order = rng.permutation(len(X) + len(junk))
        rows, weights = np.vstack([X, junk]).astype(X.dtype)[order], order < len(X)
        scale, count = pick(draw, False, True), draw(st.integers(1, min(X.shape)))
        model, one_pass = routed(draw, xp, rows, count, sample_weight=weights, scale=scale)
        assert_promise(model, X, xp, scale=scale, one_pass=one_pass)

    for_all(check)


def test_shift_order_split_solver_and_library_change_nothing(xp, for_all):
    def check(draw):
        n, d, seed = draw(st.integers(6, 200)), draw(st.integers(5, 90)), draw(st.integers(0, 1000))
        X = np.round(planted(n, d, 0.6 ** np.arange(5), seed) * 1024)  # So that shifts are exact.
        moved = np.random.default_rng(seed).permutation(X) + draw(st.integers(-(10**6), 10**6))
        route = pick(draw, "covariance", "gram", "krylov", "svd", "batches")
        if route == "batches":
            model = anypca.fit_batches(map(xp, np.array_split(moved, draw(st.integers(1, 9)))), 4)
        else:
            model = anypca.fit(xp(moved), 4, solver=route)
        # Which entries tie for the sign depends on the precision, so it is the same on both sides.
        expected = anypca.fit(xp.numpy(xp(X)), 4, solver="svd")
        tol = 1e-7 if xp.has_float64 else 1e-3
        assert_allclose(xp.numpy(model.components), expected.components, atol=tol)
        assert_allclose(xp.numpy(model.explained_variance), expected.explained_variance, rtol=tol)

    for_all(check)
