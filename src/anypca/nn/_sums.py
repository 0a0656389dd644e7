"""Moments that follow training. No value is read, so a GPU is never waited for.

They merge as `Statistics` do, but in place and with each decision made on the device.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anypca._backends import torch_ranks
from anypca._backends.torch import on_device

#: The columns in a panel of a product that is formed as one triangle.
_PANEL = 96
#: The rows in a run of a narrow product. Taken whole, 1M x 20 is five times slower on the CPU.
_RUN = 1024


class Batch(NamedTuple):
    """The moments of some rows, in the widest float, for each group of features."""

    rows: Any
    #: The mean is ``origin + offset``. The second is None where the first has digits to spare.
    origin: Tensor
    offset: Tensor | None
    scatter: Tensor
    #: False if there were no rows, or if any was not finite.
    counts: Tensor


class Running(NamedTuple):
    """A layer's buffers. `sizes` holds the fields of a `Count`."""

    sizes: Tensor
    origin: Tensor
    offset: Tensor
    scatter: Tensor


def of_rows(x: Tensor, mask: Tensor | None) -> Batch:
    """Sum up rows of shape (..., n, d). The `mask` has shape (n, 1)."""
    wide: torch.dtype = on_device(x.device).wide
    if not x.shape[-2]:  # It must be possible to divide by the count.
        mask = x.new_zeros(0, 1, dtype=torch.bool)
    rows: Any = x.shape[-2] if mask is None else mask.sum(dtype=wide)

    def mean(cells: Tensor) -> Tensor:
        return cells.mean(-2) if mask is None else cells.sum(-2) / rows

    def centre(cells: Tensor, by: Tensor) -> None:
        cells -= by[..., None, :]
        if mask is not None:
            cells *= mask

    cells = (x if mask is None else torch.where(mask, x, 0)).to(wide, copy=True)
    centre(cells, origin := mean(cells))
    offset = None
    if on_device(x.device).working_dtype(x.dtype) == wide:
        centre(cells, offset := mean(cells))
    scatter = _own_product(cells)
    trace = scatter.diagonal(0, -2, -1).sum()
    counts = (trace if mask is None else trace / rows) < math.inf
    return Batch(rows, origin, offset, scatter, counts)


def _own_product(x: Tensor) -> Tensor:
    """Return ``x.mT @ x``. On the CPU, where calls are cheap, little more than half is formed."""
    rows, width = x.shape[-2:]
    if x.is_cpu and x.ndim == 2 and width < _PANEL and rows >= 8 * _RUN:
        runs, rest = x[rows % _RUN :].reshape(-1, _RUN, width), x[: rows % _RUN]
        return torch.addmm((runs.mT @ runs).sum(0), rest.mT, rest)
    if not x.is_cpu or min(x.shape[-2:]) < 2 * _PANEL:
        return x.mT @ x
    product = x.new_empty(*x.shape[:-2], width, width)
    for start in range(0, width, _PANEL):
        panel, onward = slice(start, start + _PANEL), slice(start, width)
        product[..., panel, onward] = part = x[..., panel].mT @ x[..., onward]
        product[..., onward, panel] = part.mT
    return product


def of_ranks(batch: Batch, group: Any) -> Batch:
    """Merge the batches of all ranks, but for those that do not count."""
    offset = torch.zeros_like(batch.origin) if batch.offset is None else batch.offset
    head = torch.stack([torch.zeros_like(offset) + batch.rows, batch.origin, offset])
    head = torch.where(batch.counts, head, 0)
    sizes, origins, offsets = torch_ranks.gathered(head, group).unbind(1)
    origin = origins.gather(0, sizes.argmax(0, keepdim=True))[0]
    rows = sizes.sum(0)
    offset = (sizes * (origins - origin + offsets)).sum(0) / rows
    gap = head[1] - origin + head[2] - offset
    own = torch.addcmul(batch.scatter, gap[..., None], (head[0] * gap)[..., None, :])
    scatter = torch_ranks.summed(torch.where(batch.counts, own, 0), group)
    rows = rows.flatten()[0]
    return Batch(rows, origin, offset, scatter, scatter.sum() / rows < math.inf)


def add(running: Running, batch: Batch, momentum: float | None, is_first: bool) -> None:
    """Add a batch, whose scatter is used up: as more rows, or as the share `momentum` of all."""
    (rows, weight, typical), scatter = running.sizes, batch.scatter
    if is_first:
        torch.where(batch.counts, batch.origin, running.origin, out=running.origin)
    gap = batch.origin - running.origin - running.offset
    gap = gap if batch.offset is None else gap + batch.offset
    if momentum is None:
        total = weight + batch.rows
        share, between = batch.rows / total, weight * batch.rows / total
        typical = typical + share * (1 - typical)
        offset = torch.addcmul(running.offset, share, gap)
        scatter += running.scatter
    else:
        share, total = 1.0 if is_first else momentum, torch.ones_like(weight)
        between, new = share * (1 - share), share / batch.rows
        old = weight if is_first else (1 - share) / weight
        typical = (1 - share) * old * typical + share * new
        offset = torch.add(running.offset, gap, alpha=share)
        scatter.mul_(new).addcmul_(running.scatter, old)
    scatter.addcmul_(gap[..., None], (between * gap)[..., None, :])
    count = torch.stack([rows + batch.rows, total, typical])
    for buffer, value in (
        (running.sizes, count),
        (running.offset, offset),
        (running.scatter, scatter),
    ):
        torch.where(batch.counts, value, buffer, out=buffer)
