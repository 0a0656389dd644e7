"""Opens the pickles of release 0.1, which name private paths and hold private objects.

These must stay importable too: `_backends.backend_of`, `_estimator.PCA`, `_estimator._Fitted`,
`_model.assemble`, `_options.Options`, `_options.Sketch` and `_solvers.solution.Report`.
"""

import sys
import types
from typing import Any


class _Count(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_Count":
        return super().__new__(cls, fields)


class _Statistics:
    """Takes the fields of the class of that name."""


def register(moments: type) -> None:
    """Stand in for the modules that have gone."""
    gone: dict[str, dict[str, type]] = {
        "anypca._moments": {"Moments": moments},
        "anypca._statistics": {"Count": _Count, "Statistics": _Statistics},
    }
    for name, classes in gone.items():
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(classes)


def moments_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state of `Moments` with a version, giving that of 0.1 the first."""
    if "version" in state:
        return state
    sums, names = state["_summed"], state["feature_names"]
    fields = ("count", "origin", "offset", "squares", "scatter", "unit", "present", "links")
    return {
        "version": 1,
        "n_features": state["n_features"],
        "feature_names": names and (names, ()),
        "table_library": state["_table_library"],
        "places": [state["_be"].token(), state["_home"].token()],
        "single": state["_single"],
        "gaps": state["_gaps"],
        "grain": None,
        "sums": sums and tuple(getattr(sums, name) for name in fields),
    }
