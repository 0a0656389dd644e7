"""Test data, and the accuracy promise checked against a float64 SVD. It uses nothing of anypca."""

import dataclasses

import numpy as np

#: Singular values (relative, of the largest) and residuals (relative, of the largest).
PROMISE = {"float32": (5e-5, 1e-6, 1e-3, 1e-6), "float64": (1e-9, 1e-12, 1e-7, 1e-12)}
ONE_PASS_FLOOR = 1e-7
#: The floors on a device without float64: with the rows at hand, and in one pass.
NO_FLOAT64_FLOORS = (5e-6, 1e-3)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def planted(n, d, values, seed=0):
    """Return centred data with these standard deviations along random axes."""
    rank = len(values)
    scores = normal(n, rank, seed=seed)
    left = np.linalg.qr(scores - scores.mean(axis=0))[0]
    right = np.linalg.qr(normal(d, rank, seed=seed + 1))[0]
    return (left * values) @ right.T * np.sqrt(n - 1)


def decaying(n, d, dtype="float64", seed=0):
    """Return data like most real data: a power-law spectrum, and means beside it."""
    rank = min(n - 1, d)
    offsets = np.random.default_rng(seed).uniform(0, 2, d)
    return (planted(n, d, np.arange(1, rank + 1) ** -0.7, seed) + offsets).astype(dtype)


def standardised(X, center=True, scale=False, repeats=None):
    """Return rows with the scatter of `X`, each of whose rows stands for its count of `repeats`."""
    eps = np.finfo(X.dtype).eps if X.dtype.kind == "f" else 0.0
    grain, X = (eps if X.dtype == np.float16 else 3 * eps), np.asarray(X, np.float64)
    repeats = np.ones(len(X)) if repeats is None else repeats
    shares, centred = repeats / repeats.sum(), X - X[0]
    for _ in range(2):
        centred = centred - (centred.T * shares).sum(axis=1)
    if scale:
        unit = np.abs(centred).max(axis=0)
        squares = repeats @ (centred / np.where(unit > 0, unit, 1)) ** 2
        std, reach = unit * np.sqrt(squares / (repeats.sum() - 1)), grain * np.abs(shares @ X)
        varies = (std > reach) | (np.ptp(centred, axis=0) > 4 * reach)
        Z = np.where(varies, centred if center else X, 0 if center else shares @ X)
        return Z / np.where(varies, std, 1) * np.sqrt(repeats)[:, None]
    return (centred if center else X) * np.sqrt(repeats)[:, None]


def assert_promise(model, X, xp=None, *, center=True, scale=False, one_pass=False, repeats=None):
    """Check singular values, residuals, orthonormality, ratios and signs."""
    to_numpy = np.asarray if xp is None else xp.numpy
    stored = to_numpy(model.components)
    relative, floor, residual, residual_floor = PROMISE[stored.dtype.name]
    if one_pass:
        floor = max(floor, ONE_PASS_FLOOR)
    if xp is not None and not xp.has_float64 and xp.name != "jax":
        floor, residual_floor = NO_FLOAT64_FLOORS[one_pass], 1e-5
    Z, rows = standardised(np.asarray(X), center, scale, repeats), len(X)
    rows = rows if repeats is None else repeats.sum()
    unit = np.abs(Z).max() or 1.0
    Z, axes, count = Z / unit, stored.astype(np.float64), len(stored)
    every = np.linalg.svd(Z, compute_uv=False)
    truth = np.concatenate([every, np.zeros(count)])[:count]
    values = to_numpy(model.deviations).astype(np.float64) / unit * np.sqrt(rows - 1)
    slack = relative * truth + floor * every[0]
    assert np.all(np.abs(values - truth) <= slack), np.max(np.abs(values - truth) / slack)
    residuals = np.linalg.norm((axes @ Z.T) @ Z - axes * values[:, None] ** 2, axis=1)
    allowed = residual * truth**2 + residual_floor * every[0] ** 2
    assert np.all(residuals <= allowed), np.max(residuals / allowed)
    eps = np.finfo(stored.dtype).eps
    np.testing.assert_allclose(axes @ axes.T, np.eye(count), atol=(50 + 4 * count**0.5) * eps * 4)
    ratios = truth**2 / ((every**2).sum() or 1.0)
    np.testing.assert_allclose(
        to_numpy(model.explained_variance_ratio), ratios, rtol=8 * relative, atol=4 * floor
    )
    assert np.all(axes.max(axis=1, initial=0) >= 0.999 * -axes.min(axis=1, initial=0))


def assert_same(model, other, xp=None, tol=1e-8):
    """Check that a model of any library agrees with a NumPy one, signs included."""
    to_numpy = np.asarray if xp is None else xp.numpy
    assert model.n_samples == other.n_samples
    for name in ("components", "explained_variance", "mean", "scale", "noise_variance"):
        ours, theirs = to_numpy(getattr(model, name)), np.asarray(getattr(other, name))
        size = other.explained_variance[0] if name == "noise_variance" else np.abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=tol, atol=tol * size, err_msg=name)


def one_of(stack, index):
    """Return one model of a stack."""
    place = (*np.atleast_1d(index).tolist(), ...)
    arrays = {name: x[place] for name, x in vars(stack).items() if hasattr(x, "shape")}
    return dataclasses.replace(stack, **arrays)


def tolerance(xp, dtype="float64"):
    """Return how closely well-separated axes should agree."""
    return 1e-7 if xp.has_float64 and dtype == "float64" else 1e-3
