"""PCA as a PyTorch layer."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.utils.module_tracker import ModuleTracker

from anypca import _running
from anypca._backends import Native, backend_at, backend_of
from anypca._backends.torch import tensor_device
from anypca._backends.torch_private import ConvertsBuffersItself
from anypca._centring.moments import refuse_too_wide
from anypca._centring.statistics import Statistics
from anypca._data.batches import refuse_other_width
from anypca._data.weights import Count
from anypca._model import PCAModel, assemble
from anypca._model.projection import Projection
from anypca._options import Options, Whiten, check_whole, refuse_newer
from anypca._solvers.solution import ARRAYS, Report

__all__ = ["PCA"]

_STATE_VERSION = 1
_TRACKER = ModuleTracker()
_REPORT = Report("covariance", "the layer holds running moments", 1)


def _parts(statistics: Statistics) -> tuple[Native, Native, Native]:
    return statistics.origin, statistics.offset, statistics.matrix


def _store(buffer: torch.Tensor, value: Native) -> None:
    buffer.copy_(backend_of(buffer).adopt(value, backend_of(value)))


class PCA(ConvertsBuffersItself):
    """Project on the principal components of the batches seen in training, like `BatchNorm`.

    In training mode each batch joins the running moments, and the basis is refreshed from them on
    schedule. In eval mode the layer is frozen. Gradients reach the input; the basis is a constant.
    A batch with NaN or inf passes through and is not counted. Under `torch.distributed`, the ranks
    merge their batches, so each must make the same number of training calls.

    Parameters
    ----------
    n_features, n_components : int
    whiten : bool or "zca"
    momentum : float, optional
        The share of weight that each new batch gets. By default all rows count equally.
    refresh_every : int or None
        Refresh on the first batch and on every such batch. With None, only `refresh` does.
    center, scale : bool
        As for `anypca.fit`.
    channel_dim : int
        The axis of the features: -1 for tokens, 1 for ``(N, C, H, W)`` maps.
    frozen : bool
        Keep no running moments and never change, also in training mode. For `from_model`.
    process_group : torch.distributed.ProcessGroup, optional
        The ranks that share statistics; by default all.
    device : torch.device, optional

    Examples
    --------
    >>> import anypca, torch
    >>> layer = anypca.nn.PCA(3, 1, whiten=True)
    >>> layer(torch.tensor([[0.0, 1.0, 5.0], [2.0, 1.0, 5.0], [4.0, 1.0, 5.0]])).T
    tensor([[-1.,  0.,  1.]])
    """

    components: torch.Tensor
    #: Rows, their weight and their typical weight; the mean as origin + offset; the scatter matrix.
    running_count: torch.Tensor
    running_origin: torch.Tensor
    running_offset: torch.Tensor
    running_scatter: torch.Tensor
    #: Batches counted, the rows behind the basis, and whether a batch was narrower than float64.
    tally: torch.Tensor
    #: Empty. It follows casts of the parent, which the other buffers do not.
    like: torch.Tensor

    def __init__(
        self,
        n_features: int,
        n_components: int,
        *,
        whiten: Whiten = False,
        momentum: float | None = None,
        refresh_every: int | None = 1,
        center: bool = True,
        scale: bool = False,
        channel_dim: int = -1,
        frozen: bool = False,
        process_group: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        d = self.n_features = check_whole("n_features", n_features, least=1)
        k = self.n_components = check_whole("n_components", n_components, least=1)
        self.options = Options(k, center, scale, whiten)
        self.options.count(d, d)
        if momentum is not None and not 0 < momentum <= 1:
            raise ValueError(f"momentum must be None, or above 0 and at most 1; got {momentum!r}.")
        if refresh_every is not None:
            check_whole("refresh_every", refresh_every, least=1)
        self.momentum, self.refresh_every, self.channel_dim = momentum, refresh_every, channel_dim
        self.frozen, self.process_group = frozen, process_group

        shapes = dict(zip(ARRAYS, [(k, d), (k,), (), (), (d,), (d,)], strict=True))
        if not frozen:
            refuse_too_wide(d)
            shapes |= {"running_count": (3,), "running_scatter": (d, d)}
            shapes |= {"running_origin": (d,), "running_offset": (d,)}
        self.register_buffer("like", torch.empty(0, device=device), persistent=False)
        self.register_buffer("tally", torch.empty(3, dtype=torch.int64, device=device))
        for name, shape in shapes.items():
            self.register_buffer(name, self.like.new_empty(shape, dtype=backend_of(self.like).wide))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Forget all batches. Until the next, the layer passes on the first features."""
        for name, buffer in self.named_buffers():
            buffer.fill_(name in ("deviations", "leftover_dof", "column_std"))
        self.components.diagonal().fill_(1)

    @classmethod
    def from_model(cls, model: PCAModel, **options: Any) -> Self:
        """Return a layer in eval mode that transforms as a fitted model does.

        Training continues from the model's mean, covariance and count, unless ``frozen=True``.

        Examples
        --------
        >>> import anypca, torch
        >>> anypca.nn.PCA.from_model(anypca.fit([[0.0], [2.0]]))(torch.tensor([[5.0]]))
        tensor([[4.]])
        """
        if model.components.ndim > 2:
            raise ValueError("A layer holds one model, not a stack. Fit that matrix by itself.")
        model = model.to(options.pop("device", None) or tensor_device(model.components))
        options = {"whiten": model.whiten, "device": model.components.device} | options
        shape = {"center": model.centered, "scale": model.scaled}
        layer = cls(model.n_features, model.n_components, **shape, **options)
        layer.like = layer.like.to(model.components.dtype)
        with torch.no_grad():
            layer._store_model(model)
            if not layer.frozen:
                layer._store_statistics(_running.of_model(layer._model(model.n_samples)))
                layer.tally[2] = model.components.dtype == torch.float32
        return layer.eval()

    @property
    def model(self) -> PCAModel:
        """The basis in use, as a `PCAModel`."""
        n_samples = int(self.tally[1])
        if not n_samples:
            raise ValueError(
                "The layer has no basis yet: pass it two rows or more in training mode."
            )
        return self._model(n_samples).to(self.like)

    def _model(self, n_samples: int = 2) -> PCAModel:
        # Copies, so that a refresh or a broadcast of buffers cannot alter what backward needs.
        arrays = {name: getattr(self, name).clone() for name in ARRAYS}
        options = self.options
        facts = {"centered": options.center, "scaled": options.scale, "whiten": options.whiten}
        unnamed = {"missing": "raise", "feature_names": None, "table_library": None}
        return assemble(arrays | facts | unnamed | {"n_samples": n_samples, "report": _REPORT})

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """Return the scores of `x`, in its dtype.

        Parameters
        ----------
        x : tensor with `n_features` along `channel_dim`
        mask : tensor shaped as `x` without that axis, optional
            True or 1 for real rows. Padding is not counted, and its scores are 0.
        """
        x = x.movedim(self.channel_dim, -1)
        refuse_other_width(x.shape[-1], self.n_features)
        if mask is not None:
            if mask.shape != x.shape[:-1]:
                raise ValueError(
                    f"mask has shape {tuple(mask.shape)}; pass one flag per row, "
                    f"shape {tuple(x.shape[:-1])}."
                )
            mask = mask != 0
        if self.training and not self.frozen:
            self._learn(x.detach(), mask)
        backend = backend_of(x)
        dtype = backend.working_dtype(x.dtype)
        with (
            backend.guard(),
            nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False),
        ):
            scores: Native = Projection(backend, self._model(), dtype, False).transform(x, 0, False)
        if mask is not None:
            scores = torch.where(mask[..., None], scores, 0.0)
        result: torch.Tensor = scores.to(x.dtype if x.is_floating_point() else dtype)
        return result.movedim(-1, self.channel_dim)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _learn(self, x: torch.Tensor, mask: torch.Tensor | None) -> None:
        if _TRACKER.is_bw:  # Activation checkpointing is repeating a batch that has been counted.
            return
        batch = _running.of_batch(x.reshape(-1, self.n_features) if mask is None else x[mask])
        shared = dist.is_available() and dist.is_initialized()
        if shared:
            batch = self._of_all_ranks(batch)
        if batch is None:
            return
        self._store_statistics(_running.blended(self._statistics(), batch, self.momentum))
        self.tally[0] += 1
        self.tally[2] |= backend_of(x).gives_float32(x.dtype)
        batches, basis_rows, _ = self.tally.tolist()
        if self.refresh_every is None or (basis_rows and batches % self.refresh_every):
            return
        self.refresh()
        if shared:  # Unlike machines could round their way to different bases.
            for name in ARRAYS:
                dist.broadcast(getattr(self, name), group=self.process_group, group_src=0)

    def _of_all_ranks(self, batch: Statistics | None) -> Statistics | None:
        head = self.running_origin.new_zeros(3, self.n_features)
        scatter = torch.zeros_like(self.running_scatter)
        if batch is not None:
            head[0] = batch.count.rows
            for buffer, value in zip((*head[1:], scatter), _parts(batch), strict=True):
                _store(buffer, value)
        heads = [torch.empty_like(head) for _ in range(dist.get_world_size(self.process_group))]
        dist.all_gather(heads, head, self.process_group)
        dist.all_reduce(scatter, group=self.process_group)
        counts = torch.stack([head[0, 0] for head in heads]).long().tolist()
        return _running.of_ranks(
            [(n, h[1], h[2]) for n, h in zip(counts, heads, strict=True)], scatter
        )

    def refresh(self) -> None:
        """Recompute the basis from the running moments, once they hold two rows."""
        statistics = None if self.frozen else self._statistics()
        if statistics is not None and statistics.count.rows > 1 and statistics.count.dof > 0:
            _, basis_rows, is_float32 = self.tally.tolist()
            previous = self.components if basis_rows else None
            self._store_model(
                _running.refreshed(statistics, self.options, previous, bool(is_float32))
            )
            self.tally[1] = statistics.count.rows

    def _statistics(self) -> Statistics:
        rows, weight, typical = self.running_count.tolist()
        parts = (self.running_origin, self.running_offset, self.running_scatter)
        return _running.from_parts(Count(round(rows), weight, typical), *parts)

    def _store_statistics(self, statistics: Statistics) -> None:
        self.running_count.copy_(self.running_count.new_tensor(statistics.count))
        for name, value in zip(("origin", "offset", "scatter"), _parts(statistics), strict=True):
            _store(getattr(self, f"running_{name}"), value)

    def _store_model(self, model: PCAModel) -> None:
        for name in ARRAYS:
            _store(getattr(self, name), getattr(model, name))
        self.tally[1] = model.n_samples

    def to_linear(self) -> torch.nn.Linear:
        """Return the present projection as a `torch.nn.Linear`, which acts on the last axis.

        Examples
        --------
        >>> import anypca
        >>> anypca.nn.PCA.from_model(anypca.fit([[0.0], [2.0]])).to_linear().bias.item()
        -1.0
        """
        backend = backend_of(self.components)
        with backend.guard():
            weights, bias = Projection(backend, self._model(), backend.wide, False).affine()
        linear = torch.nn.Linear(
            self.n_features, len(bias), device="meta"
        )  # Draws no random numbers.
        linear.weight = torch.nn.Parameter(weights.T.to(self.like.dtype).contiguous())
        linear.bias = torch.nn.Parameter(bias.to(self.like.dtype))
        return linear

    def _converted(
        self, buffer: torch.Tensor, convert: Callable[[Any], torch.Tensor]
    ) -> torch.Tensor:
        """Move a buffer as asked, but keep its precision."""
        if buffer is self.like:
            return convert(buffer)
        place = convert(buffer.new_empty(0, dtype=torch.float32)).device
        dtype = backend_at(place).wide if buffer.is_floating_point() else buffer.dtype
        if dtype == buffer.dtype == convert(buffer.new_empty(0, dtype=dtype)).dtype:
            return convert(buffer)
        if buffer.is_meta:
            return torch.empty_like(buffer, dtype=dtype, device=place)
        # One step at a time, because MPS has no float64 on either side of a copy.
        moved: torch.Tensor = backend_at(place).adopt(buffer, backend_of(buffer))
        return moved.to(dtype)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"options": (_STATE_VERSION, self.options.plain())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state["options"], tuple):  # Release 0.1 pickled the object itself.
            refuse_newer(state["options"][0], _STATE_VERSION, "layer")
            state = state | {"options": Options.from_plain(state["options"][1])}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        """Describe the layer's settings."""
        return (
            f"{self.n_features}, {self.n_components}, whiten={self.options.whiten!r}, "
            f"momentum={self.momentum}, refresh_every={self.refresh_every}"
        )
