"""What both layers share: buffers, masks, ranks, and being copied, loaded and traced."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.fx
from torch import Tensor

from anypca._backends import backend_at, backend_of, torch_ranks
from anypca._backends.torch import on_device
from anypca._backends.torch_private import Stamp, StatefulModule
from anypca._data.inputs import is_sharded, refuse_nested, refuse_other_width, shards_of
from anypca._data.weights import Count
from anypca._layout import Layout
from anypca._options import check_whole, refuse_too_wide
from anypca.nn import _sums
from anypca.nn._replay import Replay

RUNNING = ("running_count", "running_origin", "running_offset", "running_scatter")
#: The first entry of `settings`. Memory that was never written is unlikely to hold it.
_MARK = 40_961.0
#: A checkpoint may hold them in bfloat16.
_COARSEST = 1e-2


class Layer(StatefulModule):
    """A module with running moments."""

    #: The options that give the state its meaning, with the values of those that are choices.
    recorded: ClassVar[dict[str, tuple[Any, ...] | None]]
    #: Rows, their weight and their typical weight; the mean as origin + offset; the scatter matrix.
    running_count: Tensor
    running_origin: Tensor
    running_offset: Tensor
    running_scatter: Tensor
    #: The `recorded` options as numbers, so that every way to store a state dict keeps them.
    settings: Tensor
    #: Empty. It follows casts of the parent, which the other buffers do not.
    like: Tensor
    sync = True
    #: How the buffers stood when what is derived from them was last made.
    _stamp: Stamp | None = None

    def __init__(
        self,
        n_features: int,
        momentum: float | None,
        channel_dim: int,
        sync: bool,
        process_group: Any,
        device: Any,
    ) -> None:
        super().__init__()
        self.n_features = check_whole("n_features", n_features, least=1)
        if momentum is not None and not 0 < momentum <= 1:
            raise ValueError(f"momentum must be None, or above 0 and at most 1; got {momentum!r}.")
        self.momentum, self.channel_dim = momentum, channel_dim
        self.sync, self.process_group, self._replay = sync, process_group, Replay()
        self.register_buffer("like", torch.empty(0, device=device), persistent=False)

    def _register(self, name: str, *shape: int, dtype: Any = None, persistent: bool = True) -> None:
        buffer = self.like.new_zeros(shape, dtype=dtype or on_device(self.like.device).wide)
        self.register_buffer(name, buffer, persistent)

    def _register_moments(self, *shape: int) -> None:
        refuse_too_wide(shape[-1])
        for name, size in zip(RUNNING, [(3,), shape, shape, (*shape, shape[-1])], strict=True):
            self._register(name, *size)

    def reset_parameters(self) -> None:
        """Forget all batches."""
        for buffer in self.buffers():
            buffer.zero_()
        self._write_settings()
        self._stamp = None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the result for `x`, in its dtype.

        Parameters
        ----------
        x : tensor with `n_features` along `channel_dim`
        mask : tensor shaped as `x` without that axis, optional
            True or 1 for real rows. Padding is not counted, and its result is 0.
        """
        if type(x) is not Tensor:
            if isinstance(x, torch.fx.Proxy):  # The layer stays one node, as torch's own do.
                path = x.tracer.path_of_module(self) or "_itself"
                return x.tracer.create_proxy("call_module", path, (x, mask), {})
            if shards := shards_of(x, Layout((self.channel_dim,))):
                groups = shards.groups if self.sync else []
                result = self._of_tensor(shards.local, shards.per_row(mask), groups)
                return shards.joined(result, (self.channel_dim % x.ndim,))  # type: ignore[no-any-return]
        return self._of_tensor(x, mask, None)

    @property
    def _itself(self) -> Self:
        return self

    def _of_tensor(self, x: Tensor, mask: Tensor | None, groups: list[Any] | None) -> Tensor:
        moved = self.channel_dim != -1
        if self.training and torch.compiler.is_exporting() and not getattr(self, "frozen", False):
            raise RuntimeError("A layer that is learning cannot be exported; call eval() first.")
        refuse_nested(x)
        x = x.movedim(self.channel_dim, -1) if moved else x
        if x.shape[-1] != self.n_features:
            refuse_other_width(x.shape[-1], self.n_features)
        if mask is not None:
            if mask.shape != x.shape[:-1]:
                raise ValueError(
                    f"mask has shape {tuple(mask.shape)}; pass one flag per row, "
                    f"shape {tuple(x.shape[:-1])}."
                )
            mask = (mask if mask.dtype == torch.bool else mask != 0)[..., None]
        result = self._of_rows(x, mask, groups)
        if mask is not None:
            result = torch.where(mask, result, 0.0)
        if result.dtype != x.dtype and x.is_floating_point():
            result = result.to(x.dtype)
        return result.movedim(-1, self.channel_dim) if moved else result

    def _of_rows(self, x: Tensor, mask: Tensor | None, groups: list[Any] | None) -> Tensor:
        """Return the result for features on the last axis. `groups` are those of a DTensor."""
        raise NotImplementedError

    def _groups(self, given: list[Any] | None) -> list[Any]:
        """Return the process groups over which a batch is spread."""
        if given is not None:
            return given
        return [self.process_group] if self.sync and torch_ranks.is_distributed() else []

    def _summed(self, rows: Tensor, mask: Tensor | None, groups: list[Any]) -> _sums.Batch:
        with on_device(rows.device).guard():
            batch = _sums.of_rows(rows.detach(), None if mask is None else mask.reshape(-1, 1))
            for group in groups:
                batch = _sums.of_ranks(batch, group)
        return batch

    @property
    def _running(self) -> _sums.Running:
        return _sums.Running(*(getattr(self, name) for name in RUNNING))

    def _count(self) -> Count:
        rows, weight, typical = self.running_count.tolist()
        return Count(round(rows), weight, typical)

    # The options in the state

    def _option(self, name: str) -> Any:
        return getattr(self, name)

    def _settings(self) -> Tensor:
        values = ((self._option(name), choices) for name, choices in self.recorded.items())
        numbers = [choices.index(value) if choices else value for value, choices in values]
        return torch.tensor([_MARK, *numbers], dtype=torch.float32, device="cpu")

    def _write_settings(self) -> None:
        self.settings.copy_(self._settings())

    def _has_settings(self, stored: Tensor) -> bool:
        """Tell whether these are settings at all, and raise if they are not this layer's."""
        (mark, *numbers), (_, *own) = stored.tolist(), self._settings().tolist()
        if not math.isclose(mark, _MARK, rel_tol=_COARSEST) or len(numbers) != len(own):
            return False
        for (name, choices), theirs, ours in zip(self.recorded.items(), numbers, own, strict=True):
            if not math.isclose(theirs, ours, rel_tol=_COARSEST):
                value = repr(choices[round(theirs)]) if choices else f"{theirs:g}"
                raise ValueError(
                    f"This state is that of a layer with {name}={value}, but this layer has "
                    f"{name}={self._option(name)!r}. Build the layer with the same options."
                )
        return True

    def _loading(self, state: dict[str, Any], prefix: str) -> None:
        stored = state.get(f"{prefix}settings")
        if stored is not None and not stored.is_meta:
            self._has_settings(stored)
        self._stamp = None

    # Moving and copying

    def _converted(self, buffer: Tensor, convert: Callable[[Any], Tensor]) -> Tensor:
        """Move a buffer as asked, but keep its precision."""
        if buffer is self.like:
            return convert(buffer)
        place = convert(buffer.new_empty(0, dtype=torch.float32)).device
        dtype = backend_at(place).wide if self._is_wide(buffer) else buffer.dtype
        if dtype == buffer.dtype == convert(buffer.new_empty(0, dtype=dtype)).dtype:
            return convert(buffer)
        if buffer.is_meta:
            return torch.empty_like(buffer, dtype=dtype, device=place)
        # One step at a time, because MPS has no float64 on either side of a copy.
        moved: Tensor = backend_at(place).adopt(buffer, backend_of(buffer))
        return moved.to(dtype)

    def _take_over_buffers(self, place: torch.device) -> None:
        """Make buffers that a loader has put in place plain, writable tensors of the right kind."""
        with torch.inference_mode(False):
            for name, buffer in list(self.named_buffers()):
                own = buffer.to_local() if is_sharded(buffer) else buffer  # type: ignore[attr-defined]
                own = torch.zeros_like(own, device=place) if own.is_meta else own
                if name != "like" and own.is_floating_point():
                    own = own.to(on_device(place).wide if self._is_wide(buffer) else torch.float32)
                setattr(self, name, own.clone() if own.is_inference() else own)

    def _is_wide(self, buffer: Tensor) -> bool:
        return buffer.is_floating_point()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in ("_stamp", "_replay")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_replay": Replay()})  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.process_group)] = self.process_group  # A copy trains among the same ranks.
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin
