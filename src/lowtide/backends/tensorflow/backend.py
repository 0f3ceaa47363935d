"""TensorFlow as a backend."""

from lowtide.backends.protocol import Backend
from lowtide.backends.tensorflow import memory, steps, varying
from lowtide.backends.tensorflow.input_gradients import program
from lowtide.backends.tensorflow.loops import scans
from lowtide.backends.tensorflow.tape import tapes

BACKEND = Backend(
    "tensorflow", steps, memory, loops=scans, tapes=tapes, input_gradients=program, varying=varying
)
