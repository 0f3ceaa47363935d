"""A few of the random models that `make fuzz` tries many of."""

import framework as fw
import keras
import pytest
from random_models import random_model, trial

# Without the allocator's meter, a trial says less about the budget.
SEEDS = [1, 2, 14] if fw.has("allocator_meter") else [1]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_keeps_its_results_and_its_budget(seed):
    assert trial(seed).faults == []


@pytest.mark.costly
@pytest.mark.sample
@pytest.mark.parametrize("seed", [19, 71, 128094] if fw.has("allocator_meter") else [71])
def test_so_does_one_with_recurrent_layers(seed):
    with random_model(seed) as (model, _, _):
        assert any(isinstance(layer, keras.layers.RNN) for layer in model.layers)
    assert trial(seed).faults == []


@pytest.mark.sample
@pytest.mark.usefixtures("forced_slices")
@pytest.mark.parametrize("seed", [4, 5, 6])
def test_it_also_does_when_sliced_wherever_that_is_legal(seed):
    assert trial(seed).faults == []


@pytest.mark.needs("allocator_meter")
@pytest.mark.usefixtures("forced_slices")
@pytest.mark.parametrize("seed", [128068, 128078], ids=["merged gradients", "bfloat16"])
def test_sliced_convolutions_survive_the_rewrites_of_onednn(seed):
    assert trial(seed).faults == []
