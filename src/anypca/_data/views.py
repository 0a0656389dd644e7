"""Matrices whose blocks are made when they are read, so that the whole is never copied."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from anypca._backends import Backend, DType, HostArray


class View:
    """Takes the slices that a source asks of a matrix."""

    ndim = 2
    shape: tuple[int, int]
    dtype: DType
    #: The rows and columns that a file stores together, and its stored cells if it is sparse.
    chunks: tuple[int, int] | None = None
    nonzeros: int | None = None

    def __getitem__(self, index: Any) -> Any:
        parts = [part for part in (index if type(index) is tuple else (index,)) if part is not ...]
        rows, columns = (*parts, slice(None), slice(None))[:2]
        return self.block(range(self.shape[0])[rows], range(self.shape[1])[columns])

    def block(self, rows: range, columns: range) -> Any:
        raise NotImplementedError


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop, span.step)


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """Cut a run of flat indices into the fewest boxes."""
    if len(shape) < 2:
        yield (slice(start, stop),)[: len(shape)]
        return
    inner = math.prod(shape[1:])
    while start < stop:
        first, within = divmod(start, inner)
        if within or stop - start < inner:
            end = min(stop - first * inner, inner)
            yield from ((slice(first, first + 1), *box) for box in _boxes(shape[1:], within, end))
            start = first * inner + end
        else:
            yield slice(first, stop // inner), *(slice(0, size) for size in shape[1:])
            start = stop // inner * inner


class Folded(View):
    """An array or a file of any number of axes, with some taken as columns and the rest as rows."""

    def __init__(self, backend: Backend, data: Any, axes: tuple[int, ...], is_stored: bool) -> None:
        self.backend, self.data, self.dtype, self.is_stored = backend, data, data.dtype, is_stored
        self.sides = (tuple(axis for axis in range(data.ndim) if axis not in axes), axes)
        self.shapes = [tuple(data.shape[axis] for axis in side) for side in self.sides]
        self.shape = (math.prod(self.shapes[0]), math.prod(self.shapes[1]))
        if is_stored and data.chunks and self.sides[0]:
            pairs = zip(self.sides, self.shapes, strict=True)
            high, wide = (data.chunks[side[0]] * math.prod(shape[1:]) for side, shape in pairs)
            self.chunks = (high, wide)

    def block(self, rows: range, columns: range) -> Any:
        xp = self.backend.xp
        if not (rows and columns):
            return self.backend.full((len(rows), len(columns)), 0, self.dtype)
        if rows.step > 1 and len(rows) > 1:
            return self._sample(rows)[:, as_slice(columns)]
        # Copies run along the axis that is last in memory.
        flipped = self.data.ndim - 1 in self.sides[0]
        outer, inner = (
            list(_boxes(shape, span[0], span[-1] + 1))
            for shape, span in list(zip(self.shapes, (rows, columns), strict=True))[
                :: -1 if flipped else 1
            ]
        )
        order = self.sides[flipped] + self.sides[not flipped]

        def matrix(first: tuple[slice, ...], second: tuple[slice, ...]) -> Any:
            index = dict(zip(order, first + second, strict=True))
            box = xp.permute_dims(self.data[tuple(map(index.get, range(len(order))))], order)
            return xp.reshape(box, (math.prod(box.shape[: len(first)]), -1))

        def joined(parts: list[Any], axis: int) -> Any:
            return parts[0] if len(parts) == 1 else xp.concat(parts, axis=axis)

        whole = joined([joined([matrix(a, b) for b in inner], 1) for a in outer], 0)
        return whole.T if flipped else whole

    def _sample(self, rows: range) -> Any:
        xp, (row_axes, axes) = self.backend.xp, self.sides
        if self.is_stored:
            return xp.concat([self[row : row + 1] for row in rows])
        # Every axis gets an index array, so that the result has their common shape.
        places = np.unravel_index(np.asarray(rows)[:, None], self.shapes[0])
        places += np.unravel_index(np.arange(self.shape[1])[None, :], self.shapes[1])
        index = dict(zip(row_axes + axes, map(self.backend.from_numpy, places), strict=True))
        return self.data[tuple(map(index.get, range(self.data.ndim)))]


class Picked(View):
    """Some columns of a matrix, in any order."""

    def __init__(self, backend: Backend, data: Any, columns: HostArray) -> None:
        self.backend, self.data, self.columns = backend, data, columns
        self.shape, self.dtype = (data.shape[0], len(columns)), data.dtype
        self.nonzeros = getattr(data, "nonzeros", None)
        if chunks := getattr(data, "chunks", None):
            self.chunks = (chunks[0], 1)

    def block(self, rows: range, columns: range) -> Any:
        backend, wanted = self.backend, self.columns[as_slice(columns)]
        span = slice(int(wanted.min()), int(wanted.max()) + 1)
        places = backend.from_numpy(wanted - span.start)
        # The columns between those wanted are read too, a bounded number of them at a time.
        width = span.stop - span.start if self.nonzeros is None else self.nonzeros / self.shape[0]
        step = max(1, int(backend.block_budget / (8 * width + 1)))
        runs = (rows[at : at + step] for at in range(0, max(1, len(rows)), step))
        parts = [self.data[as_slice(run), span][:, places] for run in runs]
        if len(parts) == 1:
            return parts[0]
        return backend.xp.concat(parts) if self.nonzeros is None else scipy.sparse.vstack(parts)
