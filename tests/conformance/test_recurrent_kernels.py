"""Recurrent layers that Keras runs with cuDNN, for which a loop of plain operations stands in."""

import importlib

import framework as fw
import keras
import numpy as np
import pytest
from helpers import assert_same, numbers
from keras import layers

import lowtide
from lowtide.runtime.loops.choices import Choice, traced_with

ROWS, STEPS, WIDTH, UNITS = 5, 14, 3, 4  # four stretches of three steps, and two that are left
X = numbers(ROWS, STEPS, WIDTH)
MASK = np.arange(STEPS) < np.array([[14], [13], [7], [3], [1]])


def cudnn_on_tensorflow(monkeypatch, lengths):
    import tensorflow as tf

    def kernel(input, input_h, input_c, params, rnn_mode, sequence_lengths, **_):
        """It has cuDNN's interface and its treatment of padding, but a simpler cell."""
        lengths.append(input.shape[1])
        weight = tf.reshape(params[: WIDTH * UNITS], (WIDTH, UNITS))
        h, outputs = input_h[:, 0], []
        c = input_c[:, 0] if rnn_mode == "lstm" else h
        for at, x in enumerate(tf.unstack(input, axis=1)):
            is_step = (at < sequence_lengths)[:, None]
            c = tf.where(is_step, tf.sin(h) + (c if rnn_mode == "lstm" else h) / 2 + x @ weight, c)
            h = tf.where(is_step, tf.tanh(c), h)
            outputs.append(tf.where(is_step, h, 0))
        return tf.stack(outputs, 1), h[:, None], c[:, None], None, None

    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", kernel)


def cudnn_on_jax(monkeypatch, lengths):
    from jax.experimental import rnn

    def kernel(x, h, c, weights, seq_lengths, **sizes):
        lengths.append(x.shape[1])
        layout = (sizes[name] for name in ("input_size", "hidden_size", "num_layers"))
        parts = rnn.unpack_lstm_weights(weights, *layout, sizes["bidirectional"])
        return rnn.lstm_ref(x, h, c, *parts, seq_lengths, **sizes)

    monkeypatch.setattr(rnn, "lstm", kernel)


def cudnn_on_torch(monkeypatch, lengths):
    from keras.src.backend.torch import rnn

    def kernel(inputs, *rest, portable=rnn._fallback_lstm):
        lengths.append(inputs.shape[1])
        return portable(inputs, *rest)

    monkeypatch.setattr(rnn, "_fallback_lstm", kernel)


@pytest.fixture
def lengths(monkeypatch):
    """Let Keras believe in a GPU, and list the length of each sequence that cuDNN is traced for."""
    module = importlib.import_module(f"keras.src.backend.{fw.BACKEND}.rnn")
    check = "_is_cuda_cudnn_available" if fw.BACKEND == "torch" else "_is_gpu_available"
    monkeypatch.setattr(module, check, lambda: True)
    found = []
    stand_ins = {"tensorflow": cudnn_on_tensorflow, "jax": cudnn_on_jax, "torch": cudnn_on_torch}
    stand_ins[fw.BACKEND](monkeypatch, found)
    return found


@pytest.fixture
def drafted(monkeypatch):
    """Trace every step as the first draft for a budget does."""

    def as_draft(_, *rest):
        return traced_with(Choice(repeats=1, keeps_kernels=True), *rest)

    monkeypatch.setattr("lowtide.transforms.candidates.traced_with", as_draft)


BOTH = {"return_sequences": True, "return_state": True}
# Each has whether it gets a mask, and the lengths that the kernel then runs on.
CASES = {
    "last output": (lambda: layers.LSTM(UNITS, use_cudnn=True), False, {3, 2}),
    "backwards": (lambda: layers.LSTM(UNITS, go_backwards=True), False, {3, 2}),
    "sequences": (lambda: layers.LSTM(UNITS, **BOTH), False, {3, 2}),
    "both ways": (lambda: layers.Bidirectional(layers.LSTM(UNITS, **BOTH)), False, {3, 2}),
}
if fw.BACKEND == "tensorflow":
    CASES["padding"] = lambda: layers.GRU(UNITS, **BOTH), True, {3, 2}
    CASES["padding backwards"] = lambda: layers.LSTM(UNITS, go_backwards=True, **BOTH), True, {3, 2}
if fw.BACKEND == "jax":
    CASES["in the inputs' order"] = (
        lambda: layers.LSTM(UNITS, go_backwards=True, **BOTH),
        False,
        {14},
    )


@pytest.mark.sample(every=3)
@pytest.mark.usefixtures("drafted")
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize("case", CASES)
def test_cudnn_on_stretches_gives_what_it_gives_on_the_whole(case, lengths):
    make, is_masked, expected_lengths = CASES[case]
    layer = make()
    layer.build(X.shape)

    def run(x):
        made = keras.tree.flatten(layer(x, mask=fw.constant(MASK) if is_masked else None))
        return sum(fw.total(fw.sin(y * numbers(*y.shape))) for y in made), made

    expected = fw.with_gradients(run, [layer])(fw.constant(X))
    assert set(lengths) == {STEPS}
    lengths.clear()
    planned = lowtide.function("min" if fw.has("eager") else "1GB")  # or its Python runs as it is
    assert_same(fw.with_gradients(run, [layer], planned)(fw.constant(X)), expected)
    assert set(lengths) == expected_lengths
