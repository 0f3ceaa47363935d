"""The known faults under XLA if the backend has it, with Keras's plain step as the reference."""

from functools import partial

import framework
import keras
import numpy as np
import pytest
from fault_cases import CASES, unwrapped
from helpers import assert_recomputed, assert_same, state, status_lines

import lowtide

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")

INAPPLICABLE = {"stateful_random"}  # it is TensorFlow's, and XLA ignores the seeds of such draws
if not framework.has("unbounded_loops"):
    INAPPLICABLE.add("block_in_while_loop")
if framework.has("eager"):  # plain autograd refuses a change to a variable that it has saved
    INAPPLICABLE.add("variable_read_then_written")


def train(case, prepare=unwrapped, wrap=unwrapped):
    x, y = map(np.concatenate, zip(*case.batches(3), strict=True))
    losses = []
    record = keras.callbacks.LambdaCallback(on_batch_end=lambda i, logs: losses.append(dict(logs)))
    with case.seeded(keras):
        model = case.model(keras, wrap)
        model.compile(case.optimizer(keras), "mse", jit_compile=framework.has("xla"))
        prepare(model).fit(x, y, len(x) // 3, shuffle=False, verbose=0, callbacks=[record])
    return {"losses": losses, **state(model)}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=pytest.mark.needs(*case.needs))
        for case in CASES
        if case.name not in INAPPLICABLE
    ],
)
@pytest.mark.parametrize(
    "form",
    ["segments", pytest.param("one_program", marks=pytest.mark.needs("xla")), "forced_slices"],
)
@pytest.mark.sample(every=10)
def test_known_fault(case, form, capsys, request):
    if form != "segments":
        request.getfixturevalue(form)
    expected = train(case)
    swaps = case.name == "block_in_while_loop"  # XLA's own fusion leaves nothing to recompute
    options = {"budget": None, "swap": "disk"} if swaps else {"budget": "min"}
    assert_same(train(case, partial(lowtide.limit, **options)), expected, case.tolerance)
    if swaps or case.name == "batch_norm_without_backward_pass":
        assert status_lines(capsys)
    else:
        assert_recomputed(capsys)
    # TensorFlow's tapes have a file of their own.
    if (framework.has("blocks") or framework.has("eager")) and form != "one_program":
        assert_same(train(case, wrap=lowtide.checkpoint), expected, case.tolerance)
