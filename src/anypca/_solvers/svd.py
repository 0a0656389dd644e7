"""The SVD solver: QR over the row blocks, then the SVD of the triangle. Nothing is squared."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from anypca._backends import Array, Backend
from anypca._options import Options
from anypca._solvers.cross_product import from_all
from anypca._solvers.orthogonal import shortened
from anypca._solvers.eigenpairs import Spectrum, Wanted
from anypca._data.base import Block, Walk
from anypca._centring.operator import Centred


@dataclass
class _Stacked:
    """Rows with the same singular values and axes as all the rows they stand for."""

    be: Backend
    parts: list[Array]

    def __add__(self, other: "_Stacked") -> "_Stacked":
        parts = self.parts + other.parts
        if sum(part.shape[0] for part in parts) > 2 * parts[0].shape[1]:
            parts = [self.be.triangle(self.be.xp.concat(parts))]
        return _Stacked(self.be, parts)


def solve(z: Centred, wanted: Wanted, options: Options) -> Spectrum:
    be, explicit = z.be, z.centring.explicit

    def visit(blocks: Iterable[Block]) -> _Stacked:
        parts = (_Stacked(be, [shortened(be, explicit(block))]) for block in blocks)
        return functools.reduce(operator.add, parts, _Stacked(be, []))

    stacked = z.source.fold(visit, Walk(z.dtype, z.source.shape[1] ** 2, dense=True))
    values, axes = be.svd(be.xp.concat(stacked.parts))
    return from_all(z, values * values, axes, wanted)
