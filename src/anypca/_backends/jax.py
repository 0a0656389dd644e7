"""JAX: full matmul precision, tracing and pytrees."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anypca._backends.base import Array, Backend, DType

_registered: set[type] = set()
_registering = threading.Lock()

_identity = jax.custom_jvp(lambda x: x)
_one = jax.custom_jvp(lambda x: jnp.ones_like(x))


def _refuse(primals: Any, tangents: Any) -> None:
    raise NotImplementedError(
        "anypca.fit has first derivatives only. Use jax.lax.stop_gradient to hold the model fixed."
    )


_identity.defjvp(lambda primals, tangents: (_identity(*primals), tangents[0] * _one(*primals)))
_one.defjvp(_refuse)


class JaxBackend(Backend):
    """JAX arrays on one device, or tracers."""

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

    def first_order_only(self, x: Array) -> Array:
        return _identity(x)

    def register_container(self, cls: type, arrays: Sequence[str], facts: Sequence[str]) -> None:
        with _registering:
            if cls not in _registered:
                jax.tree_util.register_dataclass(cls, list(arrays), list(facts))
                _registered.add(cls)
