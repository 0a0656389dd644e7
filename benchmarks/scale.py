"""Time files larger than a memory cap, ten times the rows, and Dask beside its peers. Unix only."""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
from timing import HOST, best, readable, show, show_header
from workloads import dense, true_variances

import anypca

WIDTH, COUNT, PART = 512, 32, 50_000


def opened(path):
    return np.load(path, mmap_mode="r") if path.suffix == ".npy" else h5py.File(path)["X"]


def measured(X):
    return best(lambda: anypca.fit(X, COUNT)), HOST.peak_bytes(lambda: anypca.fit(X, COUNT))


def under_cap(path, cap):
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    return measured(opened(path))


def write(path, rows):
    shape, part = (rows, WIDTH), dense(PART, WIDTH)
    if path.suffix == ".npy":
        X = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    else:
        X = h5py.File(path, "w").create_dataset("X", shape, np.float32)
    for start in range(0, rows, PART):
        X[start : start + PART] = part


def files(cap):
    show_header("source", "rows", "size / cap", "time", "of in-memory speed", "peak MB")
    most = -(-4 * cap // (4 * WIDTH * 10 * PART)) * 10 * PART
    for rows in (most // 10, most):
        in_memory = measured(np.tile(dense(PART, WIDTH), (rows // PART, 1)))[0]
        for kind, suffix in (("memory map", ".npy"), ("HDF5", ".h5")):
            spawn = multiprocessing.get_context("spawn")
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as child:
                path = Path(folder, f"data{suffix}")
                write(path, rows)
                seconds, peak = child.submit(under_cap, path, cap).result()
                sizes = (f"{rows:,}", f"{path.stat().st_size / cap:.1f}")
            show(kind, *sizes, readable(seconds), f"{in_memory / seconds:.0%}", peak // 2**20)


def cluster():
    import dask.array as da
    from dask.distributed import Client, wait
    from dask_ml.decomposition import PCA

    def theirs(solver):
        return lambda X: PCA(COUNT, svd_solver=solver, random_state=0).fit(X).explained_variance_

    def tsqr(X):
        return da.linalg.svd(X - X.mean(axis=0))[1].compute()[:COUNT] ** 2 / (len(X) - 1)

    entrants = {
        "anypca": lambda X: anypca.fit(X, COUNT).explained_variance,
        "dask-ml full": theirs("full"),
        "dask-ml randomized": theirs("randomized"),
        "dask.array.linalg.svd": tsqr,
    }
    values = dense(400_000, 256)
    truth = true_variances(values, COUNT)
    show_header("400,000 x 256 in 16 chunks, 2 worker processes", "time", "error")
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        X = da.from_array(values, (25_000, -1)).persist()
        wait(X)
        for name, fit in entrants.items():
            seconds = best(lambda fit=fit: fit(X), least=2)
            show(name, readable(seconds), f"{np.max(np.abs(fit(X) / truth - 1)):.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=int, default=700, help="MB of memory for a fit of a file")
    files(parser.parse_args().cap * 2**20)
    print()
    cluster()
