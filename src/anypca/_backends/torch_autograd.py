"""Torch's custom functions. They say when the derivative rule runs, and spare it work."""

from typing import Any

import torch

from anypca._backends.torch_precision import FULL_PRECISION


class Deferred(torch.autograd.Function):
    """Copies of constant arrays. The rule runs in the backward pass, to the order needed there."""

    @staticmethod
    def forward(ctx: Any, arrays: dict[str, Any], increments: Any, *inputs: Any) -> Any:
        ctx.names, ctx.increments = list(arrays), increments
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(array.clone() for array in arrays.values())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        used = {
            name: each for name, each in zip(ctx.names, gradients, strict=True) if each is not None
        }
        needs, again = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        saved = ctx.saved_tensors  # Under checkpointing they can be read only once.
        with torch.enable_grad(), FULL_PRECISION.held(saved[0].device):
            # A view of its own keeps the rows' derivative apart from that of weights made of them.
            inputs: list[Any] = [x if x is None else x.view_as(x) for x in saved]
            zeros = ctx.increments(2 if again else 1, used, *inputs)
            names = [name for name in used if zeros[name].requires_grad]
            wanted = [x for x, needed in zip(inputs, needs, strict=True) if needed]
            outputs, incoming = [zeros[name] for name in names], [used[name] for name in names]
            found = iter(
                torch.autograd.grad(
                    outputs, wanted, incoming, create_graph=again, allow_unused=True
                )
                if names
                else [None] * len(wanted)
            )
        return None, None, *(next(found) if needed else None for needed in needs)


class SymmetricMap(torch.autograd.Function):
    """A symmetric linear function of constants, which is its own derivative in either mode."""

    @staticmethod
    def forward(ctx: Any, function: Any, x: torch.Tensor, is_zero: bool) -> Any:
        ctx.function = function
        return torch.zeros_like(x) if is_zero else function(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, symmetric_map(ctx.function, gradient, False), None

    @staticmethod
    def jvp(ctx: Any, _: Any, tangent: torch.Tensor, __: Any) -> Any:
        return symmetric_map(ctx.function, tangent, False)


class ScatterProduct(torch.autograd.Function):
    """Zeros with the derivative of `Backend.scatter_product`, in one large array and not three."""

    @staticmethod
    def forward(ctx: Any, axes: torch.Tensor, cells: torch.Tensor, weigh: Any) -> Any:
        ctx.weigh = weigh
        ctx.save_for_backward(axes, cells)
        return torch.zeros_like(axes)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        axes, cells = ctx.saved_tensors
        scores = ctx.weigh(torch.cat([gradient, axes], -2) @ cells.mT)
        return None, scores.mT @ torch.cat([axes, gradient], -2), None


class KnownProduct(torch.autograd.Function):
    """Zeros with the derivatives of ``x.mT @ x``, for when its value is known already."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> Any:
        ctx.save_for_backward(x)
        return x.new_zeros(*x.shape[:-2], x.shape[-1], x.shape[-1])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        with FULL_PRECISION.held(gradient.device):
            return ctx.saved_tensors[0] @ (gradient + gradient.mT)


known_product: Any = KnownProduct.apply
scatter_product: Any = ScatterProduct.apply
deferred: Any = Deferred.apply
symmetric_map: Any = SymmetricMap.apply
