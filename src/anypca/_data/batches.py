"""Batches from an iterable."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from anypca._backends import Backend, DType, is_a
from anypca._data.base import Facts, Passes, Source, add
from anypca._data.faults import magnitudes
from anypca._data.inputs import Input, moved, open_input, refuse_non_matrix
from anypca._data.memory import Resident, resident
from anypca._data.weights import checked_weights, is_labelled, on_host, places_of
from anypca._labels import Names


def without_label(batch: Any) -> Any:
    """Return x of the ``(x, label)`` or ``[x]`` that a DataLoader yields."""
    paired = isinstance(batch, tuple | list) and batch and len(getattr(batch[0], "shape", ())) >= 2
    return batch[0] if paired else batch


def open_batch(batch: Any, names: Names | None = None) -> Input:
    """Open rows that are to be summed up. Sums carry no gradient."""
    opened = open_input(batch, names, view=False)
    if opened.kind == "array" and opened.backend.is_traced(opened.data):
        raise ValueError("Batches cannot be summed inside a traced function; use anypca.fit there.")
    if opened.backend.name == "numpy" or isinstance(batch, Input):
        return opened
    return open_input(opened.backend.detach(batch))


def refuse_other_width(width: int, expected: int) -> None:
    if width != expected:
        raise ValueError(
            f"X has {width} features, but PCA is expecting {expected} features as input. "
            "Pass the same columns as before."
        )


def length_of(batch: Any) -> int:
    return int(batch.shape[0]) if getattr(batch, "shape", ()) else len(batch)


def weighted_batches(batches: Iterable[Any], weights: Any) -> Iterator[tuple[Any, int, Any]]:
    """Yield each batch with the index of its first row and its slice of all the `weights`."""
    start, unused = 0, np.ones(len(weights), bool) if is_labelled(weights) else None
    for labelled in batches:
        batch = without_label(labelled)
        stop = start + length_of(batch)
        if stop > start and unused is not None:
            yield batch, start, _by_label(weights, batch, slice(start, stop), unused)
        elif stop > start:
            yield batch, start, None if weights is None else weights[start:stop]
        start = stop
    if weights is not None and length_of(weights) != start:
        raise ValueError(
            f"sample_weight has {length_of(weights)} entries for {start} rows; pass one each."
        )


def _by_label(weights: Any, batch: Any, span: slice, unused: Any) -> Any:
    """Return a batch's part of a series of weights, and strike it from the `unused`."""
    places: Any = span
    if is_a(batch, "pandas", "DataFrame") and not weights.index[span].equals(batch.index):
        places = places_of(batch.index, weights, "sample_weight")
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
        self.batches, grain = batches, 0.0
        rows, is_float32, labelled, parts = 0, True, is_labelled(weights), []
        for batch, _, part in weighted_batches(batches, weights if labelled else None):
            opened, rows = open_batch(batch, first.names), rows + length_of(batch)
            is_float32 &= opened.backend.gives_float32(opened.data.dtype)
            if opened.shape[1:] == first.shape[1:]:
                grain = np.maximum(grain, opened.grain)
            parts.append(part)
        weights = np.concatenate(list(map(on_host, parts))) if labelled else weights
        dtype: DType = backend.xp.float32 if is_float32 else backend.wide
        facts, weights = (
            Facts(Passes(progress, 1), first.names, grain),
            checked_weights(backend, weights, rows),
        )
        super().__init__(backend, (rows, first.data.shape[1]), dtype, facts, weights)
        #: That of each pass so far.
        self.checksums: list[float] = []

    def fold_pieces(self, work: Callable[[Resident], Any], axis: int) -> Any:
        backend, xp = self.backend, self.backend.xp
        total, checksum = None, 0.0
        with self.facts.passes.begin(self.shape[0]) as advance:
            for batch, start, weights in weighted_batches(self.batches, self.weights):
                opened = open_batch(batch, self.facts.names)
                refuse_non_matrix(opened.data.shape)
                rows, width = opened.data.shape
                refuse_other_width(width, self.shape[1])
                piece = resident(
                    backend, moved(opened, backend), self.facts.of_piece(), weights, (start, 0)
                )
                total = add(total, work(piece))
                checksum += float(xp.sum(magnitudes(piece, gaps=True, weigh=True)))
                if advance:
                    advance(rows)
        tolerance = 1e3 * backend.precision(backend.wide).eps * math.sqrt(self.shape[0])
        self.checksums.append(checksum)
        if not math.isclose(checksum, self.checksums[0], rel_tol=tolerance):
            raise ValueError(
                "This fit reads the batches several times, but they changed between passes. Turn "
                "off random augmentation, drop_last and (with weights) shuffling, or store the "
                "batches first."
            )
        return total
