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


class ConvertsBuffersItself(torch.nn.Module):
    """A module that has a say in what `to`, `half` and their like do to each buffer."""

    def _converted(self, buffer: torch.Tensor, convert: Any) -> torch.Tensor:
        raise NotImplementedError

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        return super()._apply(lambda buffer: self._converted(buffer, fn), recurse)  # type: ignore[no-untyped-call]
