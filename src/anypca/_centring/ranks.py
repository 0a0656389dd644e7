"""Merges the statistics of all ranks in three collectives, each of one size on every rank."""

import functools
import operator
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from anypca._backends import HOST, Backend, HostArray, backend_at, torch_ranks
from anypca._centring.statistics import VECTORS, Statistics
from anypca._data.weights import Count
from anypca._ledger import beside, on


class Ranks:
    """A process group of torch, which arrays of any library can cross."""

    def __init__(self, group: Any) -> None:
        self.group, self.link = group, backend_at(torch_ranks.device_for(group))

    def gathered(self, values: Any) -> HostArray:
        sent: Any = self.link.from_numpy(np.asarray(values, np.float64))
        return self.link.to_numpy(torch_ranks.gathered(sent, self.group))

    def agreed(self, features: Any, *flags: float) -> HostArray:
        """Return each rank's `flags`, or raise on all of them if their `features` differ."""
        every = self.gathered([zlib.crc32(repr(features).encode()), *flags])
        if len(others := np.flatnonzero(every[:, 0] != every[0, 0])):
            raise ValueError(
                f"The moments of rank {others[0]} have other features than those of rank 0. Give "
                "all ranks the same columns; one without rows passes data of shape (0, d)."
            )
        return every[:, 1:]

    def merged(
        self, own: Statistics | None, heads: HostArray, grain: HostArray, backend: Backend
    ) -> tuple[Statistics | None, HostArray]:
        """Return the statistics of all ranks and their coarsest grain, given their `head`s."""
        width = len(grain)
        vectors = [on(HOST, getattr(own, name, None)) for name in VECTORS]
        every = self.gathered([grain, *(np.zeros(width) if x is None else x for x in vectors)])
        parts = [
            Statistics(
                Count(int(head[0]), float(head[1]), float(head[2])),
                **{
                    name: x for name, x, has in zip(VECTORS, rows[1:], head[3:], strict=True) if has
                },
            )
            for head, rows in zip(heads, every, strict=True)
            if head[1]
        ]
        grain = every[:, 0].max(axis=0)
        if not parts:
            return None, grain
        total: Statistics = functools.reduce(operator.add, parts)
        sums: Any = self.link.full(
            (1 if total.present is None else 3, width, width), 0, self.link.wide
        )
        for index, matrix in enumerate(_about(own, total) if own and own.count.weight else ()):
            sums[index] = on(self.link, matrix)
        sums = torch_ranks.summed(sums, self.group)
        links = (sums[1], sums[2]) if len(sums) > 1 else None
        return replace(total, scatter=sums[0], links=links).placed(backend), grain


@contextmanager
def failing_together(groups: list[Any]) -> Iterator[None]:
    """Raise on all ranks if one refuses its rows, so that none is left waiting for it."""
    error = None
    try:
        yield
    except ValueError as own:
        error = ValueError(f"Among the rows of this rank: {own}")
    for group in groups:
        if Ranks(group).gathered([error is not None]).any() and error is None:
            error = ValueError("Another rank has refused its rows; its error names the cause.")
    if error is not None:
        raise error


def head(own: Statistics | None) -> list[float]:
    """Return a rank's count, and which of the vectors it has."""
    count = own.count if own else Count(0, 0.0)
    return [*count, *(getattr(own, name, None) is not None for name in VECTORS)]


def _about(own: Statistics, total: Statistics) -> tuple[Any, ...]:
    """Return a rank's part of the matrices of the `total`: its own, about the mean of all."""
    if total.unit is not None:
        own = own.in_units(beside(own.origin, total.unit))
    origin, offset = (beside(own.origin, x) for x in (total.origin, total.offset))
    step = (own.origin - origin) + (own.offset - offset)
    return own.moved(step)[: 1 if total.present is None else 3]
