"""Batches from an iterable."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from anypca._backends import HOST, Backend, DType, backend_of
from anypca._data.base import Facts, Passes, Source, add
from anypca._data.faults import magnitudes
from anypca._data.inputs import (
    is_sharded,
    moved,
    open_input,
    refuse_non_matrix,
    refuse_other_width,
)
from anypca._data.memory import Resident, resident
from anypca._data.opened import Input, kept_names
from anypca._data.weights import checked_weights, is_labelled, places_of
from anypca._labels import Names
from anypca._layout import Layout


class Batch(NamedTuple):
    """Some rows of a stream, with their number, the index of the first, and their weights."""

    opened: Input
    number: int
    start: int
    weights: Any


@contextmanager
def naming_batch(number: int, start: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In batch {number}, which starts at row {start}: {error}") from None


def _unpacked(batch: Any, layout: Layout | None) -> tuple[Any, Any]:
    """Return the rows and weights of a dict, or x of the ``(x, label)`` of a DataLoader."""
    if isinstance(batch, Mapping):
        if not {"X"} <= batch.keys() <= {"X", "sample_weight"}:
            raise ValueError(
                f"A dict batch has the keys 'X' and 'sample_weight'; this has {list(batch)}."
            )
        return batch["X"], batch.get("sample_weight")
    if not (isinstance(batch, tuple | list) and batch and len(getattr(batch[0], "shape", ())) > 1):
        return batch, None
    shape = tuple(batch[0].shape)
    places = (layout or Layout()).places(len(shape))
    rows = tuple(size for axis, size in enumerate(shape) if axis not in places)
    if len(rows) > 1 and any(tuple(getattr(part, "shape", ())) == rows for part in batch[1:]):
        raise ValueError(
            f"Beside data of shape {shape}, an array of shape {rows} could be a padding mask or "
            "labels. With feature_axes given, pass ({'X': x, 'sample_weight': mask} for x, mask in "
            "batches) for a mask, or (x for x, labels in batches) for labels."
        )
    return batch[0], None


def open_batch(batch: Any, names: Names | None = None, layout: Layout | None = None) -> Input:
    """Open rows that are to be summed up. Sums carry no gradient."""
    if isinstance(batch, list | tuple):
        batch = open_input(batch, view=False).data
    if is_sharded(batch):
        raise ValueError("For batches that are DTensors, fit sum(map(anypca.Moments.of, batches)).")
    owner = backend_of(batch)
    if owner.is_traced(batch):
        raise ValueError("Batches cannot be summed inside a traced function; use anypca.fit there.")
    opened = open_input(
        owner.detach(batch) if owner.tracks_gradient(batch) else batch, names, layout=layout
    )
    refuse_non_matrix(opened.shape)
    return opened


def _length(batch: Any) -> int:
    return int(batch.shape[0]) if getattr(batch, "shape", ()) else len(batch)


def opened_batches(
    batches: Iterable[Any], weights: Any, layout: Layout | None, names: Names | None = None
) -> Iterator[Batch]:
    """Open the batches that have rows, all with the features of the first."""
    if isinstance(weights, Number):
        raise ValueError("For batches, sample_weight needs one weight for each row, not a number.")
    is_grid = len(getattr(weights, "shape", ())) > 1
    if hasattr(weights, "dims") and is_grid:
        raise ValueError("Give each batch its labelled weights: {'X': x, 'sample_weight': w}.")
    weights = weights.to_series() if hasattr(weights, "dims") else weights
    start = cut = 0
    unused = np.ones(len(weights), bool) if is_labelled(weights) else None
    for number, given in enumerate(batches):
        with naming_batch(number, start):
            rows, own = _unpacked(given, layout)
            if hasattr(rows, "__len__") and not isinstance(rows, Mapping) and not _length(rows):
                continue
            opened = open_batch(rows, names, layout)
            names, layout = names or opened.names, opened.layout or layout
            # Weights of several axes are cut along the first, as the batches must be.
            span = slice(cut, cut + (opened.rows if is_grid and opened.rows else opened).shape[0])
            if weights is not None and own is not None:
                raise ValueError("It has weights of its own, so leave out sample_weight=.")
        if unused is not None:
            own = _by_label(weights, opened.index, span, unused)
        elif weights is not None:
            own = weights[span]
        yield Batch(opened, number, start, own)
        start, cut = start + opened.shape[0], span.stop
    if weights is not None and _length(weights) != cut:
        raise ValueError(
            f"sample_weight has {_length(weights)} entries for {cut} rows; pass one each."
        )


def _by_label(weights: Any, index: Any, span: slice, unused: Any) -> Any:
    """Return a batch's part of a series of weights, and strike it from the `unused`."""
    places: Any = span
    if index is not None and not weights.index[span].equals(index):
        places = places_of(index, weights, "sample_weight")
    if not unused[places].all():
        raise ValueError(
            "sample_weight is matched with the rows by label, but a label comes in two batches. "
            "Give all rows distinct labels, or pass sample_weight.to_numpy() to go by position."
        )
    unused[places] = False
    return weights.iloc[places]


class BatchSource(Source):
    """An iterable that gives the same rows each time, in any order."""

    has_columns, fetches = False, 1

    def __init__(
        self, backend: Backend, batches: Iterable[Any], first: Input, weights: Any, progress: bool
    ) -> None:
        self.batches = partial(opened_batches, batches, weights, first.layout, first.names)
        grain, is_float32, weighted, parts = 0.0, True, False, []
        for opened, _, _, part in self.batches():
            refuse_other_width(opened.shape[1], first.shape[1])
            is_float32 &= opened.backend.gives_float32(opened.data.dtype)
            grain, weighted = np.maximum(grain, opened.grain), weighted or part is not None
            ones = np.broadcast_to(1.0, opened.shape[:1])
            parts.append(ones if part is None else _checked(HOST, opened, part))
        dtype: DType = backend.float_of(is_float32)
        names = kept_names(first.names, first.layout)
        facts = Facts(Passes(progress, 1), names, grain, layout=first.layout)
        weights_of_all = backend.from_numpy(np.concatenate(parts)) if weighted else None
        shape = (sum(map(len, parts)), first.shape[1])
        super().__init__(backend, shape, dtype, facts, weights_of_all)
        self.first_checksum: float | None = None

    def fold_pieces(self, work: Callable[[Resident], Any], axis: int) -> Any:
        backend, xp = self.backend, self.backend.xp
        total, checksum = None, 0.0
        with self.facts.passes.begin(self.shape[0]) as advance:
            for opened, _, start, part in self.batches():
                refuse_other_width(opened.shape[1], self.shape[1])
                weights, facts = _checked(backend, opened, part), self.facts.of_piece()
                piece = resident(backend, moved(opened, backend), facts, weights, (start, 0))
                total = add(total, work(piece))
                checksum += float(xp.sum(magnitudes(piece, gaps=True, weigh=True)))
                if advance:
                    advance(opened.shape[0])
        tolerance = 1e3 * backend.precision(backend.wide).eps * math.sqrt(self.shape[0])
        if self.first_checksum is None:
            self.first_checksum = checksum
        if not math.isclose(checksum, self.first_checksum, rel_tol=tolerance):
            raise ValueError(
                "This fit reads the batches several times, but they changed between passes. Turn "
                "off random augmentation, drop_last and (with weights) shuffling, or store the "
                "batches first."
            )
        return total


def _checked(backend: Backend, opened: Input, weights: Any) -> Any:
    return checked_weights(backend, opened.per_row(weights), opened.shape[0])
