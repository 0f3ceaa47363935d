"""What the demo trains on every framework: a residual network that reads noisy digits.

Its layers are dense, because XLA's convolutions are slow on a CPU. A smooth activation and plain
SGD keep rounding errors small. A ReLU that flips, or Adam's division by tiny moments, would
magnify them until no two runs could be compared.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

Array = np.ndarray

BLOCKS = 16
WIDTH = 64
DROPOUT = 0.1
LEARNING_RATE = 0.05
CPU_ROWS = 6000
GPU_ROWS = 100_000  # with fewer, a card would mostly wait for its kernels to be launched

_NOISE = 0.3
_FONT = (
    "### .#. ### ### #.# ### ### ### ### ###",
    "#.# ##. ..# ..# #.# #.. #.. ..# #.# #.#",
    "#.# .#. ### ### ### ### ### .#. ### ###",
    "#.# .#. #.. ..# ..# ..# #.# .#. #.# ..#",
    "### ### ### ### ..# ### ### .#. ### ###",
)
_GLYPHS = ["".join(lines) for lines in zip(*map(str.split, _FONT), strict=True)]
_DIGITS = np.array([[pixel == "#" for pixel in glyph] for glyph in _GLYPHS], "float32")

CLASSES, PIXELS = _DIGITS.shape


@dataclass(frozen=True)
class Batches:
    """Images and their labels. Every pass over them gives the same ones."""

    steps: int
    rows: int

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        random = np.random.default_rng(0)
        for _ in range(self.steps):
            labels = random.integers(CLASSES, size=self.rows)
            noise = random.standard_normal((self.rows, PIXELS), "float32")
            yield _DIGITS[labels] + _NOISE * noise, labels
