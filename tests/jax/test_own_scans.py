"""The user's own lax.scan, lax.map and fori_loop under a budget, against jax.jit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import added_by, assert_same
from jax import lax

import lowtide

STEPS, ROWS, WIDTH = 30, 256, 32
RANDOM = np.random.default_rng(0)
WEIGHTS = jnp.asarray(RANDOM.normal(0, 0.2, (STEPS, WIDTH, WIDTH)), "float32")
X = jnp.asarray(RANDOM.normal(size=(ROWS, WIDTH)), "float32")


def block(h, weight):
    return h + jnp.sin(jax.nn.gelu(h @ weight))


def stacked(weights, x, body=block, scan=lax.scan, **options):
    return scan(lambda h, weight: (body(h, weight), None), x, weights, **options)[0].mean()


def with_outputs_and_a_key(weights, x):
    def step(carry, weight):
        h, key, count = carry
        key, own = jax.random.split(key)
        h = block(h * jax.random.bernoulli(own, 0.9, h.shape), weight)
        return (h, key, count + 1), {"used": h.mean(0), "unused": h}

    (h, _, count), ys = lax.scan(step, (x, jax.random.key(0), 0), weights, reverse=True)
    return h.mean() * count + jnp.sin(ys["used"]).sum()


def nested(weights, x):
    def group(h, some):
        return lax.scan(lambda h, weight: (block(h, weight), None), h, some)[0], None

    return lax.scan(group, x, weights.reshape(10, -1, WIDTH, WIDTH))[0].mean()


def read_backwards(weights, x):
    _, hs = lax.scan(lambda h, weight: (block(h, weight),) * 2, x, weights)
    return lax.scan(lambda g, h: (block(g * h, weights[0]) / 9, None), x, hs, reverse=True)[0].sum()


def penalised(weights, x):
    return jnp.sum(jax.grad(stacked, 1)(weights, x) ** 2) * ROWS


def twice(weights, x):
    h, pull = jax.vjp(lambda w: lax.scan(lambda h, w: (block(h, w), None), x, w)[0], weights)
    return pull(h), pull(jnp.cos(h))


def gradient(loss):
    return jax.value_and_grad(loss, (0, 1))


STEPS_BY_NAME = {
    "stacked": gradient(stacked),
    "outputs and a key": gradient(with_outputs_and_a_key),
    "fori_loop": gradient(
        lambda w, x: lax.fori_loop(0, STEPS, lambda i, h: block(h, w[i]), x).mean()
    ),
    "map": gradient(lambda w, x: lax.map(lambda each: block(x, each).mean(), w).sum()),
    "inside a jit": gradient(jax.jit(stacked)),
    "own checkpoint": gradient(partial(stacked, body=jax.checkpoint(block), unroll=2)),
    "nested": gradient(nested),
    "read backwards": gradient(read_backwards),
    "second order": gradient(penalised),
    "two gradients": twice,
    "vmap": lambda w, x: jax.vmap(gradient(stacked), (None, 0))(w, x.reshape(2, -1, WIDTH)),
}


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("form", ["segments", "one_program"])
@pytest.mark.parametrize("name", STEPS_BY_NAME)
def test_a_planned_scan_gives_the_same_results(name, form, request):
    if form != "segments":
        request.getfixturevalue(form)
    step = STEPS_BY_NAME[name]
    planned = lowtide.function(step, "min", split=False)
    assert_same(planned(WEIGHTS, X), jax.jit(step)(WEIGHTS, X))
    assert any(loop.repeated for loop in lowtide.explain(planned, WEIGHTS, X).loops)


def test_stacked_layers_keep_a_fifth_of_their_memory():
    step, x = gradient(stacked), jnp.tile(X, (64, 1))
    plain = jax.jit(step).lower(WEIGHTS, x).compile().memory_analysis().temp_size_in_bytes
    planned = lowtide.function(step, WEIGHTS.nbytes + x.nbytes + plain // 5)
    assert added_by(lambda: planned(WEIGHTS, x)).added <= plain // 5


@pytest.mark.sample
@pytest.mark.parametrize("scan", [lax.scan, lowtide.scan])
def test_a_checkpoint_plans_the_scans_in_it(scan):
    x = jnp.tile(X, (8, 1))

    def memory(step):
        return step.lower(WEIGHTS, x).compile().memory_analysis().temp_size_in_bytes

    plain = jax.jit(gradient(stacked))
    planned = jax.jit(gradient(lowtide.checkpoint(partial(stacked, scan=scan), memory(plain) // 4)))
    assert_same(planned(WEIGHTS, x), plain(WEIGHTS, x))
    assert memory(planned) <= memory(plain) // 4


def test_a_print_in_a_step_runs_once_and_a_scan_that_cannot_run_again_stays():
    seen = []

    def noting(h, weight):
        jax.debug.callback(seen.append, h[0, 0])
        return block(h, weight)

    step = lowtide.function(gradient(partial(stacked, body=noting)), "min", split=False)
    jax.block_until_ready(step(WEIGHTS, X))
    jax.effects_barrier()
    assert len(seen) == STEPS
    assert lowtide.explain(step, WEIGHTS, X).loops

    def drawing(h, weight):
        return block(h * lax.rng_uniform(0.0, 1 + lax.stop_gradient(h.var()), h.shape), weight)

    step = gradient(partial(stacked, body=drawing))
    assert not lowtide.explain(step, WEIGHTS, X, budget="min").loops


def test_scans_stay_as_they_are_unless_everything_may_be_recomputed():
    step = lowtide.function(gradient(stacked), "min", recompute="cheap")
    assert not lowtide.explain(step, WEIGHTS, X).loops


@pytest.mark.costly
def test_large_steps_are_planned_and_sliced_inside():
    def attending(h, weight):
        return h + jax.nn.softmax(h @ weight @ h.T / WIDTH) @ h

    step, weights, x = gradient(partial(stacked, body=attending)), WEIGHTS[:3], jnp.tile(X, (8, 1))
    scores = len(x) ** 2 * 4
    planned = lowtide.function(step, weights.nbytes + x.nbytes + scores)
    assert_same(planned(weights, x), jax.jit(step)(weights, x))
    assert added_by(lambda: planned(weights, x)).added <= scores


@jax.tree_util.register_pytree_node_class
class Particle:
    """A pytree that is no dataclass, can be called, and has a part that is no array."""

    def __init__(self, position, name):
        self.position, self.name = position, name

    def __call__(self, weight):
        return Particle(block(self.position, weight), self.name)

    def tree_flatten(self):
        return [self.position], self.name

    @classmethod
    def tree_unflatten(cls, name, children):
        return cls(*children, name)


def test_a_registered_pytree_can_be_carried_scanned_and_stacked():
    def loss(scan, weights, x):
        def step(particle, item):
            return (particle(item.position),) * 2

        last, all_of_them = scan(step, Particle(x, "carry"), Particle(weights, "items"))
        assert (last.name, all_of_them.name) == ("carry", "carry")
        return last.position.mean() + all_of_them.position[3].mean()

    planned = gradient(partial(loss, partial(lowtide.scan, snapshots=3)))
    assert_same(planned(WEIGHTS, X), gradient(partial(loss, lax.scan))(WEIGHTS, X))


@pytest.mark.sample
@pytest.mark.parametrize("scan", [lax.scan, lowtide.scan])
def test_a_carry_may_be_sharded_by_its_type(scan):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        given = jax.device_put(WEIGHTS, jax.P()), jax.device_put(X, jax.P("rows"))
        planned = lowtide.function(gradient(partial(stacked, scan=scan)), "min")
        assert_same(planned(*given), jax.jit(gradient(stacked))(*given))
        assert lowtide.explain(planned, *given).loops[0].repeated
