"""Keeps torch's float32 products at full precision."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch


class _FullPrecision:
    """Holds float32 products at IEEE. The setting is process-wide, so its users are counted."""

    settings: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]

    def __init__(self) -> None:
        self.lowered: list[tuple[Any, str]] = []
        #: What the older, single setting was. Torch refuses to read it if the two disagree.
        self.older = "highest"
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock, self.holders = threading.Lock(), 0
        self._restore()

    def _raise(self) -> None:
        found = [(setting, setting.fp32_precision) for setting in self.settings]
        if all(value in ("none", "ieee") for _, value in found):
            return
        with suppress(RuntimeError):  # The user's own settings disagree already.
            if (older := torch.get_float32_matmul_precision()) != "highest":
                self.older = older
                torch.set_float32_matmul_precision("highest")
        self.lowered = found
        for setting in self.settings:
            setting.fp32_precision = "ieee"

    def _restore(self) -> None:
        if not self.lowered:
            return
        untouched = [setting for setting in self.settings if setting.fp32_precision == "ieee"]
        if self.older != "highest" and len(untouched) == len(self.settings):
            torch.set_float32_matmul_precision(self.older)
        self.older = "highest"
        while self.lowered:
            setting, found = self.lowered.pop()
            if setting not in untouched:  # Someone else has set it meanwhile.
                continue
            # The value may have been inherited from `torch.backends`, so try that first.
            setting.fp32_precision = "none"
            if setting.fp32_precision != found:
                setting.fp32_precision = found

    def is_in_force(self, x: torch.Tensor) -> bool:
        """Tell, in a fraction of its time, whether `held` would have nothing to do."""
        kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else None
        if kind is None or self.holders or torch.is_autocast_enabled(kind):
            return False
        return self.settings[x.is_cpu].fp32_precision in ("none", "ieee")

    @contextmanager
    def held(self, device: torch.device) -> Iterator[None]:
        kind = device.type
        cast = torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(
            kind
        )
        with self.lock:
            self.holders += 1
            self._raise()
        try:
            with torch.autocast(kind, enabled=False) if cast else nullcontext():
                yield
        finally:
            with self.lock:
                self.holders -= 1
                if not self.holders:
                    self._restore()


FULL_PRECISION = _FullPrecision()
