"""What the user asked for, checked once."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np

type NComponents = int | float | Literal["mle", "threshold", "parallel"] | None
type Whiten = bool | Literal["zca"]

SOLVERS = ("auto", "covariance", "gram", "krylov", "svd", "randomized")
#: The widest square matrix that is ever formed: 2 GB in float64.
MAX_SQUARE = 16_384
_RULES = ("mle", "threshold", "parallel")
_CHOSEN = (str, bool, np.bool_)


class Sketch(NamedTuple):
    """Settings of the randomized solver."""

    oversamples: int = 10
    iterations: int | None = None
    orthogonalise: bool = True


def is_whole(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def check_whole(name: str, value: Any, least: int = 0) -> int:
    if not is_whole(value) or value < least:
        raise ValueError(f"{name} must be a whole number from {least} up; got {value!r}.")
    return int(value)


def check_eps(eps: Any) -> float:
    if not ((type(eps) is float or isinstance(eps, Real)) and 0 <= float(eps) < math.inf):
        raise ValueError(f"eps is added to variances, and must be a number from 0 up; got {eps!r}.")
    return float(eps)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, _CHOSEN) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}; got {value!r}.")


def refuse_too_wide(width: int) -> None:
    if width > MAX_SQUARE:
        raise ValueError(
            f"One pass over {width} columns needs a {width} x {width} matrix "
            f"({8 * width**2 / 1e9:.1f} GB); the limit is {MAX_SQUARE} columns. Give fit or "
            "fit_batches a count of components and data that can be read again: a list of batches, "
            "a DataLoader, or a memory map, HDF5, zarr or Dask array."
        )


def refuse_newer(version: int, known: int, what: str) -> None:
    if version > known:
        raise ValueError(
            f"This {what} was pickled in format version {version}, and this anypca reads up to "
            f"{known}. Upgrade anypca."
        )


@dataclass(slots=True)
class Options:
    """The options of `anypca.fit`."""

    n_components: Any = None
    center: bool = True
    scale: bool = False
    whiten: Whiten = False
    missing: str = "raise"
    solver: str = "auto"
    tol: float | None = None
    seed: int = 0
    sketch: Sketch = Sketch()  # noqa: RUF009
    eps: float = 0.0
    #: Axes to start from, of any library. They change only the time, so no pickle holds them.
    start: Any = None

    def __post_init__(self) -> None:
        check_choice("center", self.center, (True, False))
        check_choice("scale", self.scale, (True, False))
        check_choice("whiten", self.whiten, (True, False, "zca"))
        check_choice("missing", self.missing, ("raise", "mean", "em"))
        check_choice("solver", self.solver, SOLVERS)
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= self.tol < math.inf):
            raise ValueError(f"tol must be None or a number from 0 up; got {self.tol!r}.")
        self.tol = self.tol and float(self.tol)
        check_whole("seed", self.seed)
        self.eps = check_eps(self.eps)
        self.whiten = "zca" if self.whiten == "zca" else bool(self.whiten)
        wanted = self.n_components
        if is_whole(wanted) and wanted >= 0:
            self.n_components = int(wanted)
        elif isinstance(wanted, (float, np.floating)) and 0 < wanted < 1:
            self.n_components = float(wanted)
        elif not (wanted is None or (isinstance(wanted, str) and wanted in _RULES)):
            raise ValueError(
                "n_components must be a count, a fraction strictly between 0 and 1, 'mle', "
                f"'threshold', 'parallel', or None for all; got {wanted!r}."
            )

    def plain(self) -> tuple[Any, ...]:
        """Return the options as the bare values that a pickle holds."""
        shape = (self.n_components, self.center, self.scale, self.whiten, self.missing)
        return (*shape, self.solver, self.tol, self.seed, tuple(self.sketch), self.eps)

    @classmethod
    def from_plain(cls, plain: tuple[Any, ...]) -> "Options":
        fields: list[Any] = [*plain[:8], Sketch(*plain[8]), *plain[9:]]
        return cls(*fields)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        Options.__init__(self, **state[1])  # Release 0.1 pickled the object, with fewer fields.

    @property
    def fraction(self) -> float | None:
        return self.n_components if isinstance(self.n_components, float) else None

    @property
    def fixed_count(self) -> bool:
        """Whether the number of components is known without looking at the data."""
        return self.n_components is None or isinstance(self.n_components, int)

    def count(self, n_samples: int, n_features: int) -> int:
        """Return the most components that may be kept, or refuse a request for more."""
        at_most = min(n_samples, n_features)
        if not isinstance(self.n_components, int):
            return at_most
        if self.n_components > at_most:
            raise ValueError(
                f"n_components={self.n_components} must be between 0 and "
                f"min(n_samples, n_features)={at_most}. Ask for fewer, or pass None for all."
            )
        return self.n_components
