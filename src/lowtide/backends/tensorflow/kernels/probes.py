"""The programs that `devices.probes` times, on TensorFlow."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.devices import synchronize
from lowtide.backends.tensorflow.graphdef.functions import Assembler
from lowtide.backends.tensorflow.swapping.movers import mover_for
from lowtide.devices.links import HOST
from lowtide.devices.probes import EXPONENTIALS, Probe, ProbeKernel

_FLOAT32 = tf.float32.as_datatype_enum


def chain(device: str, kernel: ProbeKernel, count: int, side: int, dtype: str) -> Probe:
    """Compile `count` runs of a kernel as one XLA program."""

    def repeated(first: tf.Tensor) -> tf.Tensor:
        x = first
        for _ in range(count):
            x = _barrier(_KERNELS[kernel](x, first))
        return x

    program = tf.function(repeated, autograph=False, jit_compile=True)
    with tf.device(device):
        first = tf.fill([side, side], tf.constant(1 / side, dtype))
    # A concrete function is compiled even where the user runs functions eagerly.
    return _finishing(device, program.get_concrete_function(first), first)


def copies(device: str, elements: int) -> tuple[Probe, Probe]:
    """Copy a tensor to the host, and one from it, through the nodes that a plan would use.

    An eager copy would not do: the tensor remembers it, and the second one moves nothing.
    """
    write, read = _swap_out(device), _swap_in(device)
    with tf.device(device):
        here = tf.fill([elements], 0.5)
        away = write([here])  # only what a copy has made lies in pinned memory
    return _finishing(device, write, [here]), _finishing(device, read, away)


def _swap_out(device: str) -> private.Function:
    assembler = Assembler({})
    mover = mover_for(HOST, assembler, device)
    mover.swap_out(0, (assembler.argument(_FLOAT32), _FLOAT32), [])
    assembler.result(*mover.away[0])
    return assembler.finish(0, optimize=False)


def _swap_in(device: str) -> private.Function:
    assembler = Assembler({})
    mover = mover_for(HOST, assembler, device)
    mover.away[0] = assembler.argument(_FLOAT32), _FLOAT32
    mover.swap_in(0, [])
    tensor, _ = mover.wait_in(0, _FLOAT32, [])
    assembler.result(tensor, _FLOAT32)
    return assembler.finish(0, optimize=False)


def _finishing(device: str, program: Callable[[Any], Any], argument: Any) -> Probe:
    def run() -> Any:
        with tf.device(device):
            result = program(argument)
        synchronize()
        return result

    return run


def _barrier(x: tf.Tensor) -> tf.Tensor:
    types = tf.compat.v1.AttrValue(list={"type": [x.dtype.as_datatype_enum]})
    operation = x.graph.create_op("XlaOptimizationBarrier", [x], [x.dtype], attrs={"T": types})
    return operation.outputs[0]


def _exponentials(x: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    for _count in range(EXPONENTIALS):
        x = tf.exp(-x)
    return x


def _draw(x: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    # A key that comes from the data keeps the compiler from merging the draws.
    key = _barrier(tf.cast(tf.bitcast(x[0, :1], tf.uint32), tf.uint64))
    counter, philox = tf.zeros([2], tf.uint64), tf.random.Algorithm.PHILOX.value
    return x + tf.raw_ops.StatelessRandomUniformV2(
        shape=x.shape, key=key, counter=counter, alg=philox
    )


_KERNELS: dict[ProbeKernel, Callable[[Any, Any], Any]] = {
    "product": tf.matmul,
    "scale": lambda x, _: x * 0.99,
    "exponentials": _exponentials,
    "draw": _draw,
}
