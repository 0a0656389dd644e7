"""The other libraries, in each of their solver settings. Each call returns the variances."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

os.environ.setdefault("SCIPY_ARRAY_API", "1")  # scikit-learn's dispatch asks for it.

DEFAULT = "scikit-learn default"


class Peer(NamedTuple):
    module: str
    fit: Callable  #: takes the module, the data and the count
    #: The direct decomposition that it makes, to pass over it where that would take minutes.
    route: str = ""
    #: Peers of one ladder come by rising cost, so the first accurate one is the fastest.
    ladder: str = ""


def sklearn_fit(solver, **options):
    def fit(module, X, k):
        import sklearn

        with sklearn.config_context(
            array_api_dispatch=hasattr(X, "device") and not isinstance(X, np.ndarray)
        ):
            return (
                module.PCA(k, svd_solver=solver, random_state=0, **options)
                .fit(X)
                .explained_variance_
            )

    return fit


def faiss_fit(faiss, X, k):
    pca = faiss.PCAMatrix(X.shape[1], k)
    pca.max_points_per_d = len(X)
    pca.train(X)
    # Its eigenvalues are not divided by the rows in the Gram route, nor by n - 1 in the other.
    return faiss.vector_to_array(pca.eigenvalues)[:k] / (len(X) - 1)


def propack_fit(linalg, X, k):
    """PROPACK, on an operator that takes the mean out of each product."""
    mean = np.asarray(X.mean(axis=0, dtype=np.float64), X.dtype).ravel()
    centred = linalg.LinearOperator(
        X.shape,
        matvec=lambda v: X @ v - mean @ v,
        rmatvec=lambda u: X.T @ u - np.multiply.outer(mean, u.sum(axis=0)),
        dtype=X.dtype,
    )
    values = linalg.svds(centred, k, solver="propack", maxiter=max(10 * k, 300), rng=0)[1]
    return np.sort(values)[::-1] ** 2 / (X.shape[0] - 1)


def scanpy_fit(scanpy, X, k):
    adata = scanpy.AnnData(X)
    scanpy.pp.pca(adata, k)
    return adata.uns["pca"]["variance"]


def torch_pca_fit(solver):
    return lambda module, X, k: module.PCA(k, svd_solver=solver).fit(X).explained_variance_


def lowrank_fit(steps):
    def fit(torch, X, k):
        values = torch.pca_lowrank(X, min(k + 10, *X.shape[-2:]), niter=steps)[1]
        return values[..., :k] ** 2 / (X.shape[-2] - 1)

    return fit


def svd_fit(xp, X, k):
    values = xp.linalg.svd(X - X.mean(-2)[..., None, :], full_matrices=False)[1]
    return values[..., :k] ** 2 / (X.shape[-2] - 1)


def plain_fit(xp, X, k):
    """Centre, full product, full eigh: the algorithm of cuML."""
    Z = X - X.mean(-2)[..., None, :]
    values = xp.linalg.eigh(Z.swapaxes(-1, -2) @ Z)[0]
    return xp.flip(values, (-1,))[..., :k] / (X.shape[-2] - 1)


def joined_fit(xp, batches, k):
    return plain_fit(xp, xp.concatenate(batches), k)


def densified_fit(xp, X, k):
    return plain_fit(xp, X.toarray() if hasattr(X, "toarray") else X.to_dense(), k)


def incremental_fit(module, batches, k):
    pca = module.IncrementalPCA(k)
    for batch in batches:
        pca.partial_fit(batch)
    return pca.explained_variance_


SKLEARN = "sklearn.decomposition"
DISPATCHING = {
    "scikit-learn covariance_eigh": Peer(SKLEARN, sklearn_fit("covariance_eigh"), "covariance"),
    "scikit-learn full": Peer(SKLEARN, sklearn_fit("full"), "svd"),
    "scikit-learn randomized": Peer(
        SKLEARN, sklearn_fit("randomized", power_iteration_normalizer="QR")
    ),
}
NUMPY = {
    DEFAULT: Peer(SKLEARN, sklearn_fit("auto")),
    "scikit-learn arpack": Peer(SKLEARN, sklearn_fit("arpack")),
    **DISPATCHING,
    "intelex": Peer("sklearnex.decomposition", sklearn_fit("auto")),
    "intelex covariance_eigh": Peer(
        "sklearnex.decomposition", sklearn_fit("covariance_eigh"), "covariance"
    ),
    "faiss": Peer("faiss", faiss_fit, "smaller"),
    "PROPACK": Peer("scipy.sparse.linalg", propack_fit),
}
STEPS = (2, 4, 6, 8, 12, 16, 24, 32)
BATCHED = {
    "torch.linalg.svd": Peer("torch", svd_fit, "svd"),
    **{f"pca_lowrank, {n} steps": Peer("torch", lowrank_fit(n), ladder="steps") for n in STEPS},
}
TORCH = {
    "torch-pca covariance_eigh": Peer("torch_pca", torch_pca_fit("covariance_eigh"), "covariance"),
    "torch-pca full": Peer("torch_pca", torch_pca_fit("full"), "svd"),
    "torch-pca randomized": Peer("torch_pca", torch_pca_fit("randomized")),
    **BATCHED,
}


def entrants(library, kind):
    """Return the peers that take this kind of data in this library."""
    plain = {"plain eigh": Peer(library.partition("-")[0], plain_fit, "covariance")}
    if kind == "stream":
        joined = {"plain eigh": Peer(library.partition("-")[0], joined_fit, "covariance")}
        incremental = {DEFAULT: Peer(SKLEARN, incremental_fit)}
        return {"numpy": incremental, "torch": {}}.get(library, joined)
    if kind == "sparse":
        host = {name: NUMPY[name] for name in (DEFAULT, "scikit-learn covariance_eigh", "PROPACK")}
        host["scanpy"] = Peer("scanpy", scanpy_fit)
        densified = {"plain eigh": Peer(library.partition("-")[0], densified_fit, "covariance")}
        lowrank = {name: peer for name, peer in BATCHED.items() if peer.ladder}
        gpu = {"cupy": densified, "torch-cuda": densified | lowrank}
        return {"numpy": host, **gpu}.get(library, {})
    if kind == "stack":
        return {"torch": BATCHED, "torch-cuda": plain | BATCHED, "cupy": plain}.get(library, {})
    gpu = plain | DISPATCHING
    return {"numpy": NUMPY, "torch": TORCH, "torch-cuda": gpu | TORCH, "cupy": gpu}[library]


def operations(peer, shape):
    """Return a rough count for the peer's direct decomposition; 0 for an iteration."""
    (n, d), small = shape[-2:], min(shape[-2:])
    routes = {"svd": 6 * n * d * small + 20 * small**3, "covariance": n * d * d + 4 * d**3}
    return (routes | {"smaller": n * d * small + 40 * small**3}).get(peer.route, 0)


@functools.cache
def load(module):
    """Return a peer's module, or None after saying why it cannot be imported."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        print(f"skipped {module}: {error}")
        return None
