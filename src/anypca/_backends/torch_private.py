"""Every use of torch that has no public API. `tests/test_torch_private.py` checks each."""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree

from anypca._backends.base import Flatten, Unflatten


def is_fake(x: torch.Tensor) -> bool:
    return isinstance(x, FakeTensor)


def in_function_transform() -> bool:
    """Tell whether `torch.vmap` or another transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def register_pytree(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    if cls not in _pytree.SUPPORTED_NODES:
        _pytree.register_pytree_node(cls, flatten, lambda leaves, rest: unflatten(rest, [*leaves]))


def may_be_repeated() -> bool:
    """Tell whether this forward pass may be one that activation checkpointing will repeat."""
    # One kind packs what is saved for backward. The other runs inside a custom function.
    packs = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return packs or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


#: Some buffers by name, each with the number of times that it has been written to.
type Stamp = list[tuple[str, torch.Tensor, int]]


class StatefulModule(torch.nn.Module):
    """A module that has a say in how its buffers are converted and loaded, and sees edits."""

    def _converted(self, buffer: torch.Tensor, convert: Any) -> torch.Tensor:
        raise NotImplementedError

    def _loading(self, state: dict[str, Any], prefix: str) -> None:
        raise NotImplementedError

    def _follow_buffers(self) -> None:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        was_meta = next(self.buffers()).is_meta
        super()._apply(lambda buffer: self._converted(buffer, fn), recurse)  # type: ignore[no-untyped-call]
        if was_meta:  # `to_empty` leaves memory as it found it.
            self.reset_parameters()
        return self

    def _load_from_state_dict(self, *given: Any, **named: Any) -> None:
        self._loading(*given[:2])
        super()._load_from_state_dict(*given, **named)
        self._follow_buffers()

    def _held(self, names: tuple[str, ...]) -> list[Any]:
        """Return some buffers, several times sooner than `getattr` does."""
        return [*map(self._buffers.__getitem__, names)]

    def _stamped(self, names: tuple[str, ...]) -> Stamp:
        pairs = zip(names, self._held(names), strict=True)
        return [(name, x, x._version) for name, x in pairs]

    def _stands_as(self, stamp: Stamp | None) -> bool:
        buffers = self._buffers
        for name, x, version in stamp or ():
            if buffers[name] is not x or x._version != version:
                return False
        return stamp is not None
