"""Collectives of `torch.distributed`, on contiguous buffers that every backend accepts."""

from typing import Any

import torch
import torch.distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def device_for(group: Any) -> torch.device:
    """Return where a group's buffers must be. Every rank finds the same kind of device."""
    if not is_distributed():
        raise RuntimeError("There are no ranks; call torch.distributed.init_process_group first.")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or "ccl" not in dist.get_backend(group):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def gathered(x: torch.Tensor, group: Any) -> torch.Tensor:
    """Return the `x` of all ranks, stacked in their order."""
    every = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather(list(every), x.contiguous(), group)
    return every


def summed(x: torch.Tensor, group: Any) -> torch.Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def take_first(x: torch.Tensor, group: Any) -> None:
    """Overwrite `x` with that of the group's first rank."""
    dist.broadcast(x, group=group, group_src=0)


class _Summed(torch.autograd.Function):
    """A sum over ranks, which is its own adjoint. If it `is_known`, `x` holds it already."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any, is_known: bool) -> torch.Tensor:
        ctx.group = group
        return x.clone() if is_known else summed(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _summed(gradient, ctx.group, False), None, None


_summed: Any = _Summed.apply


def shared(x: torch.Tensor, groups: list[Any]) -> torch.Tensor:
    """Return `x`, which all ranks hold, with the derivatives of all their parts in it."""
    for group in groups:
        x = _summed(x, group, True)
    return x
