"""What the tests of Flax and Equinox share. Each activation takes 256 KiB."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import lowtide

WIDTH, DEPTH, STEPS = 16, 2, 3
X = jnp.asarray(np.random.default_rng(0).normal(size=(4096, WIDTH)), "float32")
# Adam would turn the rounding errors in a gradient that is zero into whole steps.
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def loss_of(y):
    return jnp.mean((y - X) ** 2)


def assert_same(actual, expected):
    """Compare two pytrees by their leaves' paths and values."""
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves_with_path(expected), strict=True)
    for (path, got), (expected_path, wanted) in pairs:
        assert path == expected_path
        if not isinstance(wanted, jax.Array):
            assert (type(got), got) == (type(wanted), wanted), path
        elif jnp.issubdtype(wanted.dtype, jnp.floating):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=str(path))
        else:
            assert (got == wanted).all(), path


def assert_recomputes(planned, *example):
    report = lowtide.explain(planned, *example)
    assert report.recomputed > 0
    assert report.peak < report.plain_peak


def assert_repeats_layers(jitted, *example):
    """The program has more tanh operations than the model has layers."""
    assert jitted.lower(*example).as_text().count("stablehlo.tanh") > DEPTH
