"""`transform` as a few constants, for a layer or a graph that does the products itself."""

from typing import NamedTuple

from anypca._backends import DType, Native
from anypca._model.projection import Projection


class Affine(NamedTuple):
    """Scores are ``(x - origin) @ weight.T + bias``, or ``x @ weight.T + whole_bias``.

    The second keeps its digits only for a mild mean. See `Projection.bears_bias`.
    """

    weight: Native
    origin: Native
    bias: Native
    whole_bias: Native
    #: The axes that turn ZCA's scores back; otherwise empty.
    turn: Native

    @classmethod
    def of(cls, projection: Projection, dtype: DType, one_product: bool = False) -> "Affine":
        """Round a projection to `dtype`. With `one_product`, `weight` includes any turn."""
        backend, mean, weight = projection.backend, projection.mean, projection.weights.T
        is_zca = projection.model.whiten == "zca"
        if is_zca and one_product:
            weight = projection.axes.T @ weight
        origin = backend.cast(mean, dtype)
        biases = [backend.dots(weight, step, -1) for step in (origin - mean, -mean)]
        turn = projection.axes if is_zca and not one_product else projection.axes[:0]
        return cls(*[backend.cast(part, dtype) for part in (weight, origin, *biases, turn)])
