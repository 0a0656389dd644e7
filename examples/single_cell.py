"""Fill an AnnData as scanpy.pp.pca does, and compare with that. It needs scanpy."""

import anndata
import numpy as np
import scanpy
import scipy.sparse

import anypca

rng = np.random.default_rng(0)
rates = rng.lognormal(-2, 1, (12, 500))[rng.integers(12, size=3000)]
adata = anndata.AnnData(scipy.sparse.csr_matrix(np.log1p(rng.poisson(rates), dtype=np.float32)))
theirs = scanpy.pp.pca(adata, n_comps=10, copy=True)

model = anypca.fit(adata, 10)  # The same for anndata.read_h5ad(path, backed="r").
adata.obsm["X_pca"] = model.transform(adata)
adata.varm["PCs"] = model.components.T
adata.uns["pca"] = {
    "variance": model.explained_variance,
    "variance_ratio": model.explained_variance_ratio,
}

signs = np.sign((adata.varm["PCs"] * theirs.varm["PCs"]).sum(axis=0))
agrees = np.allclose(adata.obsm["X_pca"] * signs, theirs.obsm["X_pca"], atol=1e-2)
print(f"Agrees with scanpy, up to signs: {agrees}")
