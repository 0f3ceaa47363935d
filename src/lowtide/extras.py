"""Libraries that only some features need."""

import importlib
from types import ModuleType

from lowtide.errors import UnsupportedError

# What to install for each feature. lowtide is not on PyPI, so errors name these.
LIBRARIES = {
    "tensorflow": "tensorflow keras",
    "tf-keras": "tensorflow tf_keras",
    "jax": "jax",
    "torch": "torch",
    "files": "h5py pyarrow",
    "dask": '"dask[array,distributed]"',
    "plot": "matplotlib",
}


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise UnsupportedError with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"This needs {module}, which cannot be imported ({error}). "
            f"Install it with: pip install {LIBRARIES[extra]}"
        ) from error
