"""A model's first components, with the others added to what is left out."""

from typing import Any

from anypca._at_zero import safe_inverse, safe_root
from anypca._backends import backend_of
from anypca._model.analysis import refuse_stack
from anypca._model.arrays import ModelArrays
from anypca._options import Options
from anypca._roots import bordered
from anypca._solvers.eigenpairs import Wanted


def truncated(model: ModelArrays, wanted: int | float) -> dict[str, Any]:
    """Return the arrays that change when only a count or a fraction is kept."""
    backend, xp, count = backend_of(model.components), model._xp, _count(model, wanted)
    dropped = model._parts[..., count:]
    largest = backend.detach(xp.max(dropped, axis=-1, keepdims=True))
    unit = xp.where(largest > 0, largest, 1.0)
    squares = model._with_growth((dropped / unit) ** 2, slice(count, None), unit)
    total, fixed = xp.sum(squares, axis=-1), backend.detach(squares)
    spread = xp.sum(fixed[..., :-1] ** 2, axis=-1) + fixed[..., -1] ** 2 / model.leftover_dof
    directions = backend.detach(total) ** 2 * safe_inverse(xp, spread)
    root, growth = model._own_root(), model.growth
    if growth is not None:
        lost = xp.linalg.trace(growth[..., count:, count:])[..., None]
        corner = xp.where(largest > 0, 0.0, lost)[..., None]
        growth = bordered(backend, growth[..., :count, :count], corner)
    return {
        "components": model.components[..., :count, :] * 1,
        "deviations": model.deviations[..., :count] * 1,
        "leftover": safe_root(xp, total) * unit[..., 0],
        "leftover_dof": xp.where(spread > 0, directions, 1.0),
        "root": None if root is None else root[..., :count, :count],
        "growth": growth,
    }


def _count(model: ModelArrays, wanted: int | float) -> int:
    backend, count = backend_of(model.components), Options(wanted).n_components
    if isinstance(count, float):
        refuse_stack(model, "A fraction")
        shares = backend.cast(backend.detach(model._ratios), backend.wide)
        fraction = backend.precision(model.components.dtype).beyond(count)
        count = Wanted(model.n_features, fraction).among(backend.xp, shares)
    if not isinstance(count, int) or count > model.n_components:
        raise ValueError(
            f"Cannot truncate {model.n_components} components to {wanted!r}. Pass a count or a "
            "fraction within the model's, or fit again with more."
        )
    return count
