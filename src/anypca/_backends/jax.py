"""JAX: full matmul precision, tracing and pytrees."""

import functools
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anypca._backends.base import Array, Backend, DType, Pullback

_registered: set[type] = set()
_registering = threading.Lock()

_one = jax.custom_jvp(lambda x: jnp.ones((), x.dtype))
_with_gradient = jax.custom_jvp(lambda pullback, arrays, x, constants: arrays, nondiff_argnums=(0,))


def _refuse(primals: Any, tangents: Any) -> None:
    raise NotImplementedError(
        "anypca.fit has first derivatives only. Use jax.lax.stop_gradient to hold the model fixed."
    )


def _pushforward(pullback: Pullback, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Stated as the transpose of the pullback, the rule serves forward and reverse mode alike.
    arrays, x, constants = primals
    with jax.default_matmul_precision("highest"):
        forward = jax.linear_transpose(functools.partial(pullback, constants), arrays)
        return _with_gradient(pullback, *primals), forward(tangents[1] * _one(x))[0]


_one.defjvp(_refuse)
_with_gradient.defjvp(_pushforward)


class JaxBackend(Backend):
    """JAX arrays on one device, or tracers."""

    is_frozen = True

    def __init__(self, x: Array) -> None:
        placed = not isinstance(x, jax.core.Tracer) and len(x.devices()) == 1
        super().__init__("jax", jnp, x.device if placed else None, jax.config.jax_enable_x64)
        if placed and self.device.platform != "cpu":
            self.use_gpu_tuning()

    def from_numpy(self, x: Array) -> Array:
        return jax.device_put(x.astype(x.dtype.newbyteorder("="), copy=False), self.device)

    def to_numpy(self, x: Array) -> Array:
        return np.asarray(x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x)

    def host_view(self, x: Array) -> Array | None:
        # Outside `jit`, JAX would compile each operation for each new shape.
        on_cpu = self.device is not None and self.device.platform == "cpu"
        return np.asarray(x) if on_cpu and not self.is_traced(x) and x.dtype.kind != "V" else None

    def writable(self, shape: tuple[int, ...], dtype: DType) -> None:
        return None

    def guard(self, cells: int = 0) -> AbstractContextManager[Any]:
        precision: AbstractContextManager[Any] = jax.default_matmul_precision("highest")
        return precision

    def is_traced(self, x: Array) -> bool:
        # Inside `jit`, work on a concrete array from outside is traced as well.
        return isinstance(x, jax.core.Tracer) or isinstance(jax.lax.neg(0), jax.core.Tracer)

    def tracks_gradient(self, x: Array) -> bool:
        return self.is_traced(x)

    def detach(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def with_gradient(
        self, arrays: Sequence[Array], x: Array, pullback: Pullback, constants: Sequence[Array]
    ) -> Sequence[Array]:
        return list(_with_gradient(pullback, list(arrays), x, constants))

    def register_container(self, cls: type, arrays: Sequence[str], facts: Sequence[str]) -> None:
        with _registering:
            if cls not in _registered:
                jax.tree_util.register_dataclass(cls, list(arrays), list(facts))
                _registered.add(cls)
