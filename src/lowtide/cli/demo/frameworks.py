"""Which framework the demo runs on."""

import importlib.util
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

from lowtide.cli.demo.training import Trainer
from lowtide.errors import UnsupportedError
from lowtide.extras import require


@dataclass(frozen=True)
class _Framework:
    title: str
    packages: tuple[str, ...]
    gpu_check: str
    """A program that fails unless the framework sees a GPU."""

    @property
    def is_installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.packages))

    @property
    def install_command(self) -> str:
        return f"pip install {' '.join(self.packages)}"

    def sees_gpu(self) -> bool:
        """Ask in another process, so that a framework that is not chosen is never loaded here."""
        check = subprocess.run([sys.executable, "-c", self.gpu_check], capture_output=True)
        return check.returncode == 0


# In the order of preference, which is the quickest to start first.
_FRAMEWORKS = {
    "torch": _Framework("PyTorch", ("torch",), "import torch; assert torch.cuda.is_available()"),
    "tensorflow": _Framework(
        "Keras on TensorFlow",
        ("tensorflow", "keras"),
        "import tensorflow as tf; assert tf.config.list_physical_devices('GPU')",
    ),
    "jax": _Framework("Keras on JAX", ("jax", "keras", "scipy"), "import jax; jax.devices('gpu')"),
}


def choose(asked: str | None) -> str:
    """Return the backend that `asked` or KERAS_BACKEND names, or else the best installed one."""
    name = asked or os.environ.get("KERAS_BACKEND", "")
    if name not in _FRAMEWORKS:
        return _best_installed()
    framework = _FRAMEWORKS[name]
    if not framework.is_installed:
        source = "--backend" if asked else "KERAS_BACKEND"
        raise UnsupportedError(
            f"{source} asks for {framework.title}, which is not installed. Choose another with "
            f"--backend, or install it with: {framework.install_command}"
        )
    return name


def _best_installed() -> str:
    installed = [name for name, framework in _FRAMEWORKS.items() if framework.is_installed]
    if not installed:
        commands = "".join(f"\n  {each.install_command}" for each in _FRAMEWORKS.values())
        raise UnsupportedError(f"The demo needs a framework. Install one with any of:{commands}")
    # Each question takes seconds, so none is asked without a choice or without a GPU's driver.
    if len(installed) > 1 and shutil.which("nvidia-smi"):
        return next((name for name in installed if _FRAMEWORKS[name].sees_gpu()), installed[0])
    return installed[0]


def title(backend: str) -> str:
    return _FRAMEWORKS[backend].title


def trainer_on(backend: str) -> Trainer:
    """Import the framework, and build the demo's model in it."""
    # OpenMP's threads spin as they wait, which makes PyTorch many times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    require(backend, backend)
    if backend == "torch":
        from lowtide.cli.demo.on_torch import TorchTrainer

        return TorchTrainer()
    os.environ["KERAS_BACKEND"] = backend
    from lowtide.cli.demo.on_keras import KerasTrainer

    return KerasTrainer()
