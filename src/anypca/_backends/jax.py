"""JAX: full matmul precision, tracing and pytrees."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anypca._backends.base import Backend, Flatten, Unflatten
from anypca._backends.costs import Card
from anypca._backends.types import Native

_registered: set[type] = set()
_registering = threading.Lock()


class JaxBackend(Backend):
    """JAX arrays on one device, or tracers."""

    is_frozen, is_mutable = True, False

    def __init__(self, x: Native) -> None:
        placed = not isinstance(x, jax.core.Tracer) and len(x.devices()) == 1
        super().__init__("jax", jnp, x.device if placed else None, jax.config.jax_enable_x64)
        if placed and self.device.platform != "cpu":
            self.tune_for(Card())
        # A callback may use NumPy, but not JAX itself.
        self.calls_back = jax.default_backend() == "cpu" and x.dtype.kind != "V"

    def from_numpy(self, x: Native) -> Native:
        return jax.device_put(x.astype(x.dtype.newbyteorder("="), copy=False), self.device)

    def to_numpy(self, x: Native) -> Native:
        return np.asarray(x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x)

    def host_view(self, x: Native) -> Native | None:
        # Outside `jit`, JAX would compile each operation for each new shape.
        on_cpu = self.device is not None and self.device.platform == "cpu"
        return np.asarray(x) if on_cpu and not self.is_traced(x) and x.dtype.kind != "V" else None

    def guard(self, cells: int = 0, caller: Backend | None = None) -> AbstractContextManager[Any]:
        precision: AbstractContextManager[Any] = jax.default_matmul_precision("highest")
        return precision

    def is_traced(self, x: Native) -> bool:
        # Inside `jit`, work on a concrete array from outside is traced as well.
        return isinstance(x, jax.core.Tracer) or isinstance(jax.lax.neg(0), jax.core.Tracer)

    def tracks_gradient(self, x: Native, ever: bool = False) -> bool:
        return self.is_traced(x)

    def detach(self, x: Native) -> Native:
        return jax.lax.stop_gradient(x)

    def symmetric_map(
        self, function: Callable[[Native], Native], zeros: Native, reads: bool
    ) -> Native:
        if not reads:
            return function(zeros)

        def called(_: Any, rows: Native) -> Native:
            like = jax.ShapeDtypeStruct(rows.shape, rows.dtype)
            return jax.pure_callback(function, like, rows, vmap_method="sequential")

        # The first argument serves only for derivatives of the map itself, which has none.
        return jax.lax.custom_linear_solve(lambda rows: rows, zeros, called, symmetric=True)

    def register_container(self, cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
        with _registering:
            if cls not in _registered:
                jax.tree_util.register_pytree_node(cls, flatten, unflatten)
                _registered.add(cls)
