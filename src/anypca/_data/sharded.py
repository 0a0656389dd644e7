"""Torch's DTensor: each rank works on the rows that it holds."""

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor, Replicate, Shard


class Shards:
    """The local part of a DTensor whose feature axes are whole, and who holds the rest."""

    def __init__(self, x: Any, axes: tuple[int, ...]) -> None:
        self.mesh, self.shape = x.device_mesh, tuple(x.shape)
        self.row_axes = [axis for axis in range(x.ndim) if axis not in axes]
        self.cuts = [
            each.dim % x.ndim if each.is_shard() and each.dim % x.ndim not in axes else None
            for each in x.placements
        ]
        self.local = x.redistribute(placements=self._placements(lambda axis: axis)).to_local()
        # Ranks that hold copies of the same rows must not count them twice.
        self.groups = [self.mesh.get_group(i) for i, cut in enumerate(self.cuts) if cut is not None]

    def _placements(self, moved: Callable[[int], int]) -> list[Any]:
        return [Replicate() if cut is None else Shard(moved(cut)) for cut in self.cuts]

    def per_row(self, values: Any) -> Any:
        """Return this rank's part of a mask or of weights. A plain tensor is that part already."""
        if not isinstance(values, DTensor):
            return values
        return values.redistribute(placements=self._placements(self.row_axes.index)).to_local()

    def joined(self, result: Any, axes: tuple[int, ...]) -> Any:
        """Return the DTensor of local results that have the rows' axes beside these `axes`."""
        others = [axis for axis in range(result.ndim) if axis not in axes]
        now = dict(zip(self.row_axes, others, strict=True))
        shape = list(result.shape)
        for before, after in now.items():
            shape[after] = self.shape[before]
        whole = result.new_empty(shape, device="meta")
        placements = self._placements(now.__getitem__)
        return DTensor.from_local(
            result.contiguous(), self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )
