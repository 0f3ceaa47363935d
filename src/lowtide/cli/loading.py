"""A Keras model or a PyTorch module from the words that name it on a command line."""

import difflib
import importlib
import inspect
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowtide.cli import model_files
from lowtide.errors import LowtideError, UnsupportedError
from lowtide.models.kinds import is_model
from lowtide.runtime.user_code import users_line

FORMS = "a .keras or .h5 file, module:function, or the name of a keras.applications model"

_TORCH_SUFFIXES = ".pt", ".pth", ".ckpt", ".safetensors"


def load_model(spec: str, *, compile: bool = True, input_shape: Sequence[int] | None = None) -> Any:
    """Return the model that `spec` names: see FORMS. Files are loaded in safe mode.

    `compile` restores a file's loss and optimizer, if it has any. An application gets random
    weights, and `input_shape` if one is given.
    """
    path = Path(spec).expanduser()
    module, _, name = spec.rpartition(":")
    if path.suffix in model_files.SUFFIXES:
        return model_files.load(path, compile)
    if module and name.isidentifier():
        return _built_by(module, name)
    if spec.isidentifier() and not path.exists():
        return _application(spec, input_shape)
    if (path / "saved_model.pb").exists():
        raise ValueError(
            f"{spec} is a SavedModel, which holds no Keras training step. Save the model with "
            'model.save("model.keras"), or give a module:function that returns it.'
        )
    if path.suffix in _TORCH_SUFFIXES:
        raise ValueError(
            f"{spec} holds no code for a model. Give a function that builds the module and loads "
            "these weights, as in model.py:build."
        )
    hint = ""
    if path.suffix == ".py":
        hint = f" Name the function that returns the model: {spec}:build."
    raise ValueError(f"{spec!r} is not {FORMS}.{hint}")


def _built_by(module: str, name: str) -> Any:
    """Return a model of `module`, or call the function or the class there that makes one.

    `module` is a dotted name, as from the current folder, or a script.
    """
    folder, dotted = Path(), module
    if module.endswith(".py"):
        script = Path(module).expanduser()
        if not script.is_file():
            raise FileNotFoundError(f"There is no file {module}.")
        folder, dotted = script.parent, script.stem
    sys.path.insert(0, os.path.abspath(folder))
    try:
        members = vars(importlib.import_module(dotted))
        model = members.get(name)
        if callable(model) and not is_model(model):
            _check_takes_nothing(model, f"{module}:{name}")
            model = model()
    except LowtideError:
        raise
    except Exception as error:
        raise ValueError(
            f"{module}:{name} raised {type(error).__name__}: {error}{users_line(error)}"
        ) from error
    if not callable(members.get(name)):
        raise ValueError(f"{module} has no function {name!r}.{suggestion(name, list(members))}")
    if not is_model(model):
        raise TypeError(
            f"{module}:{name} returned {type(model).__name__}, not a Keras model or a PyTorch "
            "module."
        )
    return model


def _check_takes_nothing(build: Any, spec: str) -> None:
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise UnsupportedError(
            f"{spec} cannot be called without arguments: {error}. Name a function that takes "
            "none and returns the model."
        ) from None
    except ValueError:  # a built-in, which has no signature
        return


def _application(name: str, input_shape: Sequence[int] | None) -> Any:
    builders = dict(inspect.getmembers(model_files.import_keras().applications, inspect.isfunction))
    build = next((builders[known] for known in builders if known.lower() == name.lower()), None)
    if build is None:
        raise ValueError(f"{name!r} is not {FORMS}.{suggestion(name, list(builders))}")
    return build(weights=None, input_shape=tuple(input_shape) if input_shape else None)


def suggestion(name: str, known: list[str], closeness: float = 0.6) -> str:
    """Return a sentence with the known names that are like `name`, or "" if none is."""
    spelled = {word.lower(): word for word in known}
    close = [
        spelled[word] for word in difflib.get_close_matches(name.lower(), spelled, cutoff=closeness)
    ]
    return f" Did you mean {' or '.join(close)}?" if close else ""
