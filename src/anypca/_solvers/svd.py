"""The SVD solver: QR over the row blocks, then the SVD of the triangle. Nothing is squared."""

from collections.abc import Iterable
from dataclasses import dataclass

from anypca._backends import Array, Backend
from anypca._data.base import Block, Walk
from anypca._solvers.eigenpairs import Eigenpairs, Task, from_all
from anypca._solvers.orthogonal import shortened


@dataclass
class _Stacked:
    """Rows with the same singular values and axes as all the rows they stand for."""

    backend: Backend
    parts: list[Array]

    def __add__(self, other: "_Stacked") -> "_Stacked":
        parts = self.parts + other.parts
        if len(parts) > 1 and sum(part.shape[-2] for part in parts) > 2 * parts[0].shape[-1]:
            parts = [self.backend.qr(self.backend.xp.concat(parts, axis=-2), triangle=True)]
        return _Stacked(self.backend, parts)


def solve(task: Task) -> Eigenpairs:
    centred, backend, explicit = task.centred, task.centred.backend, task.centred.blocks.explicit

    def visit(blocks: Iterable[Block]) -> _Stacked:
        stacked = _Stacked(backend, [])
        for block in blocks:
            stacked = stacked + _Stacked(
                backend, [shortened(backend, centred.finite(explicit(block)))]
            )
        return stacked

    walk = Walk(centred.dtype, centred.source.shape[1] ** 2, dense=True)
    values, axes = backend.svd(backend.xp.concat(centred.source.fold(visit, walk).parts, axis=-2))
    return from_all(task, values * values, axes)
