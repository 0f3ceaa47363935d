"""Tunes a simulator of a damped oscillator that feeds on its own output, within a budget.

python examples/tune_simulator.py [FOLDER]    a second run with the same folder resumes
"""

import sys
import tempfile

import keras
import keras_tuner
import numpy as np
import tensorflow as tf

import lowtide

DT = 0.05


def trajectories(count, steps):
    """Forces, and the positions and velocities that follow. Each is (steps, count, 1)."""
    forces = np.random.default_rng(0).normal(size=(steps, count, 1))
    position, velocity, path = np.ones((count, 1)), np.zeros((count, 1)), []
    for force in forces:
        velocity = velocity + DT * (force - position - 0.3 * velocity)
        position = position + DT * velocity
        path.append((position, velocity))
    return [tf.constant(series, tf.float32) for series in (forces, *np.stack(path, 1))]


def build(hp):
    """From position, velocity and force to the next position and velocity."""
    inputs = [keras.Input((1,), name=name) for name in ("position", "velocity", "force")]
    h = keras.layers.Concatenate()(inputs)
    for _ in range(2):
        h = keras.layers.Dense(hp.Choice("width", [16, 64, 256, 4096]), "tanh")(h)
    rates = [keras.layers.Dense(1, kernel_initializer="zeros")(h) for _ in range(2)]
    return keras.Model(inputs, [old + DT * rate for old, rate in zip(inputs, rates, strict=False)])


class Search(lowtide.tuner.Budgeted, keras_tuner.RandomSearch):
    def run_trial(self, trial, data, epochs):
        model = self.hypermodel.build(trial.hyperparameters)  # comes back limited
        optimizer = keras.optimizers.Adam(trial.hyperparameters.Choice("rate", [1e-2, 3e-3]))

        def advance(state, item):
            force, *truth = item
            state = model([*state, force], training=True)
            return state, tf.reduce_mean(tf.square(tf.stack(state) - tf.stack(truth)))

        @lowtide.function(self.budget)  # the whole step, with the scan inside it
        def train_step(data):
            start = [tf.ones_like(data[0][0]), tf.zeros_like(data[0][0])]
            with tf.GradientTape() as tape:
                _, errors = lowtide.scan(advance, start, data)
                loss = tf.reduce_mean(errors)
            weights = model.trainable_variables
            optimizer.apply(tape.gradient(loss, weights), weights)
            return loss

        losses = [float(train_step(data)) for _ in range(epochs)]
        # Keras Tuner ignores on_epoch_end: save the weights yourself, and return the objective.
        self.save_model(trial.trial_id, model)
        return {"loss": losses[-1]}


def main(folder, trials=6, epochs=30, steps=400):
    search = Search(
        build,
        "loss",
        max_trials=trials,
        seed=1,
        budget="40MB",
        directory=folder,
        project_name="oscillator",
    )
    search.search(trajectories(256, steps), epochs)
    for trial in search.oracle.trials.values():
        peak = trial.metrics.get_last_value(lowtide.tuner.PEAK) / 1e6
        outcome = (trial.message or f"loss {trial.score:.4f}").splitlines()[0]
        print(f"{trial.hyperparameters.values}: peak {peak:.0f} MB, {outcome}")
    return search.get_best_models()[0]


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp()).summary()
