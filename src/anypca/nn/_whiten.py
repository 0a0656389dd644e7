"""`nn.Whiten`: decorrelated batch normalisation (Huang, Yang, Lang and Deng, 2018)."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from anypca._backends import torch_private, torch_ranks
from anypca._backends.torch import on_device
from anypca._backends.torch_autograd import known_product
from anypca._data.weights import Count
from anypca._options import check_eps, check_whole
from anypca._zca import Zca, less_mean
from anypca.nn import _sums
from anypca.nn._layer import RUNNING, Layer
from anypca.nn._replay import is_repeated


class Whiten(Layer):
    """Give the features of each batch mean 0 and covariance I, by ZCA.

    In training mode it uses the batch's own statistics, and gradients flow through them. In eval
    mode it uses running statistics, as it does for a batch of one row or with NaN or inf. The
    second is not counted. Under `torch.distributed`, the statistics and their gradient are those
    of all ranks, so each must make the same number of training calls and backward passes.

    Parameters
    ----------
    n_features : int
    groups : int
        So many runs of consecutive features are each whitened by themselves.
    eps : float
        Added to each variance. With 0, a direction without variance gives 0.
    momentum : float or None
        The share of weight that each new batch gets. With None all rows count equally.
    channel_dim : int
        The axis of the features: -1 for tokens, 1 for ``(N, C, H, W)`` maps.
    sync, process_group, device
        As for `anypca.nn.PCA`.

    Examples
    --------
    >>> import anypca, torch
    >>> x = torch.randn(100, 2) @ torch.tensor([[1.0, 3.0], [0.0, 1.0]])
    >>> anypca.nn.Whiten(2)(x).T.cov().round(decimals=2).abs()
    tensor([[1., 0.],
            [0., 1.]])
    """

    __module__ = "anypca.nn"

    recorded: ClassVar = {"groups": None, "eps": None}
    #: The inverse root of the running covariance, and the `running_count` that it was made for.
    whitening: Tensor
    whitening_count: Tensor

    def __init__(
        self,
        n_features: int,
        groups: int = 1,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        channel_dim: int = -1,
        *,
        sync: bool = True,
        process_group: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__(n_features, momentum, channel_dim, sync, process_group, device)
        self.groups, self._eps = check_whole("groups", groups, least=1), check_eps(eps)
        size, left = divmod(self.n_features, self.groups)
        if left:
            raise ValueError(f"groups={groups} must divide n_features={n_features}.")
        self._register_moments(self.groups, size)
        self._register("settings", 1 + len(self.recorded))
        self._register("whitening", self.groups, size, size, persistent=False)
        self._register("whitening_count", 3, persistent=False)
        self.reset_parameters()

    @property
    def eps(self) -> float:
        """What is added to each variance. It may be changed during training."""
        return self._eps

    @eps.setter
    def eps(self, eps: float) -> None:
        self._eps, self._stamp = check_eps(eps), None
        self._write_settings()
        self._follow_buffers()

    def reset_parameters(self) -> None:
        """Forget all batches. Until the next, eval mode passes its input on."""
        super().reset_parameters()
        self.whitening.diagonal(0, -2, -1).fill_(1)

    def _of_rows(self, x: Tensor, mask: Tensor | None, groups: list[Any] | None) -> Tensor:
        rows = x.reshape(-1, self.groups, self.n_features // self.groups).transpose(0, 1)
        learns = self.training and not x.is_meta
        white = self._by_batch(rows, mask, groups) if learns else self._by_running(rows)
        return white.transpose(0, 1).reshape(x.shape)

    def _running_basis(self, traced: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the origin, the offset and the matrix that whiten by the running moments."""
        sizes, origin, offset, scatter = self._running
        if not traced:
            self._follow_buffers()
            return self.running_origin, self.running_offset, self.whitening
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            matrix = _up_to_date(self.whitening, self.whitening_count, sizes, scatter, self.eps)
            return origin, offset, matrix
        # An exported graph cannot decompose, so it must show that its matrix is out of date.
        is_fresh = (sizes == self.whitening_count).all()
        return origin, offset, torch.where(is_fresh, self.whitening, torch.nan)

    def _by_running(self, rows: Tensor, basis: Any = None) -> Tensor:
        backend = on_device(rows.device)
        dtype, traced = backend.working_dtype(rows.dtype), backend.is_traced(rows)
        origin, offset, whitening = basis or self._running_basis(traced)
        # No guard reaches a compiled product, but nothing lowers float64.
        inner = backend.wide if traced else dtype
        with backend.guard():
            centred: Tensor = less_mean(backend, rows, origin, offset, inner)
            return (centred @ whitening.to(inner, copy=True)).to(dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _by_batch(self, rows: Tensor, mask: Tensor | None, given: Any) -> Tensor:
        backend, groups = on_device(rows.device), self._groups(given)
        if self._stamp is None:
            self._follow_buffers()
        batch, dtype = self._summed(rows, mask, groups), backend.working_dtype(rows.dtype)
        count = int(batch.counts * batch.rows)
        with backend.guard():
            if count > 1:
                centred = less_mean(backend, rows, batch.origin, batch.offset, dtype)
                white = self._whitened(centred, mask, batch.scatter / (count - 1), count, groups)
            elif is_repeated():
                white = self._by_running(rows, self._replay.find(rows, mask))
            else:
                white = self._by_running(rows, basis := self._running_basis(traced=False))
                if torch_private.may_be_repeated():
                    self._replay.record(rows, mask, [part.clone() for part in basis])
            if not is_repeated():
                _sums.add(self._running, batch, self.momentum, is_first=not self._count().weight)
        return white

    def _whitened(
        self, centred: Tensor, mask: Tensor | None, covariance: Tensor, count: int, groups: Any
    ) -> Tensor:
        backend = on_device(centred.device)

        def real(rows: Tensor) -> Tensor:
            return rows if mask is None else torch.where(mask.reshape(-1, 1), rows, 0)

        zca, centred = Zca.of(covariance, self.eps), real(centred)
        if backend.tracks_gradient(centred):
            # The constants get the derivatives of the mean and covariance that they are.
            sums = centred.sum(-2, keepdim=True)
            centred = real(centred - torch_ranks.shared(sums - sums.detach(), groups) / count)
            live = torch_ranks.shared(known_product(centred), groups) / (count - 1)
            whitening = zca.live_matrix(live)
        else:
            whitening = zca.matrix().to(centred.dtype)
        white: Tensor = centred @ whitening
        return white

    def _follow_buffers(self) -> None:
        """Make `whitening` that of the running moments, whoever has changed them."""
        # An edit through `.data`, as for a moving average of weights, shows only in the values.
        if self.running_count.is_meta or (
            self._stands_as(self._stamp) and self.running_count.equal(self.whitening_count)
        ):
            return
        self._take_over_buffers(self.running_count.device)
        with torch.no_grad():
            if not self._has_settings(self.settings):  # The memory has never been written.
                self.reset_parameters()
            self.whitening.copy_(_of_running(self.running_count, self.running_scatter, self.eps))
            self.whitening_count.copy_(self.running_count)
        self._stamp = self._stamped(RUNNING)

    def train(self, mode: bool = True) -> Self:
        """Set training or eval mode."""
        if not mode:
            self._follow_buffers()  # Traced code cannot.
        return super().train(mode)

    def extra_repr(self) -> str:
        """Describe the layer's settings."""
        return f"{self.n_features}, groups={self.groups}, eps={self.eps}, momentum={self.momentum}"


def _of_running(sizes: Tensor, scatter: Tensor, eps: float) -> Tensor:
    count = Count(*sizes.tolist())
    if count.rows < 2 or count.dof <= 0:
        return torch.ones_like(scatter[..., 0]).diag_embed()
    with on_device(scatter.device).guard():
        whitening: Tensor = Zca.of(scatter / count.dof, eps).matrix()
    return whitening


@torch.library.custom_op("anypca::up_to_date", mutates_args=())
def _up_to_date(
    kept: Tensor, its_sizes: Tensor, sizes: Tensor, scatter: Tensor, eps: float
) -> Tensor:
    """Return the whitening of running moments. Compiled code calls this as it is."""
    return kept.clone() if sizes.equal(its_sizes) else _of_running(sizes, scatter, eps).contiguous()


_up_to_date.register_fake(lambda kept, *_: torch.empty_like(kept))
