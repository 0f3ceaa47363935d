"""A feed-forward network whose activations wait on disk, or are made again between cut points.

python examples/swap_and_cut.py
"""

import gc

import keras
import numpy as np

import lowtide


def train(x, depth, **options):
    """The loss after two steps, and the memory that the second one adds."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(x.shape[1], "tanh", name=f"dense_{i}") for i in range(depth)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    model.compile("sgd", "mse")
    if options:
        lowtide.limit(model, None, **options)  # no byte limit: do just what is asked
    model.train_on_batch(x, x)  # traces and plans
    gc.collect()  # or the previous model might be freed in mid-measurement
    with lowtide.measure() as measured:
        loss = model.train_on_batch(x, x)
    return float(loss), measured.added


def main(depth=48, rows=8192, width=256):
    x = np.random.default_rng(0).standard_normal((rows, width), dtype="float32")
    block = round(depth**0.5)
    ways = {
        "plain": {},
        "swap": {"swap": "disk", "recompute": False},  # on a GPU, swap="host"
        "cuts": {"cuts": [f"dense_{i}" for i in range(block - 1, depth - 1, block)]},
    }
    results = {name: train(x, depth, **options) for name, options in ways.items()}
    for name, (loss, added) in results.items():
        print(f"{name}: a step adds {added / 2**20:.0f} MiB, loss {loss:.6f}")
    return results


if __name__ == "__main__":
    main()
