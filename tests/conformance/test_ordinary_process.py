"""The budget on a CPU in a process whose malloc keeps freed memory, as it does by default."""

import platform

import pytest
from processes import run_python

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about its heap")

BUDGET = 128 * 2**20
# The thread that trims the heap can be late on a busy machine.
LATE = 1.15

MEASURED = """
step()
# Holes such as tracing leaves, into which the step's tensors scatter.
blocks = [bytes(size) for size in range(2**22, 2**21, -(2**14)) for size in (size, 2**17)][1::2]
with lowtide.measure() as measured:
    for _ in range(3):
        step()
print(measured.added)
"""

FIT = """
import sys, keras, lowtide
layers = [keras.layers.Dense(width, "tanh") for width in [64, 96, 128, 80] * 24]
model = keras.Sequential([keras.Input((64,)), *layers])
model.compile("adam", "mse")
lowtide.limit(model, int(sys.argv[1]), split=False)
batch = keras.ops.ones((8192, 64)), keras.ops.ones((8192, 80))
step = lambda: model.train_on_batch(*batch)
"""

TORCH = """
import sys, torch, lowtide
budget, x = int(sys.argv[1]), torch.ones(8192, 64)
def network(blocks):
    pairs = [(64, 96), (96, 128), (128, 80), (80, 64)] * blocks
    layers = (each for pair in pairs for each in (torch.nn.Linear(*pair), torch.nn.Tanh()))
    return torch.nn.Sequential(*layers)
"""

MODULE = """
model = lowtide.limit(network(24), budget, split=False)
def step():
    model.zero_grad()
    (model(x).sum() + model(x + 1).sum()).backward()
"""

# The process shrinks after a call whose gradient is never asked for.
KEPT = f"""{MODULE}
data = torch.ones(2**27)
kept = model(x[:8])
step()
del data
"""

SCAN = """
cell = network(1)
def step():
    last, _ = lowtide.scan(lambda h, _: (cell(h), None), x, None, length=100, budget=budget)
    last.sum().backward()
"""


def added_in(script):
    return int(run_python(script + MEASURED, BUDGET, TF_ENABLE_ONEDNN_OPTS="0"))


@pytest.mark.costly
def test_a_planned_step_gives_freed_memory_back():
    assert added_in(FIT) <= LATE * BUDGET


@pytest.mark.costly
@pytest.mark.needs("eager")
@pytest.mark.parametrize("script", [MODULE, KEPT, SCAN], ids=["module", "kept", "scan"])
def test_so_does_a_call_whose_gradient_comes_later(script):
    assert added_in(TORCH + script) <= LATE * BUDGET
