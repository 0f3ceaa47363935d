"""Memory as TensorFlow's allocator sees it."""

import pytest
import zoo
from processes import run_python


def test_a_model_trains_under_an_allocator_too_small_for_its_plain_step():
    code = """
        import sys; sys.path.insert(0, sys.argv[1])
        import lowtide, zoo
        model, x, y = zoo.chain(batch=8192, depth=48)
        for budget in ("150MB", "auto"):
            lowtide.limit(model, budget).fit(x, y, len(x), verbose=0)
        print(int(model.optimizer.iterations))
    """
    folder = zoo.__file__.removesuffix("zoo.py")
    cap = 350_000_000
    assert cap < 48 * 8192 * 256 * 4  # the activations that a plain step keeps
    assert run_python(code, folder, TF_MKL_ALLOC_MAX_BYTES=str(cap)).split() == ["2"]


@pytest.mark.slow
def test_a_large_slice_of_a_draw_takes_what_was_estimated():
    # For smaller slices, the allowance for the pool would hide a second copy.
    code = """
        import lowtide, tensorflow as tf
        tf.zeros(2**28)  # a pool with one large region hands out just what is asked for
        for shape in (8, 8192, 4096), (2, 16384, 8191), (1, 32771, 8191):
            def step(seed):
                return tf.reduce_sum(tf.random.stateless_uniform(shape, seed), (0, 2))
            seed, planned = tf.constant([1, 2]), lowtide.function(step, "900MB")
            with lowtide.measure() as measured:
                planned(seed)
            print(measured.added / lowtide.explain(step, seed, budget="900MB").peak)
    """
    shares = list(map(float, run_python(code).split()))
    assert len(shares) == 3
    assert 0.6 < min(shares) <= max(shares) <= 1
