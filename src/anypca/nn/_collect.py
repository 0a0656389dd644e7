"""`nn.collect`: the moments of a network's activations."""

import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from anypca._centring.moments import Moments, moments_of
from anypca._layout import Layout
from anypca.nn._replay import is_repeated


class Collected(dict[str, Moments]):
    """The `Moments` of each submodule that has run, by its name, as `collect` yields them.

    Attributes
    ----------
    mask : tensor or None
        True or 1 for the real rows of the calls that follow. Set it before each batch.
    """

    __module__ = "anypca.nn"

    mask: torch.Tensor | None = None

    def __missing__(self, name: str) -> Moments:
        raise KeyError(
            f"Nothing has been collected of {name!r}: it was not named, or has not been called."
        )


@contextmanager
def collect(
    module: torch.nn.Module,
    names: str | Iterable[str],
    *,
    feature_axes: Any = -1,
    inputs: bool = False,
) -> Iterator[Collected]:
    """Sum up the outputs of some submodules over all calls within a ``with`` block.

    The sums are exact, lie on the activations' device and hold no activations. A call that gives
    NaN or inf raises, and is not counted for that submodule. A DTensor gives the sums of all ranks.

    Parameters
    ----------
    module : torch.nn.Module
    names : str or iterable of str
        As in ``module.named_modules()``. Of a tuple or dict, the first tensor is taken.
    feature_axes : int or tuple of int, or a dict of those by name
        The axes that hold the features: -1 for tokens, 1 for ``(N, C, H, W)`` maps.
    inputs : bool
        Take each submodule's input in place of its output.

    Yields
    ------
    Collected
        A dict of `Moments`, with a `mask` to set for each batch.

    Examples
    --------
    >>> import anypca, torch
    >>> net = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU())
    >>> with anypca.nn.collect(net, ["0"]) as seen:
    ...     for length in (3, 5):
    ...         seen.mask = torch.arange(6).expand(10, 6) < length
    ...         _ = net(torch.randn(10, 6, 8))
    >>> seen["0"]
    Moments(n_samples=80, n_features=4)
    """
    seen, known = Collected(), dict(module.named_modules(remove_duplicate=False))
    names = dict.fromkeys([names] if isinstance(names, str) else names)
    if isinstance(feature_axes, Mapping) and (others := feature_axes.keys() - names.keys()):
        raise ValueError(f"feature_axes has the keys {sorted(others)}, which are not in names.")
    with ExitStack() as hooks:
        for name in names:
            if name not in known:
                near = difflib.get_close_matches(str(name), known, cutoff=0)
                raise ValueError(f"There is no submodule {name!r}; the nearest names are {near}.")
            axes = feature_axes.get(name, -1) if isinstance(feature_axes, Mapping) else feature_axes
            hook = functools.partial(_add, seen, name, Layout.asked(axes, None), inputs)
            if inputs:  # Before the call, which may work in place.
                handle = known[name].register_forward_pre_hook(hook, with_kwargs=True)
            else:
                handle = known[name].register_forward_hook(hook)
            hooks.callback(handle.remove)
        yield seen


def _first_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    parts = value.values() if isinstance(value, Mapping) else value
    found = map(_first_tensor, parts) if isinstance(value, Mapping | tuple | list) else ()
    return next((each for each in found if each is not None), None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _add(seen: Collected, name: str, layout: Layout, inputs: bool, _: Any, *call: Any) -> None:
    if is_repeated():
        return
    try:
        x = _first_tensor(call if inputs else call[-1])
        if x is None:
            raise ValueError("there is no tensor to collect. Name a submodule that has one.")
        # The fast path of torch's own encoder has taken the padding out already.
        x, mask = (torch.cat(x.unbind()), None) if x.is_nested else (x, seen.mask)
        part = moments_of(x, mask, "raise", layout=layout, patient=False)
        seen[name] = seen[name] + part if name in seen else part
    except ValueError as error:
        message = str(error).replace("sample_weight", "The mask")
        raise ValueError(f"In submodule {name!r}: {message}") from None
