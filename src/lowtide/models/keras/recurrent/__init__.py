"""Lets a budget reach the loops of Keras's recurrent layers, and of `TimeDistributed`.

Such a layer runs as it is in a step's first trace. Only when the step is traced again, because it
did not fit, does a planned loop take the place of the layer's own. `keras_2` and `keras_3` have the
hooks for that. The loop runs cuDNN on `stretches` where Keras has it, or else the cell on `steps`.
"""

from contextlib import AbstractContextManager

from lowtide.models.keras import hooks
from lowtide.models.keras.recurrent import keras_2, keras_3
from lowtide.runtime.patches import patched


def loops_planned() -> AbstractContextManager[None]:
    """Offer the loops of the layers that run inside this block to the step's budget."""
    return patched([*keras_2.sites(), *keras_3.sites()], hooks.disguised)
