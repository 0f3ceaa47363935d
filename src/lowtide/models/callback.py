"""`lowtide.log_peak`: each epoch's measured peak, among Keras's logs."""

import statistics
import time
from contextlib import ExitStack
from functools import cache
from typing import Any

from lowtide import backends
from lowtide.errors import UnsupportedError
from lowtide.models.keras.detect import backend_name
from lowtide.models.keras.private import packages, steps_per_execution
from lowtide.models.limit import running_step
from lowtide.transforms.measure import measure
from lowtide.transforms.plans import Estimates

PEAK = "peak_bytes"
"""The metric under which an epoch, or a tuner's trial, records its measured peak."""

_TIMED_BATCHES = 15  # of each epoch; to time one, the host has to wait for the device


class _LogPeak:
    """The callback without its base class."""

    def __init__(self) -> None:
        super().__init__()
        self._epoch = ExitStack()
        self._timed: list[tuple[float, float]] = []
        """The measured and the estimated seconds of some steps."""
        self._estimates: set[Estimates] = set()

    def set_model(self, model: Any) -> None:
        super().set_model(model)  # type: ignore[misc]
        self._backend = backend_name(model)
        self._trained = model

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._epoch.close()  # one that ended in an exception
        self._measured = self._epoch.enter_context(measure(self._backend))
        self._timed, self._estimates = [], set()

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if (step := running_step(self._trained)) and step.latest:
            self._estimates.add(step.latest)
            if len(self._timed) < _TIMED_BATCHES:
                backends.load(self._backend).device.synchronize()
                seconds = (time.perf_counter() - self._began) / steps_per_execution(self._trained)
                self._timed.append((seconds, step.latest.seconds))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._epoch.close()
        if logs is not None:
            logs[PEAK] = self._measured.peak
        if logs is not None and self._estimates:
            logs["estimated_peak_bytes"] = max(each.peak for each in self._estimates)
            medians = map(statistics.median, zip(*self._timed, strict=True))
            logs["step_seconds"], logs["estimated_step_seconds"] = medians


def log_peak() -> Any:
    """Make a Keras callback that adds "peak_bytes" to each epoch's logs, as `measure` reads it.

    A limited model also gets "estimated_peak_bytes", "step_seconds" and "estimated_step_seconds".
    List it before the callbacks that should see it, such as CSVLogger and TensorBoard.

    Example:
        >>> import keras, lowtide, numpy as np
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x, y = np.ones((8, 4)), np.ones((8, 1))
        >>> sorted(model.fit(x, y, callbacks=[lowtide.log_peak()], verbose=0).history)
        ['loss', 'peak_bytes']

    Returns:
        A callback for Keras 3 and tf_keras, whichever are imported.
    """
    if not packages():
        raise UnsupportedError("Import keras or tf_keras before calling lowtide.log_peak().")
    return _callback_class(*(package.callbacks.Callback for package in packages()))()


@cache
def _callback_class(*bases: type) -> type:
    """Make a class that suits each Keras in use. Importing lowtide imports none of them."""
    return type("LogPeak", (_LogPeak, *bases), {"__module__": __name__})
