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
from anypca._labels import Labels, Level, decoded, encoded, from_plain_labels, plain_labels
from anypca._model.arrays import FACTS, ModelArrays
from anypca._options import Options, is_whole, refuse_newer
from anypca._solvers.solution import ARRAYS, Report

FORMAT, VERSION = "anypca-model", 2


def _header(model: ModelArrays) -> dict[str, Any]:
    header = {"format": FORMAT, "version": VERSION} | {name: getattr(model, name) for name in FACTS}
    return header | {"report": dataclasses.asdict(model.report)}


def plain_state(model: ModelArrays) -> dict[str, Any]:
    """Return what a pickle holds: a file's header, with the labels and arrays themselves."""
    arrays = {name: getattr(model, name) for name in (*ARRAYS, "size")}
    return _header(model) | arrays | {"feature_names": plain_labels(model.feature_names)}


def from_plain_state(state: dict[str, Any]) -> dict[str, Any]:
    refuse_newer(state["version"], VERSION, "model")
    fields = {name: state[name] for name in (*ARRAYS, "size", *FACTS)}
    names = from_plain_labels(state["feature_names"])
    return fields | {"report": Report(**state["report"]), "feature_names": names}


def write(model: ModelArrays, path: str | os.PathLike[str]) -> None:
    backend, header, names = backend_of(model.components), _header(model), model.feature_names
    header["feature_names"] = names and list(map(encoded, names))
    header["feature_levels"] = [list(map(encoded, each)) for each in getattr(names, "levels", ())]
    text = json.dumps(header)
    arrays: dict[str, Any] = {name: backend.to_numpy(getattr(model, name)) for name in ARRAYS}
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
    if header["version"] == 1:
        header |= {"version": 2, "divisor": None, "effective_rows": None, "feature_levels": []}
    if header["version"] != VERSION:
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
    Options(None, *(fields[name] for name in ("centered", "scaled", "whiten", "missing")))
    names, library = fields["feature_names"], fields["table_library"]
    if names is not None:
        levels = [Level(*map(decoded, level)) for level in header["feature_levels"]]
        names = fields["feature_names"] = Labels.of(map(decoded, names), levels)
        if len(names) != width or len(set(names)) != width:
            raise _Unusable("its column names are damaged")
    sizes = [fields[name] for name in ("divisor", "effective_rows") if fields[name] is not None]
    if (
        not is_whole(fields["n_samples"])
        or fields["n_samples"] < 2
        or not min(sizes, default=1) > 0
    ):
        raise _Unusable("its count of samples is damaged")
    if library not in ("pandas", "polars", "pyarrow") or not importlib.util.find_spec(library):
        fields["table_library"] = None
    return fields | {"report": Report(**header["report"])}
