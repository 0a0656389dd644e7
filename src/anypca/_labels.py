"""Column labels of any type: matching them, and writing them as JSON."""

import datetime
import decimal
import importlib
import importlib.util
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

type Names = tuple[Hashable, ...]


class Level(NamedTuple):
    """What a level of a pandas index has beside its labels."""

    name: Hashable
    dtype: str
    frequency: str | None = None
    categories: Names | None = None
    ordered: bool = False


class Labels(tuple[Hashable, ...]):
    """The labels of a table's columns, with what it takes to rebuild their index."""

    levels: tuple[Level, ...] = ()

    @classmethod
    def of(cls, labels: Iterable[Hashable], levels: Iterable[Level] = ()) -> "Labels":
        made = cls(labels)
        made.levels = tuple(levels)
        return made


def plain_labels(names: Names | None) -> Any:
    """Return labels as the bare tuples that a pickle holds."""
    return names and (tuple(names), tuple(map(tuple, getattr(names, "levels", ()))))


def from_plain_labels(plain: Any) -> Labels | None:
    return None if plain is None else Labels.of(plain[0], (Level(*level) for level in plain[1]))


def listing(labels: Iterable[Any], most: int = 10) -> str:
    texts = [str(label) for label in labels]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def places(labels: Sequence[Hashable], wanted: Sequence[Hashable]) -> list[int | None]:
    """Return where each wanted label is, or None.

    Failing an equal label, one that prints the same will do, as polars and Arrow have only text.
    """
    exact = {label: index for index, label in enumerate(labels)}
    found = [exact.get(label) for label in wanted]
    if None not in found:
        return found
    taken = set(found)
    printed = {str(label): index for index, label in enumerate(labels) if index not in taken}
    pairs = zip(wanted, found, strict=True)
    return [printed.pop(str(label), None) if index is None else index for label, index in pairs]


def are_same(labels: Sequence[Hashable], wanted: Sequence[Hashable]) -> bool:
    """Tell whether these are the wanted labels, in any order."""
    return len(labels) == len(wanted) and None not in places(labels, wanted)


def column_order(
    labels: Sequence[Hashable],
    wanted: Sequence[Hashable],
    others: bool = False,
    what: str = "columns",
) -> list[int]:
    """Return where each wanted label is. Missing ones raise, as do `others` unless allowed."""
    found = places(labels, wanted)
    taken = set(range(len(labels)) if others else found)
    problems = {
        "missing": [repr(name) for name, at in zip(wanted, found, strict=True) if at is None],
        "extra": [repr(name) for index, name in enumerate(labels) if index not in taken],
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {listing(which)}" for kind, which in problems.items() if which)
        raise ValueError(
            f"The {what} differ from those of the fit ({listed}). Select the fitted ones."
        )
    return [index for index in found if index is not None]


_ISO_TYPES: dict[str, Any] = {
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
}


def encoded(label: Any) -> Any:
    """Return a label as JSON: itself, or a list that starts with the name of its type."""
    kind = type(label).__name__
    if type(label).__module__.partition(".")[0] == "pandas":
        return [kind, str(label), *_pandas_parts(label, kind)]
    if isinstance(label, np.datetime64 | np.timedelta64):
        return ["numpy", label.dtype.name, int(label.astype(np.int64))]
    if isinstance(label, np.generic) and not isinstance(label, np.longdouble):
        return encoded(label.item())
    if label is None or isinstance(label, str | int | float):
        return label
    if isinstance(label, tuple):
        return ["tuple", *map(encoded, label)]
    if isinstance(label, datetime.timedelta):
        return ["timedelta", label.days, label.seconds, label.microseconds]
    if isinstance(label, bytes):
        return ["bytes", label.hex()]
    if isinstance(label, datetime.date | datetime.time | decimal.Decimal | complex):
        return [kind, str(label)]
    return str(label)  # Rebuilding any other class would mean running code named by a file.


def _pandas_parts(label: Any, kind: str) -> list[Any]:
    if kind == "Timestamp":
        return [label.unit, getattr(label.tz, "key", None) or getattr(label.tz, "zone", None)]
    if kind == "Timedelta":
        return [label.unit]
    if kind == "Period":
        return [label.ordinal, label.freqstr]
    if kind == "Interval":
        return [encoded(label.left), encoded(label.right), label.closed]
    return []


def decoded(entry: Any) -> Any:
    """Undo `encoded`. Where pandas is not installed, its own types come back as their text."""
    if not isinstance(entry, list):
        return entry
    kind, *parts = entry
    if kind == "tuple":
        return tuple(map(decoded, parts))
    if kind == "numpy":
        return np.int64(parts[1]).astype(parts[0])
    if kind == "timedelta":
        return datetime.timedelta(*parts)
    if kind in _ISO_TYPES:
        return _ISO_TYPES[kind].fromisoformat(parts[0])
    from_text: dict[str, Any] = {"bytes": bytes.fromhex, "Decimal": decimal.Decimal}
    from_text["complex"] = complex
    if kind in from_text:
        return from_text[kind](parts[0])
    return _of_pandas(kind, *parts) if importlib.util.find_spec("pandas") else parts[0]


def _of_pandas(kind: str, text: str, *parts: Any) -> Any:
    pd = importlib.import_module("pandas")
    if kind == "Timestamp":
        moment = pd.Timestamp(text).as_unit(parts[0])
        return moment.tz_convert(parts[1]) if parts[1] else moment
    if kind == "Timedelta":
        return pd.Timedelta(text).as_unit(parts[0])
    if kind == "Period":
        return pd.Period(ordinal=parts[0], freq=parts[1])
    if kind == "Interval":
        return pd.Interval(decoded(parts[0]), decoded(parts[1]), parts[2])
    return {"NaTType": pd.NaT, "NAType": pd.NA}.get(kind, text)
