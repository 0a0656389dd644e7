"""`nn.PCA`: a projection whose basis follows the batches."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from anypca._accuracy import SINGLE
from anypca._backends import Native, backend_of, torch_private, torch_ranks
from anypca._backends.torch import on_device, tensor_device
from anypca._backends.torch_precision import FULL_PRECISION
from anypca._centring.moments import Moments
from anypca._centring.statistics import Statistics
from anypca._fit import fit_with
from anypca._layout import Layout
from anypca._ledger import on
from anypca._model import PCAModel, assemble
from anypca._model.affine import Affine
from anypca._model.density import implied_scatter
from anypca._model.projection import Projection
from anypca._model.rows import over_rows
from anypca._options import Options, Whiten, check_whole, refuse_newer
from anypca._solvers.solution import ARRAYS, Report, pointing_as
from anypca.nn import _sums
from anypca.nn._layer import RUNNING, Layer
from anypca.nn._replay import is_repeated
from anypca.nn._schedule import schedule

_STATE_VERSION = 2
_REPORT = Report("covariance", "the layer holds running moments", 1)
#: Axes that are further from orthonormal than this are no basis.
_SKEW = 1e-4
#: The error of a `Linear`'s scores, in deviations, up to which it stands for the layer.
_LINEAR_ERROR, _LINEAR_ULPS = 2e-4, 32
#: The buffers that hold an `Affine` in float32. They are part of the state, so that they follow a
#: copy through `.data`, which cannot be noticed without waiting for the device.
_READY = tuple(f"ready_{name}" for name in Affine._fields)


class PCA(Layer):
    """Project on the principal components of the batches seen in training, like `BatchNorm`.

    In training mode each batch joins the running moments, and the basis is refreshed from them on
    schedule. In eval mode the layer is frozen. Gradients reach the input; the basis is a constant.
    A batch with NaN or inf passes through and is not counted. Under `torch.distributed`, the ranks
    merge their batches, so each must make the same number of training calls.

    Parameters
    ----------
    n_features, n_components : int
    whiten : bool or "zca"
    eps : float
        Whitening divides by the root of each variance plus this.
    momentum : float, optional
        The share of weight that each new batch gets. By default all rows count equally.
    refresh_every : int or None
        Refresh on every such batch, and sooner while components are null. With None, only
        `refresh` does.
    center, scale : bool
        As for `anypca.fit`.
    channel_dim : int
        The axis of the features: -1 for tokens, 1 for ``(N, C, H, W)`` maps.
    frozen : bool
        Keep no running moments and never change, also in training mode. For `from_model`.
    sync : bool
        Whether the ranks of `torch.distributed` share their statistics.
    process_group : torch.distributed.ProcessGroup, optional
        The ranks that do; by default all.
    device : torch.device, optional

    Examples
    --------
    >>> import anypca, torch
    >>> layer = anypca.nn.PCA(3, 1, whiten=True)
    >>> layer(torch.tensor([[0.0, 1.0, 5.0], [2.0, 1.0, 5.0], [4.0, 1.0, 5.0]])).T
    tensor([[-1.,  0.,  1.]])
    """

    __module__ = "anypca.nn"

    recorded: ClassVar = {"center": (False, True), "scale": (False, True)}
    recorded |= {"whiten": (False, True, "zca"), "eps": None}
    components: Tensor
    deviations: Tensor
    #: Batches counted, the rows behind the basis, and whether a batch was narrower than float64.
    tally: Tensor
    # What the host knows, so that it need not ask the device: the calls until a refresh can be due,
    # whether any batch has counted, and whether the mean can be subtracted after the product.
    _calls_left, _has_rows, _is_mild = 0, False, False

    def __init__(
        self,
        n_features: int,
        n_components: int,
        *,
        whiten: Whiten = False,
        eps: float = 0.0,
        momentum: float | None = None,
        refresh_every: int | None = 1,
        center: bool = True,
        scale: bool = False,
        channel_dim: int = -1,
        frozen: bool = False,
        sync: bool = True,
        process_group: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__(n_features, momentum, channel_dim, sync, process_group, device)
        d = self.n_features
        k = self.n_components = check_whole("n_components", n_components, least=1)
        self.options = Options(k, center, scale, whiten, eps=eps)
        self.options.count(d, d)
        if refresh_every is not None:
            check_whole("refresh_every", refresh_every, least=1)
        self.refresh_every, self.frozen = refresh_every, frozen
        self._register("tally", 3, dtype=torch.int64)
        for name, shape in zip(ARRAYS, [(k, d), (k,), (), (), (d,), (d,)], strict=True):
            self._register(name, *shape)
        if not frozen:
            self._register_moments(d)
        self._register_derived()
        self.reset_parameters()

    def _register_derived(self) -> None:
        k, d = self.n_components, self.n_features
        self._register("settings", 1 + len(self.recorded))
        shapes = [(k, d), (d,), (k,), (k,), (k if self.options.whiten == "zca" else 0, d)]
        for name, shape in zip(_READY, shapes, strict=True):
            self._register(name, *shape, dtype=torch.float32)

    def _option(self, name: str) -> Any:
        return getattr(self.options, name)

    def _is_wide(self, buffer: Tensor) -> bool:
        return buffer.is_floating_point() and not any(buffer is x for x in self._held(_READY))

    def reset_parameters(self) -> None:
        """Forget all batches. Until the next, the layer passes on the first features."""
        super().reset_parameters()
        for name in ("deviations", "leftover_dof", "column_std"):
            getattr(self, name).fill_(1)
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
        if model.components.ndim > 2 or model.feature_weight is not None:
            raise ValueError(
                "A layer holds one model, not a stack, and has no feature_weight. Fit that matrix "
                "by itself, with any weights multiplied in."
            )
        model = model.to(options.pop("device", None) or tensor_device(model.components))
        axes = model.feature_axes or ()
        axis = axes[0] if len(axes) == 1 and isinstance(axes[0], int) else -1
        own: dict[str, Any] = {"whiten": model.whiten, "eps": model.eps, "channel_dim": axis}
        own |= {"center": model.centered, "scale": model.scaled, "device": model.components.device}
        layer = cls(model.n_features, model.n_components, **own | options)
        layer.like = layer.like.to(model.components.dtype)
        with torch.no_grad():
            layer._store_model(model, model.n_samples)
            if not layer.frozen:
                layer._store_moments_of(layer._model(model.n_samples))
                layer.tally[2] = model.components.dtype == torch.float32
            layer._derive()
        return layer.eval()

    def _store_moments_of(self, model: Native) -> None:
        """Keep the moments of rows whose fit would be this model."""
        self.running_count.copy_(torch.tensor([model.n_samples, model.n_samples, 1], device="cpu"))
        self.running_origin.copy_(model.column_mean)
        self.running_scatter.copy_(implied_scatter(model))

    @property
    def model(self) -> PCAModel:
        """The basis in use, as a `PCAModel`."""
        self._follow_buffers()
        n_samples = int(self.tally[1])
        if not n_samples:
            raise ValueError(
                "The layer has no basis yet: pass it two rows or more in training mode."
            )
        return self._model(n_samples).to(self.like)

    def _model(self, n_samples: int = 2, read: Any = Tensor.clone) -> PCAModel:
        # Copies, so that a refresh or a broadcast of buffers cannot alter what backward needs.
        arrays = {name: read(getattr(self, name)) for name in ARRAYS}
        options = self.options
        facts: dict[str, Any] = {
            "centered": options.center,
            "scaled": options.scale,
            "whiten": options.whiten,
        }
        facts |= {"missing": "raise", "feature_names": None, "table_library": None}
        rest = {"eps": options.eps, "n_samples": n_samples, "report": _REPORT}
        return assemble(arrays | facts | rest)

    # The projection

    def _projection(self, read: Any = Tensor.clone) -> Projection:
        model = self._model(read=read)
        backend = backend_of(model.components)
        return Projection(backend, model, backend.wide, checked=False)

    def _of_rows(self, x: Tensor, mask: Tensor | None, groups: list[Any] | None) -> Tensor:
        backend = on_device(x.device)
        # No guard reaches a compiled product, but nothing lowers float64.
        traced = backend.is_traced(x)
        dtype = backend.wide if traced else backend.working_dtype(x.dtype)
        repeated = None
        if self.training and not self.frozen:
            repeated = self._learn(x, mask, groups, dtype)
        elif not traced and not self._stands_as(self._stamp):
            self._follow_buffers()
        affine, is_mild = repeated or self._basis_for(dtype, x.requires_grad, traced)
        if traced or FULL_PRECISION.is_in_force(x):
            scores = _projected(x, affine, is_mild)
        else:
            with backend.guard():
                scores = _projected(x, affine, is_mild)
        return scores.to(backend.working_dtype(x.dtype)) if traced else scores

    def _basis_for(self, dtype: torch.dtype, is_kept: bool, traced: bool) -> tuple[Affine, bool]:
        if traced or dtype != torch.float32:
            return Affine.of(self._projection(), dtype), False
        weight, origin, bias, whole_bias, turn = self._held(_READY)
        if is_kept:  # A refresh, or a broadcast of the buffers, may come before the backward pass.
            weight, turn = weight.clone(), turn.clone() if len(turn) else turn.new_empty(0)
        return Affine(weight, origin, bias, whole_bias, turn), self._is_mild

    def inverse(self, scores: Tensor) -> Tensor:
        """Return the rows that have these scores, along `channel_dim` and in their dtype.

        Examples
        --------
        >>> import anypca, torch
        >>> anypca.nn.PCA.from_model(anypca.fit([[0.0], [2.0]])).inverse(torch.tensor([[4.0]]))
        tensor([[5.]])
        """
        backend = on_device(scores.device)
        if not backend.is_traced(scores):
            self._follow_buffers()
        model = self._model()._with(layout=Layout((self.channel_dim,)))
        of_scores = self.options.whiten != "zca"
        rows: Tensor = over_rows(
            model, Projection.inverse_transform, scores, None, of_scores=of_scores, checked=False
        )
        return rows

    def to_linear(self) -> torch.nn.Linear:
        """Return the present projection as a `torch.nn.Linear`, which acts on the last axis.

        Raises
        ------
        ValueError
            If the mean is so far from 0 that the layer's dtype cannot subtract it afterwards.

        Examples
        --------
        >>> import anypca
        >>> anypca.nn.PCA.from_model(anypca.fit([[0.0], [2.0]])).to_linear().bias.item()
        -1.0
        """
        self._follow_buffers()
        backend, dtype = on_device(self.components.device), self.like.dtype
        with backend.guard():
            projection, eps = self._projection(), torch.finfo(dtype).eps
            if not projection.bears_bias(eps, max(_LINEAR_ERROR, _LINEAR_ULPS * eps)):
                raise ValueError(
                    f"The mean is too large beside the spread for a Linear in {dtype}, which "
                    "subtracts it after the product. Keep this layer, or call double() first."
                )
            weight, _, _, bias, _ = Affine.of(projection, dtype, one_product=True)
        layer = torch.nn.Linear(self.n_features, len(bias), device="meta")  # No random draws.
        layer.weight = torch.nn.Parameter(weight.contiguous())
        layer.bias = torch.nn.Parameter(bias)
        return layer

    # Learning

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _learn(self, x: Tensor, mask: Tensor | None, given: Any, dtype: torch.dtype) -> Any:
        """Count a batch. Return its basis if it may be repeated, or is being repeated."""
        if x.is_meta:
            return None
        rows = x.detach().reshape(-1, self.n_features)
        if is_repeated():
            return self._replay.find(rows, mask)
        groups = self._groups(given)
        # DistributedDataParallel writes to the buffers at each step, but keeps them consistent.
        if self._stamp is None or not torch_ranks.is_distributed():
            self._follow_buffers()
        self._has_rows = self._has_rows or self._count().weight > 0
        batch = self._summed(rows, mask, groups)
        _sums.add(self._running, batch, self.momentum, is_first=not self._has_rows)
        self.tally[0].add_(batch.counts)
        if on_device(x.device).gives_float32(x.dtype):
            self.tally[2].bitwise_or_(batch.counts)
        self._calls_left -= 1
        if self.refresh_every and self._calls_left <= 0 and self._is_due(batch.counts):
            self._refresh(groups)
        if not torch_private.may_be_repeated():
            return None
        affine, is_mild = self._basis_for(dtype, is_kept=False, traced=False)
        basis = (Affine(*(part.clone() for part in affine)), is_mild)
        self._replay.record(rows, mask, basis)
        return basis

    def _is_due(self, counted: Tensor) -> bool:
        """Tell whether to refresh now, and note how soon that can next be so."""
        facts = torch.cat([self.tally, torch.stack([counted, self.deviations[-1] == 0])])
        batches, basis_rows, _, counts, has_nulls = facts.tolist()
        is_due, self._calls_left = schedule(
            batches, self.refresh_every or 1, basis_rows <= self.n_components, bool(has_nulls)
        )
        return bool(counts) and is_due

    def refresh(self) -> None:
        """Recompute the basis from the running moments, once they hold two rows."""
        self._follow_buffers()
        self._refresh([])

    def _refresh(self, groups: list[Any]) -> None:
        if self.frozen or (count := self._count()).rows < 2 or count.dof <= 0:
            return
        _, basis_rows, is_float32 = self.tally.tolist()
        # The origin follows the mean, so that the offset stays small.
        moved = self.running_origin + self.running_offset
        self.running_offset.sub_(moved - self.running_origin)
        self.running_origin.copy_(moved)
        origin, offset, scatter, previous = map(_viewed, (*self._running[1:], self.components))
        backend = backend_of(scatter)
        # Components that the rows so far cannot fill are null.
        padded = count._replace(rows=max(count.rows, self.n_components))
        with backend.guard():
            sums = Statistics(padded, origin, offset, backend.diagonal(scatter), scatter)
            moments = Moments._holding(sums.placed(backend), backend, bool(is_float32), backend)
        options = replace(self.options, start=previous if basis_rows > self.n_components else None)
        with backend.guard(scatter.shape[0] ** 2, on_device(self.components.device)):
            model = fit_with(moments, options)[0]
            axes = pointing_as(backend, model.components, previous) if basis_rows else None
        self._store_model(model, count.rows, axes)
        for group in groups:  # Unlike machines could round their way to different bases.
            for name in ARRAYS:
                torch_ranks.take_first(getattr(self, name), group)
        self._derive()

    def _store_model(self, model: PCAModel, rows: int, axes: Native = None) -> None:
        backend = on_device(self.components.device)
        for name, buffer in zip(ARRAYS, self._held(ARRAYS), strict=True):
            given = axes if name == "components" and axes is not None else getattr(model, name)
            buffer.copy_(on(backend, given))
        self.tally[1].fill_(rows)

    def _derive(self) -> None:
        own, holder = on_device(self.components.device), backend_of(_viewed(self.components))
        with holder.guard():
            projection = self._projection(read=_viewed)
            affine = Affine.of(projection, holder.xp.float32)
            is_mild = projection.bears_bias(SINGLE.eps, SINGLE.relative)
        for buffer, value in zip(self._held(_READY), affine, strict=True):
            buffer.copy_(on(own, value))
        self._is_mild, self._stamp = is_mild and bool(self.tally[1]), self._stamped(ARRAYS)

    def _follow_buffers(self) -> None:
        """Catch up with whoever has loaded, averaged or replaced the buffers."""
        if self._stands_as(self._stamp) or self.components.is_meta:
            return
        self._calls_left, self._has_rows = 0, False
        self._take_over_buffers(self.components.device)
        with torch.no_grad(), on_device(self.components.device).guard():
            overlap = self.components @ self.components.T
            is_basis = bool((overlap - torch.eye(len(overlap)).to(overlap)).abs().max() < _SKEW)
            if not self._has_settings(self.settings) and not is_basis:
                self.reset_parameters()  # The memory has never been written.
            elif not is_basis:
                self._refresh([])
            self._write_settings()
            self._derive()

    def train(self, mode: bool = True) -> Self:
        """Set training or eval mode."""
        self._follow_buffers()  # Traced code cannot.
        return super().train(mode)

    # Stored state

    def _loading(self, state: dict[str, Any], prefix: str) -> None:
        super()._loading(state, prefix)
        if (axes := state.get(f"{prefix}components")) is not None:  # Earlier releases lack these.
            state.setdefault(f"{prefix}settings", self._settings().to(axes))
            for name, buffer in zip(_READY, self._held(_READY), strict=True):
                state.setdefault(prefix + name, axes.new_zeros(buffer.shape))
        for name in RUNNING:
            if not hasattr(self, name):  # A live state fits a frozen layer.
                state.pop(prefix + name, None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"options": (_STATE_VERSION, self.options.plain())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state["options"], tuple):  # Release 0.1 pickled the object itself.
            refuse_newer(state["options"][0], _STATE_VERSION, "layer")
            state = state | {"options": Options.from_plain(state["options"][1])}
        super().__setstate__(state)
        if not hasattr(self, "settings"):
            self._register_derived()
            self._write_settings()

    def extra_repr(self) -> str:
        """Describe the layer's settings."""
        return (
            f"{self.n_features}, {self.n_components}, whiten={self.options.whiten!r}, "
            f"momentum={self.momentum}, refresh_every={self.refresh_every}"
        )


def _projected(x: Tensor, affine: Affine, is_mild: bool) -> Tensor:
    weight, origin, bias, whole_bias, turn = affine
    x = x if x.dtype == weight.dtype else x.to(weight.dtype)
    scores: Tensor = linear(x, weight, whole_bias) if is_mild else linear(x - origin, weight, bias)
    return scores @ turn if turn.numel() else scores


def _viewed(x: Native) -> Native:
    """Return the array as the backend that is fastest on its memory sees it."""
    view = backend_of(x).host_view(x)
    return x if view is None else view
