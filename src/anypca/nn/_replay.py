"""Gives a forward pass that activation checkpointing repeats the basis that it had at first."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

#: The most checkpointed calls of one layer that can wait for their backward pass.
_MAX_CALLS = 64
_TRACKER = ModuleTracker()


def is_repeated() -> bool:
    """Tell whether this forward pass runs within a backward pass."""
    return bool(_TRACKER.is_bw)


def _mark(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Return what tells a batch from others, even if all are normalised to one mean."""
    rows = rows.detach().float().nan_to_num(0, 0, 0)
    places = torch.linspace(1, 2, rows.shape[-2], device=rows.device)[:, None]
    return (rows * (places if mask is None else places * mask.reshape(-1, 1))).sum(-2).flatten()


class Replay:
    """The bases of recent calls, each known by a weighted sum of its batch."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Tensor, Any]] = deque(maxlen=_MAX_CALLS)
        #: Kept until the next call, as a graph that is retained repeats them again.
        self.done: list[tuple[Tensor, Any]] = []

    def record(self, rows: Tensor, mask: Tensor | None, basis: Any) -> None:
        self.done.clear()
        self.waiting.append((_mark(rows, mask), basis))

    def find(self, rows: Tensor, mask: Tensor | None) -> Any:
        """Return the basis of the latest call with the nearest sum, or None if there was none."""
        calls = [*reversed(self.waiting), *self.done]
        if not calls:
            return None
        marks, mark = torch.stack([call[0] for call in calls]), _mark(rows, mask)
        nearest = int((marks - mark).abs().sum(1).argmin())
        if len(calls) >= _MAX_CALLS and not marks[nearest].allclose(mark, 1e-3):
            raise RuntimeError(
                f"A checkpointed layer was called over {_MAX_CALLS} times before its backward "
                "pass. Call backward more often, or keep the layer outside the checkpoint."
            )
        if nearest < len(self.waiting):
            del self.waiting[-1 - nearest]
            self.done.append(calls[nearest])
        return calls[nearest][1]
