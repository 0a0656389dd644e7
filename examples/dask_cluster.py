"""Fit a Dask array on a local cluster of worker processes, and project it lazily."""

import dask.array as da
import numpy as np
from dask.distributed import Client

import anypca

if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        noise = da.random.default_rng(0).normal(size=(400_000, 50), chunks=(50_000, 50))
        X = 1e6 + noise / np.arange(1, 51)

        model = anypca.fit(X, 3, progress=True)
        print(model.summary())
        print("Passes over the data:", model.report.passes)
        print("Variance of the scores:", model.transform(X).var(axis=0, ddof=1).compute())
