"""Loads .keras and .h5 files in safe mode, and says why when that fails."""

import importlib.util
import json
import os
import re
import textwrap
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any

from lowtide.extras import require
from lowtide.models.keras.private import safe_mode
from lowtide.notices import Warner

SUFFIXES = (".keras", ".h5", ".hdf5")

_UNKNOWN = re.compile(
    r"(?:Could not (?:locate|deserialize) (?:class|function) '|Unknown [\w ]+: '|layer=(?=\S+ of))"
    r"([^' ]+)"
)
_LONGEST_CAUSE = 300  # Keras appends the model's whole configuration
_OWN_LOADER = "give a module:function that loads the model itself"


def import_keras() -> ModuleType:
    """Import Keras, on the backend that it is set to use."""
    if (backend := os.environ.get("KERAS_BACKEND")) in ("jax", "torch"):
        require(backend, backend)
    return require("keras", "tensorflow")


def load(path: Path, compile: bool) -> Any:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    version = _archive_version(path) if path.suffix == ".keras" else _hdf5_version(path)
    is_legacy = version.startswith("2.") and importlib.util.find_spec("tf_keras")
    keras = require("tf_keras", "tf-keras") if is_legacy else import_keras()
    try:
        return _load_safely(keras, path, compile)
    except Exception as error:
        if not compile:
            raise ValueError(f"Cannot load {path}: {_cause(error, version, keras)}") from error
        cause = _cause(error, version, keras)
    model = load(path, compile=False)
    Warner()("compile", f"the loss and optimizer in {path} are left out: {cause}")
    return model


def _load_safely(keras: ModuleType, path: Path, compile: bool) -> Any:
    with safe_mode(keras):
        return keras.models.load_model(str(path), compile=compile, safe_mode=True)


def _archive_version(path: Path) -> str:
    """Return the version of Keras that wrote a .keras file."""
    try:
        if path.is_dir():
            metadata = (path / "metadata.json").read_bytes()
        else:
            with zipfile.ZipFile(path) as archive:
                metadata = archive.read("metadata.json")
    except zipfile.BadZipFile as error:
        raise ValueError(_unreadable(path)) from error
    except (KeyError, FileNotFoundError) as error:
        raise ValueError(f"{path} holds no Keras model: it has no metadata.json.") from error
    return str(json.loads(metadata).get("keras_version", ""))


def _hdf5_version(path: Path) -> str:
    try:
        file = require("h5py", "files").File(path)
    except OSError as error:
        raise ValueError(_unreadable(path)) from error
    with file:
        if "model_config" not in file.attrs:
            raise ValueError(
                f"{path} holds weights or data, but no model. Save one with model.save(...), or "
                "give a module:function that builds it."
            )
        version = file.attrs.get("keras_version", "")
    return version.decode() if isinstance(version, bytes) else str(version)


def _unreadable(path: Path) -> str:
    with path.open("rb") as file:
        kind = {b"PK\x03\x04": ".keras", b"\x89HDF": ".h5", b"": "empty"}.get(file.read(4))
    if kind is None:
        return f"{path} is not a Keras model: it is neither a zip archive nor an HDF5 file."
    if kind == "empty":
        return f"{path} is empty. Copy or save it again."
    if (kind == ".keras") == (path.suffix == ".keras"):
        return f"{path} is truncated or damaged. Copy or save it again."
    return f"{path} is in the {kind} format. Rename it to {path.with_suffix(kind).name}."


def _cause(error: Exception, version: str, keras: ModuleType) -> str:
    text = str(error)
    if "safe_mode" in text or "unsafe_deserialization" in text:
        return (
            "it holds a Python lambda, which safe mode does not run. "
            f"If you trust the file, {_OWN_LOADER}."
        )
    if version.startswith("2.") and not hasattr(keras, "__internal__"):
        return f"Keras {version} wrote it, and Keras 3 cannot read it. Run: pip install tf_keras"
    if unknown := _UNKNOWN.findall(text):
        return (
            f"it uses {unknown[-1]!r}, a custom layer or object that the file does not define. "
            f"To supply it, {_OWN_LOADER}."
        )
    return textwrap.shorten(text.rpartition("Exception encountered: ")[2], _LONGEST_CAUSE)
