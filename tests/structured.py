"""Data with many equal terms. Its few distinct rows make the truth cheap at any length."""

import numpy as np


def one_hot(rng, d):
    return 0.7 * np.eye(d)


def binary(rng, d):
    return 0.3 * (rng.random((40, d)) < 0.3)


def counts(rng, d):
    return np.log1p(rng.poisson(2 / np.sqrt(np.arange(1, d + 1)), (60, d)))


def quantised(rng, d):
    return np.round(rng.normal(size=(50, 3)) @ rng.normal(size=(3, d)) * 4) / 25.5 + 0.1


def waves(rng, d):
    phases = np.arange(24)[:, None] * np.pi / 12 + np.arange(d)
    return np.sin(phases) + 0.3 * np.cos(2 * phases) + 1.1


def near_copies(rng, d):
    """Two groups of equal columns, whose contrast is a small second component."""
    strong, weak = np.array([[0, 0, 1, 1], [0, 1, 0, 1]])[:, :, None]
    small = 10 ** rng.uniform(-1.5, -0.5)
    return np.where(np.arange(d) % 2, 0.7 * strong + small * weak, 0.3 * strong - small * weak)


KINDS = (one_hot, binary, counts, quantised, waves, near_copies)
ORDERS = ("sorted", "periodic", "shuffled")


def repeated(kind, n, d, order, dtype, seed=0):
    """Return n rows, then the distinct rows among them and how often each occurs."""
    rng = np.random.default_rng(seed)
    distinct = kind(rng, d).astype(dtype)[: n // 2]
    picks = np.arange(n) % len(distinct)
    if order != "periodic":
        shares = 1 / np.arange(1, len(distinct) + 1)
        picks[len(distinct) :] = rng.choice(
            len(distinct), n - len(distinct), p=shares / sum(shares)
        )
        picks = np.sort(picks) if order == "sorted" else picks
    return distinct[picks], distinct, np.bincount(picks)
