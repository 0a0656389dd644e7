"""Where the features lie in some data, and what each of them weighs."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anypca._labels import Names, from_plain_labels, plain_labels
from anypca._options import is_whole

Axes = tuple[int | str, ...]


class Layout(NamedTuple):
    """What `feature_axes` and `feature_weight` ask for. Opening data fills in the rest."""

    axes: Axes | None = None
    shape: tuple[int, ...] | None = None
    #: The labels along each axis of a labelled array, where it has them.
    coords: tuple[Names | None, ...] | None = None
    #: As given or, once checked, float64 bytes: a compiler must be able to hash a model's facts.
    weight: Any = None
    #: Where named axes lay in the fit, counted from the end. An array without names has them there.
    numbers: tuple[int, ...] | None = None

    @classmethod
    def asked(cls, axes: Any, weight: Any) -> "Layout | None":
        if axes is None:
            return None if weight is None else cls(weight=weight)
        each = tuple(axes) if isinstance(axes, tuple | list | range) else (axes,)
        if not each or not all(is_whole(axis) or isinstance(axis, str) for axis in each):
            raise ValueError(
                f"feature_axes must be one or more axis numbers or dimension names; got {axes!r}."
            )
        return cls(tuple(a if isinstance(a, str) else int(a) for a in each), weight=weight)

    @property
    def weights(self) -> NDArray[np.float64] | None:
        return None if self.weight is None else np.frombuffer(self.weight)

    @property
    def width(self) -> int:
        """The number of columns that have a weight, or 0."""
        return len(self.weight or ()) // 8

    @property
    def kept(self) -> NDArray[np.intp] | None:
        """The columns that have a weight above 0, if any has not."""
        weights = self.weights
        return None if weights is None or weights.all() else np.flatnonzero(weights)

    @property
    def roots(self) -> NDArray[np.float64] | None:
        """What each kept column is multiplied by."""
        weights = self.weights
        return None if weights is None else np.sqrt(weights[weights > 0])

    def places(self, ndim: int) -> tuple[int, ...]:
        """Return the feature axes of an array that has no names."""
        axes = self.numbers or self.axes or (-1,)
        numbers = [axis for axis in axes if isinstance(axis, int)]
        places = tuple(axis % ndim for axis in numbers if -ndim <= axis < ndim)
        if len(set(places)) < len(axes):
            raise ValueError(
                f"feature_axes={axes} must be different axes of the data, which has {ndim}. "
                "A model takes data with the axes that it was fitted on."
            )
        return places

    def of_scores(self, ndim: int) -> "Layout | None":
        """Return the layout of scores, whose axis stands in the place of the first feature axis."""
        return (self.axes and Layout((min(self.places(ndim - 1 + len(self.axes))),))) or None

    def merges_with(self, other: "Layout") -> bool:
        """Tell whether the same columns are meant, as far as both say."""
        pairs = ((self.shape, other.shape), (self.coords, other.coords))
        return self.weight == other.weight and all(a == b or not (a and b) for a, b in pairs)

    def fits(self, width: int) -> bool:
        """Tell whether the parts of a stored layout agree with each other and with a width."""
        shape, weights = self.shape or (width,), self.weights
        sizes = zip(self.coords or [None] * len(shape), shape, strict=True)
        return (
            math.prod(shape) == width
            and len(self.axes or (-1,)) == len(shape)
            and all(labels is None or len(labels) == size for labels, size in sizes)
            and (weights is None or (len(weights) == width and are_weights(weights)))
        )


def kept_width(layout: Layout | None, width: int) -> int:
    return width if layout is None or (kept := layout.kept) is None else len(kept)


def are_weights(weights: NDArray[np.float64]) -> bool:
    return bool(np.isfinite(weights).all() and weights.min() >= 0 and weights.any())


def plain_layout(layout: Layout | None) -> Any:
    """Return a layout as the bare values that a pickle holds."""
    if layout is None:
        return None
    coords = layout.coords and tuple(map(plain_labels, layout.coords))
    return layout.axes, layout.shape, coords, layout.weight, layout.numbers


def from_plain_layout(plain: Any) -> Layout | None:
    if plain is None:
        return None
    axes, shape, coords, *rest = plain
    return Layout(axes, shape, coords and tuple(map(from_plain_labels, coords)), *rest)
