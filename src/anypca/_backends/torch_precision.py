"""Keeps torch's float32 products at full precision."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch


class _FullPrecision:
    """Holds float32 products at IEEE. The setting is process-wide, so its users are counted."""

    settings: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]

    def __init__(self) -> None:
        self.lowered: list[tuple[Any, str]] = []
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock, self.holders = threading.Lock(), 0
        self._restore()

    def _restore(self) -> None:
        while self.lowered:
            setting, found = self.lowered.pop()
            if setting.fp32_precision != "ieee":  # Someone else has set it meanwhile.
                continue
            # The value may have been inherited from `torch.backends`, so try that first.
            setting.fp32_precision = "none"
            if setting.fp32_precision != found:
                setting.fp32_precision = found

    @contextmanager
    def held(self, device: torch.device) -> Iterator[None]:
        kind = device.type
        cast = torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(
            kind
        )
        with self.lock:
            self.holders += 1
            for setting in self.settings:
                if setting.fp32_precision not in ("none", "ieee"):
                    self.lowered.append((setting, setting.fp32_precision))
                    setting.fp32_precision = "ieee"
        try:
            with torch.autocast(kind, enabled=False) if cast else nullcontext():
                yield
        finally:
            with self.lock:
                self.holders -= 1
                if not self.holders:
                    self._restore()


FULL_PRECISION = _FullPrecision()
