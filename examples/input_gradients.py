"""Which columns does a trained model rely on? Only 3 and 7 matter to the target here."""

import tempfile
from pathlib import Path

import keras
import numpy as np

import lowtide


def main(rows=500_000):
    x = np.random.default_rng(0).normal(size=(rows, 20)).astype("float32")
    y = 2 * x[:, 3] - np.tanh(x[:, 7])

    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((20,)), dense(32, activation="tanh"), dense(1)])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(x[:20_000], y[:20_000], batch_size=100, epochs=3, verbose=0)

    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "rows.npy"), x)
        # From file to file in constant memory. If it is interrupted, the same call resumes.
        out = lowtide.input_gradients(
            model, Path(folder, "rows.npy"), out=Path(folder, "grads.npy")
        )
        means = np.abs(np.load(out)).mean(axis=0)

    ranking = np.argsort(-means)
    for column in ranking[:4]:
        print(f"column {column:2}: mean |gradient| {means[column]:.3f}")
    return ranking


if __name__ == "__main__":
    main()
