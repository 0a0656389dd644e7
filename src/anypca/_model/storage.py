"""The model file: an uncompressed ``.npz`` of plain arrays and a JSON header."""

import dataclasses
import importlib.util
import io
import json
import math
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from anypca._backends import HostArray, backend_of
from anypca._labels import Labels, Level, Names, decoded, encoded, from_plain_labels, plain_labels
from anypca._layout import Layout, from_plain_layout, plain_layout
from anypca._model.arrays import FACTS, ModelArrays
from anypca._options import Options, is_whole, refuse_newer
from anypca._solvers.solution import ARRAYS, Report

FORMAT, VERSION = "anypca-model", 3
#: What earlier versions lack.
_SINCE_1: dict[str, Any] = {"divisor": None, "effective_rows": None, "feature_levels": []}
_SINCE_2 = {"eps": 0.0, "layout": None}


def _header(model: ModelArrays) -> dict[str, Any]:
    header = {"format": FORMAT, "version": VERSION} | {name: getattr(model, name) for name in FACTS}
    return header | {"report": dataclasses.asdict(model.report)}


def plain_state(model: ModelArrays) -> dict[str, Any]:
    """Return what a pickle holds: a file's header, with the labels and arrays themselves."""
    arrays = {name: getattr(model, name) for name in (*ARRAYS, "size")}
    labels = {"feature_names": plain_labels(model.feature_names)}
    return _header(model) | arrays | labels | {"layout": plain_layout(model.layout)}


def from_plain_state(state: dict[str, Any]) -> dict[str, Any]:
    refuse_newer(state["version"], VERSION, "model")
    state = _SINCE_2 | state
    fields = {name: state[name] for name in (*ARRAYS, "size", *FACTS)}
    fields |= {"feature_names": from_plain_labels(state["feature_names"])}
    return fields | {
        "report": Report(**state["report"]),
        "layout": from_plain_layout(state["layout"]),
    }


def _encoded(names: Names | None) -> list[Any]:
    """Return labels and the levels of their index as JSON."""
    levels = [list(map(encoded, each)) for each in getattr(names, "levels", ())]
    return [names and list(map(encoded, names)), levels]


def _decoded(names: Any, levels: Any) -> Labels | None:
    levels = [Level(*map(decoded, level)) for level in levels]
    return None if names is None else Labels.of(map(decoded, names), levels)


def write(model: ModelArrays, path: str | os.PathLike[str]) -> None:
    backend, header, layout = backend_of(model.components), _header(model), model.layout
    header["feature_names"], header["feature_levels"] = _encoded(model.feature_names)
    arrays: dict[str, Any] = {name: backend.to_numpy(getattr(model, name)) for name in ARRAYS}
    if layout is not None:
        coords = layout.coords and list(map(_encoded, layout.coords))
        header["layout"] = {"axes": layout.axes, "shape": layout.shape, "coords": coords}
        header["layout"]["numbers"] = layout.numbers
        arrays |= {"feature_weight": layout.weights} if layout.weight else {}
    text = json.dumps(header)
    target = Path(path).resolve()
    draft = target.with_name(f".anypca-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the fields of the model in a file."""
    contents = Path(path)
    with contents.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _fields(archive, contents.stat().st_size)
        except _Unusable as error:
            cause = str(error)
        except Exception as error:  # Parsers of damaged bytes raise many kinds.
            cause = (
                f"it is cut short, damaged or not a model file ({type(error).__name__}: {error})"
            )
    raise ValueError(f"Cannot load {os.fspath(path)!r}: {cause}.")


class _Unusable(Exception):
    """The file can be read, but is no model that this version knows."""


def _array(archive: zipfile.ZipFile, name: str, file_size: int) -> HostArray:
    """Read one member. Its claims about its size are checked before memory is taken."""
    info = archive.getinfo(f"{name}.npy")
    if info.file_size > file_size:
        raise _Unusable(f"{name} claims to be larger than the file, which must not be compressed")
    with archive.open(info) as member:
        stream = io.BytesIO(member.read(info.file_size))
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize != info.file_size - stream.tell():
        raise _Unusable(f"{name} is damaged: its size does not match its shape")
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False).astype(
        dtype.newbyteorder("="), copy=False
    )


def _fields(archive: zipfile.ZipFile, file_size: int) -> dict[str, Any]:
    ours = "header.npy" in archive.namelist()
    header = json.loads(_array(archive, "header", file_size).tobytes()) if ours else {}
    if header.get("format") != FORMAT:
        raise _Unusable("it is not a model saved by anypca")
    if header["version"] in (1, 2):
        header |= _SINCE_2 | (_SINCE_1 if header["version"] == 1 else {})
    elif header["version"] != VERSION:
        raise _Unusable(
            f"it has format version {header['version']}, and this anypca reads up to {VERSION}; "
            "upgrade anypca to read newer files"
        )
    fields: dict[str, Any] = {name: _array(archive, name, file_size) for name in ARRAYS}
    *stack, count, width = fields["components"].shape
    shapes = ((count, width), (count,), (), (), (width,), (width,))
    dtype = fields["components"].dtype
    for (name, array), shape in zip(fields.items(), shapes, strict=True):
        typed = array.dtype == dtype and dtype in (np.float32, np.float64)
        if array.shape != (*stack, *shape) or not typed or np.isnan(array).any():
            raise _Unusable(f"{name} is damaged: it has the wrong shape, dtype or values")

    fields |= {name: header[name] for name in FACTS}
    shaping = [fields[name] for name in ("centered", "scaled", "whiten", "missing")]
    Options(None, *shaping, eps=fields["eps"])  # type: ignore[misc]
    names = fields["feature_names"] = _decoded(fields["feature_names"], header["feature_levels"])
    library = fields["table_library"]
    if names is not None and not len(names) == len(set(names)) == width:
        raise _Unusable("its column names are damaged")
    if (stored := fields["layout"]) is not None:
        weighted = "feature_weight.npy" in archive.namelist()
        fields["layout"] = Layout(
            stored["axes"] and tuple(stored["axes"]),
            stored["shape"] and tuple(stored["shape"]),
            stored["coords"] and tuple(_decoded(*each) for each in stored["coords"]),
            _array(archive, "feature_weight", file_size).tobytes() if weighted else None,
            stored["numbers"] and tuple(stored["numbers"]),
        )
        if not fields["layout"].fits(width):
            raise _Unusable("its feature axes or weights are damaged")
    sizes = [fields[name] for name in ("divisor", "effective_rows") if fields[name] is not None]
    if (
        not is_whole(fields["n_samples"])
        or fields["n_samples"] < 2
        or not min(sizes, default=1) > 0
    ):
        raise _Unusable("its count of samples is damaged")
    known = library in ("pandas", "polars", "pyarrow", "xarray")
    if not (known and importlib.util.find_spec(library)):
        fields["table_library"] = None
    return fields | {"report": Report(**header["report"])}
