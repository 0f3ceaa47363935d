"""Runs a contender in a process of its own, one training step at a time.

Memory figures need a fresh process each. Timings need contenders to take turns, so that a
busy moment hits them all. So every contender stays alive and steps when it is told to.
"""

import contextlib
import io
import itertools
import math
import multiprocessing
import os
import re
import statistics
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np

MIB = 2**20
UNMETERED = 256 * 1024
"""The allocator does not count smaller tensors, so small weights are added to its figure."""

# Only TensorFlow's CPU allocator keeps figures. The system's are right if freed memory goes back.
ENVIRONMENTS = {
    "tensorflow": {"KERAS_BACKEND": "tensorflow"},
    "jax": {"KERAS_BACKEND": "jax", "MALLOC_MMAP_THRESHOLD_": "65536"},
    "torch": {"KERAS_BACKEND": "torch", "MALLOC_MMAP_THRESHOLD_": "65536"},
}
_starting = threading.Lock()


@dataclass
class Result:
    """Sizes are in bytes."""

    resident: int
    """Weights, optimizer state and one batch."""
    first_seconds: float
    peak: int
    budget: int | None = None
    announced: float = 0.0
    """The extra time that lowtide's status line gave, as a share."""
    seconds: list[float] = field(default_factory=list)
    added: int = 0
    """The most that a step after the first rose above its start."""

    @property
    def step_memory(self):
        return self.peak - self.resident

    @property
    def median(self):
        return statistics.median(self.seconds)


class Contender:
    """`build()` returns (model, x, y) and `prepare(model)` changes it. Both must pickle.

    For a model that is not Keras's, `train` stands in for `fit`. Unless it `is_metered`, freed
    memory stays in the process as it usually does, and counts as part of the peak.
    """

    def __init__(self, build, prepare=None, backend="tensorflow", train=None, is_metered=True):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, build, prepare, train or partial(_fit, is_metered=is_metered)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        environment = ENVIRONMENTS[backend] if is_metered else {"KERAS_BACKEND": backend}
        with _starting, mock.patch.dict(os.environ, environment):
            self._process.start()
        theirs.close()
        self.result = self._pipe.recv()
        if isinstance(self.result, Exception):
            raise self.result

    def step(self):
        self._pipe.send(True)
        seconds, peak, added = self._pipe.recv()
        self.result.added = max(self.result.added, added)
        self.result.seconds.append(seconds)
        self.result.peak = max(self.result.peak, peak)

    def close(self):
        self._process.kill()  # an orderly exit spends seconds on freeing the graphs
        self._process.join()


def race(contenders, rounds, seconds=0):
    """Step each contender in turn, for at least so many rounds and seconds, and end them."""
    end = time.perf_counter() + seconds
    for done in itertools.count():
        if done >= rounds and time.perf_counter() >= end:
            break
        for contender in contenders:
            contender.step()
    for contender in contenders:
        contender.close()
    return [contender.result for contender in contenders]


def _serve(pipe, build, prepare, train):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ["LOWTIDE_KEEP_PLANS"] = "0"  # first steps are timed with their planning
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    try:
        train(pipe, build, prepare)
    except Exception as error:
        pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


class Undisturbed:
    """Stands in for `lowtide.measure`, which gives free pages back before every step.

    This does so once, after the first step, and gives the growth of the process from there.
    """

    def __init__(self):
        self._steps = self._base = 0

    @contextlib.contextmanager
    def __call__(self, backend):
        from lowtide import backends
        from lowtide.devices import host

        if self._steps == 1:
            host.reset_peak()
            self._base = host.usage().current
        self._steps += 1
        step, began = SimpleNamespace(source="process"), time.perf_counter()
        yield step
        backends.load(backend).device.synchronize()
        step.seconds, step.added = time.perf_counter() - began, host.usage().peak - self._base


def _fit(pipe, build, prepare, is_metered):
    import keras

    import lowtide

    keras.utils.set_random_seed(0)
    model, x, y = build()
    backend = keras.backend.backend()
    # The same batch again and again, so that the input pipeline holds nothing else.
    batch = keras.ops.convert_to_tensor(x), keras.ops.convert_to_tensor(y)
    if backend == "tensorflow":
        import tensorflow as tf

        data = tf.data.Dataset.from_tensors(batch).repeat()
    else:
        data = (batch for _ in itertools.count())
    model = (prepare and prepare(model)) or model
    measure = lowtide.measure if is_metered or backend == "tensorflow" else Undisturbed()

    class Turns(keras.callbacks.Callback):
        def on_train_batch_begin(self, index, logs=None):
            self.block = measure(backend)
            self.measured = self.block.__enter__()

        def on_train_batch_end(self, index, logs=None):
            self.block.__exit__(None, None, None)
            step, first = self.measured, time.perf_counter() - began
            tensors = [*model.variables, *model.optimizer.variables]
            sizes = [math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in tensors]
            sizes += [x.nbytes, y.nbytes]
            if step.source == "process":  # where compiling would count too
                peak = sum(sizes) + step.added * bool(index)
            else:
                on_cpu = not keras.distribution.list_devices()[0].startswith("gpu")
                peak = step.peak + sum(size for size in sizes if size < UNMETERED) * on_cpu
            if index:
                pipe.send((step.seconds, peak, step.added))
            else:
                pipe.send(Result(sum(sizes), first, peak, *announced_in(said.getvalue())))
            pipe.recv()

    began = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        model.fit(data, steps_per_epoch=10**6, shuffle=False, verbose=0, callbacks=[Turns()])


def announced_in(status):
    """The budget and the extra time."""
    from lowtide.budget import parse_budget

    match = re.search(r"\(budget (.*?)\)", status)
    extra = re.search(r"about (\d+)% (more|less) time", status)
    percent = {"more": 1, "less": -1}[extra[2]] * int(extra[1]) if extra else 0
    return match and parse_budget(match[1]).amount, percent / 100
