"""What the guards of all GPU libraries share."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_WAY_OUT = (
    "anypca needs room for two blocks and its solver's matrix or basis. Free some of the GPU's "
    "memory; or keep the data on the host and pass device=, which sends it a block at a time; or "
    "ask for fewer components with solver='krylov'."
)


@contextmanager
def helpful_when_out_of(memory_error: type[Exception]) -> Iterator[None]:
    """Add the way out to the library's own error, which callers may be catching."""
    try:
        with np.errstate(all="ignore"):  # The host does part of the work.
            yield
    except memory_error as error:
        if _WAY_OUT not in str(error):
            error.args = (f"{error} {_WAY_OUT}",)
        raise
