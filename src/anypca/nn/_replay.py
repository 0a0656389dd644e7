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


class Replay:
    """The bases of recent calls, each known by a weighted sum of its batch."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Tensor, Any]] = deque(maxlen=_MAX_CALLS)
        #: Kept until the next call, as a graph that is retained repeats them again.
        self.done: list[tuple[Tensor, Any]] = []

    def record(self, mark: Tensor, basis: Any) -> None:
        self.done.clear()
        self.waiting.append((mark, basis))

    def find(self, mark: Tensor) -> Any:
        """Return the basis of the latest call with the nearest sum, or None if there was none."""
        calls = [*reversed(self.waiting), *self.done]
        if not calls:
            return None
        marks = torch.stack([call[0] for call in calls]).nan_to_num()
        nearest = int((marks - mark.nan_to_num()).abs().sum(1).argmin())
        if len(calls) >= _MAX_CALLS and not marks[nearest].allclose(mark.nan_to_num(), 1e-3):
            raise RuntimeError(
                f"A checkpointed layer was called over {_MAX_CALLS} times before its backward "
                "pass. Call backward more often, or keep the layer outside the checkpoint."
            )
        if nearest < len(self.waiting):
            del self.waiting[-1 - nearest]
            self.done.append(calls[nearest])
        return calls[nearest][1]
