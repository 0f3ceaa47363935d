"""How fast a TensorFlow device computes and copies."""

import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.devices import Device, synchronize
from lowtide.backends.tensorflow.kernels.probes import chain, copies
from lowtide.devices.calibration import fastest, measured_or_typical, remembered_rates
from lowtide.devices.probes import is_worth_timing, measure_link, measure_rates
from lowtide.graph import costs
from lowtide.graph.costs import Link, Rates

# In elements, for a CPU. Measuring takes about four square tensors, during the first step and
# within its budget. So a step of small tensors gets small squares.
_SIDE = 2048
_LAUNCHES = 200
_FUSED_ROWS = 2048


def typical_rates(device: Device) -> Rates:
    if device.card:
        return device.card.rates()
    return costs.ACCELERATOR if device.gpu else costs.CPU


def for_step(device: Device, largest: int, total: int) -> Rates:
    """Return the rates for a step, given the elements in its largest tensor and in all of them."""
    if device.card or not is_worth_timing(total, on_cpu=not device.gpu):
        return typical_rates(device)
    if device.gpu:
        return _gpu_rates(device)
    side = _SIDE if largest >= 2 * _SIDE**2 else _SIDE // 2
    return remembered_rates(f"{side} {_facts(device)}", lambda: _measure_cpu(device, side), Rates)


def host_link(device: Device) -> Link:
    """Return how fast tensors move to the host's memory and back."""
    if device.card:
        return device.card.host_link()

    def measure() -> Link:
        with private.eager_mode(), private.stop_recording():
            return measure_link(partial(copies, device.name), typical_rates(device))

    key = f"host {_facts(device)}"
    return measured_or_typical(key, measure, costs.HOST_LINK, tf.errors.OpError)


def _gpu_rates(device: Device) -> Rates:
    def measure() -> Rates:
        with private.eager_mode(), private.stop_recording():
            return measure_rates(partial(chain, device.name))

    key = f"TF32={tf.config.experimental.tensor_float_32_execution_enabled()} {_facts(device)}"
    return measured_or_typical(key, measure, costs.ACCELERATOR, tf.errors.OpError)


def _facts(device: Device) -> str:
    cards = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    facts = platform.node(), psutil.cpu_count(), threads, tf.__version__, device, list(cards)
    return repr(facts)


def _seconds(run: Callable[[], Any]) -> float:
    def finished() -> None:
        run()
        synchronize()

    return fastest(finished)


def _measure_cpu(device: Device, side: int) -> Rates:
    def launches(x: tf.Tensor) -> tf.Tensor:
        for _ in range(_LAUNCHES):
            x = tf.sin(x) * x
        return x

    with private.eager_mode(), private.stop_recording(), tf.device(device.name):
        x = tf.fill([side, side], 0.5)
        square = x[:1024, :1024]
        elements, idle = side * side, _seconds(lambda: None)
        small = tf.function(launches, autograph=False)
        tiny = tf.ones([2])

        def busy(run: Callable[[], Any]) -> float:
            total = _seconds(run)
            return max(total - idle, total / 10)

        row = x[0, :256]
        rows = tf.reshape(x, [-1, 256])  # scaling by channel is the typical cheap operation
        copy, exponentials = busy(lambda: rows * row), busy(lambda: tf.math.erfc(x))
        return Rates(
            fused_functions=_fused_functions(rows[:_FUSED_ROWS]) if device.onednn else None,
            flops=2 * square.shape[0] ** 3 / busy(lambda: square @ square),
            bandwidth=8 * elements / copy,
            launch=busy(lambda: small(tiny)) / (2 * _LAUNCHES),
            functions=elements / max(exponentials - copy, copy / 10),
            draws=elements / busy(lambda: tf.random.stateless_uniform(x.shape, (0, 0))),
        )


def _fused_functions(x: tf.Tensor) -> float:
    """Time a dense layer with tanh, which Grappler joins into one kernel, and without."""
    weights = tf.eye(x.shape[1])

    def seconds(activation: Callable[[Any], Any]) -> float:
        def dense(x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
            return activation(tf.nn.bias_add(x @ weights, bias))

        program = tf.function(dense, autograph=False).get_concrete_function(x, weights, x[0])
        return _seconds(partial(program, x, weights, x[0]))

    bare = seconds(lambda y: y)
    elements: int = x.shape.num_elements()
    return elements / max(seconds(tf.tanh) - bare, bare / 100)
