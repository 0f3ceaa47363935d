"""Fine-tunes DistilGPT2 on real text, within a budget that the plain run exceeds.

KerasHub 0.32.0 fails on Keras 3.16 and on tokenizers 1.0, so this needs an environment of its own:

    pip install . tensorflow keras==3.15.1 keras-hub==0.32.0 tokenizers==0.22.2 safetensors
    python examples/finetune_gpt2.py [--text FILE] [--budget 2GB]
    python examples/finetune_gpt2.py --plain     the same steps without lowtide, to compare

The model comes from Hugging Face.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np

import lowtide

PRESET = "hf://distilbert/distilgpt2"


def windows(text, length, count):
    """`count` stretches of tokens in random order, as inputs and the tokens that follow them."""
    tokens = np.asarray(keras_hub.tokenizers.Tokenizer.from_preset(PRESET)(text), "int32")
    rows = tokens[: len(tokens) - len(tokens) % (length + 1)].reshape(-1, length + 1)
    if len(rows) < count:
        raise SystemExit(f"The text has {len(rows)} stretches of {length} tokens, not {count}.")
    rows = np.random.default_rng(0).permutation(rows)[:count]
    inputs = {"token_ids": rows[:, :-1], "padding_mask": np.ones_like(rows[:, :-1])}
    return inputs, rows[:, 1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--budget", default="2GB")
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()

    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    batch = options.batch_size
    x, y = windows(text, options.length, (options.steps + 1) * batch)
    held_out = {name: part[:batch] for name, part in x.items()}, y[:batch]
    x, y = {name: part[batch:] for name, part in x.items()}, y[batch:]

    keras.utils.set_random_seed(0)
    model = keras_hub.models.CausalLM.from_preset(PRESET, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(2e-5), loss, jit_compile=False)
    if not options.plain:
        lowtide.limit(model, options.budget)

    before = model.evaluate(*held_out, batch_size=1, verbose=0, return_dict=True)["loss"]
    history = model.fit(x, y, batch_size=batch, shuffle=False, callbacks=[lowtide.log_peak()])
    after = model.evaluate(*held_out, batch_size=1, verbose=0, return_dict=True)["loss"]
    print(f"measured peak {history.history['peak_bytes'][0] / 1e9:.2f} GB")
    print(f"loss on held-out text {before:.4f} -> {after:.4f}")


if __name__ == "__main__":
    main()
