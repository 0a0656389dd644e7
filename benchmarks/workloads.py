"""The problems that are timed, and their true variances."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
import threadpoolctl


def in_parts(make, rows, step, rng):
    """Make runs of rows on all cores, each from a generator of its own."""
    spans = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(make, spans, rng.spawn(len(spans))))


def dense(n, d, dtype="float32", decay=0.5, noise=0.05, seed=0):
    """Up to 300 directions of standard deviation j**-decay, white noise and means in [0, 2]."""
    rng, rank = np.random.default_rng(seed), min(300, n, d)
    axes = np.linalg.qr(rng.standard_normal((d, rank)))[0].T
    axes = (axes * np.arange(1.0, rank + 1)[:, None] ** -decay).astype(np.float32)
    X, means = np.empty((n, d), np.float32), rng.uniform(0, 2, d).astype(np.float32)

    def fill(span, rng):
        rows = rng.standard_normal(dtype=np.float32, out=X[span])
        rows *= noise
        rows += rng.standard_normal((len(rows), rank), np.float32) @ axes + means

    with threadpoolctl.threadpool_limits(1):
        in_parts(fill, n, max(64, 2**22 // d), rng)
    return X.astype(dtype, copy=False)


def counts(n, d, fill=0.03, kinds=40, seed=0):
    """Return log1p of Poisson counts, whose rates come from a few `kinds` of row."""
    rng = np.random.default_rng(seed)
    rates = rng.lognormal(0, 1, d) * rng.lognormal(0, 0.7, (kinds, d))
    rates *= 1.1 * fill / rates.mean()
    kind = rng.integers(kinds, size=n)

    def rows(span, rng):
        return scipy.sparse.csr_array(np.log1p(rng.poisson(rates[kind[span]]), dtype=np.float32))

    return scipy.sparse.vstack(in_parts(rows, n, 1000, rng), format="csr")


def secom(folder):
    X = np.loadtxt(folder / "secom.data")
    return np.where(np.isnan(X), np.nanmean(X, axis=0), X)


def mnist(folder):
    return np.loadtxt(folder / "mnist_5k.csv.gz", np.float32, delimiter=",", usecols=range(784))


def cells(folder):
    matrix = scipy.io.mmread(folder / "chr21_counts.mtx.gz", spmatrix=False)
    return matrix.T.tocsr().astype(np.float32)


class Workload(NamedTuple):
    make: Callable  #: takes the factor on the number of rows
    count: int
    kind: str = "dense"


WORKLOADS = {
    "tiny": Workload(lambda m: dense(150 * m, 4, "float64"), 2),
    "table": Workload(lambda m: dense(1567 * m, 590, "float64"), 20),
    "tall": Workload(lambda m: dense(1_000_000 * m, 100), 10),
    "images": Workload(lambda m: dense(70_000 * m, 784), 50),
    "embeddings": Workload(lambda m: dense(50_000 * m, 1536), 256),
    "square": Workload(lambda m: dense(8000 * m, 4096), 50),
    "wide": Workload(lambda m: dense(500 * m, 50_000), 20),
    "step": Workload(lambda m: dense(256 * m, 768), 32),
    "stack": Workload(lambda m: dense(256 * 196 * m, 64).reshape(-1, 196, 64), 3, "stack"),
    "sparse": Workload(lambda m: counts(30_000 * min(m, 3), 10_000), 30, "sparse"),
    "single-cell": Workload(lambda m: counts(40_000 * min(m, 3), 2000, 0.1, 12), 50, "sparse"),
    "stream": Workload(lambda m: dense(40_000 * m, 512), 32, "stream"),
}
SYNTHETIC = tuple(WORKLOADS)
if "ANYPCA_DATA" in os.environ:
    FOLDER = Path(os.environ["ANYPCA_DATA"])
    WORKLOADS |= {
        "mnist": Workload(lambda m: mnist(FOLDER), 50),
        "secom": Workload(lambda m: secom(FOLDER), 20),
        "10x": Workload(lambda m: cells(FOLDER), 20, "sparse"),
    }


def true_variances(X, count, device=None):
    """Return the leading variances in float64, of each matrix if `X` is a stack.

    A `device` with float64 products does the work for data too large for the host's.
    """
    n, d = X.shape[-2:]
    if scipy.sparse.issparse(X) and device is None:
        X = X.astype(np.float64)
        mean = X.mean(axis=0)
        scatter = scipy.sparse.linalg.LinearOperator(
            (d, d), lambda v: X.T @ (X @ v) - n * mean * (mean @ v)
        )
        return np.sort(scipy.sparse.linalg.eigsh(scatter, count, tol=1e-8)[0])[::-1] / (n - 1)
    Z = X.astype(np.float64) if device is None else device.put_float64(X)
    Z -= Z.mean(-2)[..., None, :]
    product = Z.mT @ Z if n >= d else Z @ Z.mT
    if device is None or X.ndim > 2:
        values = np.linalg.eigvalsh(product if device is None else device.get(product))
    else:
        values = device.get(device.xp.linalg.eigvalsh(product))
    return values[..., ::-1][..., :count] / (n - 1)
