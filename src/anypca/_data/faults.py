"""The slow, careful pass, which finds bad cells and extreme magnitudes."""

from typing import Any

from anypca._backends import Array, Backend, backend_of
from anypca._data.base import Block, Source, Walk
from anypca._data.cells import cast, mapped
from anypca._labels import Names, listing

#: Under this spread, the float32 numbers that CuPy takes for 0 would matter to the promise.
_LEAST_SPREAD = 1e-33
_EMPTY_WAY_OUT = "Drop each empty column, or leave it out with a feature_weight of 0."


class BadCell(ValueError):
    """A cell is infinite, or missing where that is not allowed."""


def column_label(names: Names | None, index: int) -> str:
    return str(index) if names is None else repr(names[index])


def refuse_bad_cells(
    backend: Backend, data: Any, gaps: bool, first_row: int = 0, names: Names | None = None
) -> None:
    """Raise for the first cell that is infinite, or NaN where `gaps` are not allowed."""
    xp, flag = backend.xp, backend.xp.float32
    problems = [
        (xp.isinf, "infinity (inf)", "Replace it with a finite value or NaN, or drop the row.")
    ]
    if not gaps:
        way_out = "Drop or fill it, or fit with missing='mean' or missing='em'."
        problems.append((xp.isnan, "NaN (a missing or masked cell)", way_out))
    data = cast(backend, data, backend.working_dtype(data.dtype))
    data = data if data.ndim == 2 else xp.reshape(data, (-1, data.shape[-1]))
    for test, what, way_out in problems:
        bad = cast(backend, mapped(data, test), flag)
        bad_rows = bad @ backend.full((data.shape[1],), 1.0, flag)
        if bool(xp.any(bad_rows > 0)):
            row = int(xp.nonzero(bad_rows)[0][0])
            column = int(xp.argmax(backend.cast(backend.arange(data.shape[0]) == row, flag) @ bad))
            if test is xp.isnan and data.shape[0] > 1:
                nan_counts = backend.full((data.shape[0],), 1.0, flag) @ bad
                way_out += f" {_EMPTY_WAY_OUT}" * (int(nan_counts[column]) == data.shape[0])
            raise BadCell(
                f"Input contains {what} at row {first_row + row}, "
                f"column {column_label(names, column)}. {way_out}"
            )


def refuse_empty_columns(backend: Backend, empty: Array, names: Names | None) -> None:
    if bool(backend.xp.any(empty)):
        indices = backend.to_numpy(backend.xp.nonzero(empty)[-1])
        labels = listing(column_label(names, int(index)) for index in indices)
        raise BadCell(f"Every value is missing (NaN) in column {labels}. {_EMPTY_WAY_OUT}")


def refuse_subnormal(std: Array, each_column: bool) -> None:
    xp = backend_of(std).xp
    spread = std if each_column else xp.max(std, axis=-1)
    if bool(xp.any((spread > 0) & (spread < _LEAST_SPREAD))):
        raise ValueError(
            f"The data varies by less than {_LEAST_SPREAD}, and CuPy takes float32 numbers under "
            "1.2e-38 for 0. Multiply it or convert it to float64 before it goes to the GPU."
        )


def magnitudes(source: Source, gaps: bool, weigh: bool = False) -> Array:
    """Return each column's sum of absolute values, or raise for a bad cell."""
    backend, xp = source.backend, source.backend.xp

    def terms(block: Block) -> tuple[Array]:
        sizes = mapped(cast(backend, block.data, backend.wide), xp.abs)
        ones = (block if weigh else block._replace(weights=None)).row_weights(backend, backend.wide)
        sums = ones @ sizes
        if not source.traced:
            if backend.all(xp.isfinite(sums)):
                return (sums,)
            refuse_bad_cells(backend, block.data, gaps, block.rows.start, source.facts.names)
        return (ones @ mapped(sizes, backend.without_nan),)

    return source.sum(terms, Walk(backend.wide))[0]


def power_of_two(backend: Backend, size: Array, max_exponent: int) -> Array:
    """Return a power of two near each size, and 1 for a size of 0."""
    xp = backend.xp
    exponent = xp.round(xp.log2(xp.where(size > 0, size, 1.0)))
    exponent = xp.where(exponent > max_exponent, float(max_exponent), exponent)
    return 2.0 ** xp.where(exponent < -max_exponent, float(-max_exponent), exponent)
