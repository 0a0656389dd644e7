"""Compressed sparse rows, as SciPy and CuPy spell them."""

from typing import Any

from anypca._backends.types import Array


class SparseFormat:
    """A library's sparse matrices."""

    #: From this share of filled cells on, a cross product is faster from dense runs of rows.
    dense_product_fill = 0.025

    def parts(self, matrix: Any) -> tuple[Array, Array, Array]:
        """Return values, columns and row starts, without duplicates or a change to `matrix`."""
        matrix = matrix.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix.data, matrix.indices, matrix.indptr

    def matrix(self, values: Array, columns: Array, starts: Array, width: int) -> Any:
        raise TypeError("This array library has no sparse matrices; use SciPy, torch or CuPy ones.")

    def transpose(self, matrix: Any) -> Any:
        return matrix.T

    def dense(self, matrix: Any) -> Array:
        dense: Array = matrix.toarray()
        return dense
