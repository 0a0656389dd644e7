"""AnnData, in memory or backed, and the sparse matrices that it keeps in files."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import scipy.sparse

from anypca._backends import HOST
from anypca._data.frames import index_labels
from anypca._data.opened import Input, picked
from anypca._data.views import View, as_slice
from anypca._labels import Names, column_order

#: Stored cells that are read at once from a file of compressed columns.
_CELLS_AT_ONCE = 2**22


class SparseFile(View):
    """A `CSRDataset` or a `CSCDataset`."""

    def __init__(self, stored: Any) -> None:
        self.stored, self.shape, self.dtype = stored, tuple(stored.shape), stored.dtype
        self.nonzeros = stored.group["data"].shape[0]

    def block(self, rows: range, columns: range) -> Any:
        if self.stored.format == "csr":
            block = self.stored[as_slice(rows)]
            return block if len(columns) == self.shape[1] else block[:, as_slice(columns)]
        # Asked for rows, the reader would load the whole file.
        step = max(1, _CELLS_AT_ONCE * self.shape[1] // (self.nonzeros or 1))
        spans = (as_slice(columns[at : at + step]) for at in range(0, len(columns), step))
        return scipy.sparse.hstack([self.stored[:, span][as_slice(rows)] for span in spans], "csr")


def open_stored(stored: Any) -> Input:
    return Input(SparseFile(stored), "store", HOST, HOST, stored.dtype)


def open_annotated(
    adata: Any, wanted: Names | None, others: bool, open_array: Callable[[Any], Input]
) -> Input:
    """Open ``adata.X``, with the variables `wanted` in their order."""
    X = adata.X
    if X is None:
        raise ValueError("This AnnData has no X. Pass one of its layers, or an entry of obsm.")
    opened = open_array(X)
    names = index_labels(adata.var_names) if adata.var_names.is_unique else None
    if wanted is not None and tuple(adata.var_names) != wanted:
        if names is None:
            raise ValueError("The var_names repeat; call var_names_make_unique() to match them.")
        opened = picked(opened, column_order(names, wanted, others, "var_names"))
    return replace(opened, names=wanted or names, index=adata.obs_names)
