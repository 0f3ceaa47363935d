"""Hugging Face's models, their outputs, and their Trainer."""

import copy

import pytest
import torch
import transformers
from torch_models import assert_same

import lowtide

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {**SIZES, "intermediate_size": 64}
IDS = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
MODELS = {
    "GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **IDS)),
    "Llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**WIDE, **IDS, num_key_value_heads=2)
    ),
    "BERT": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**WIDE)),
    "T5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            **SIZES, d_kv=8, d_ff=64, num_decoder_layers=2, decoder_start_token_id=0
        )
    ),
}


def batch(is_padded):
    tokens = torch.randint(2, 96, (8, 32))
    mask = (torch.arange(32) < torch.randint(20, 33, (8, 1))).long()
    if not is_padded:
        return {"input_ids": tokens, "labels": tokens}
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }


def train(name, prepare, is_padded):
    torch.manual_seed(0)
    model = MODELS[name]().train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(given):
        made = model(**given)
        made.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return made

    step = prepare(model, step)
    made = [step(batch(is_padded)) for _ in range(2)][-1]
    return type(made), list(made), (made.loss, made["logits"], model.state_dict(), torch.rand(2))


WAYS = {
    "limit": lambda model, step: lowtide.limit(model, "min") and step,
    "function": lambda model, step: lowtide.function(step, "min"),
}


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_model_trains_as_in_eager_mode(name, way, is_padded):
    *kind, actual = train(name, WAYS[way], is_padded)
    *expected_kind, expected = train(name, lambda model, step: step, is_padded)
    assert kind == expected_kind
    assert_same(actual, expected, tolerance=1e-5)


def test_a_setting_in_the_configuration_is_not_stale():
    model, given = lowtide.limit(MODELS["GPT-2"](), "min"), batch(is_padded=False)
    assert model(**given).past_key_values.get_seq_length() == 32
    model.config.use_cache = False
    assert model(**given).past_key_values is None


def test_a_limited_model_generates_and_saves_as_a_plain_one(tmp_path):
    plain = MODELS["GPT-2"]().eval()
    model, prompt = lowtide.limit(copy.deepcopy(plain), 1), torch.tensor([[5, 6, 7]])
    assert_same(model.generate(prompt, max_new_tokens=3), plain.generate(prompt, max_new_tokens=3))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(loaded(prompt).logits, plain(prompt).logits)


@pytest.mark.filterwarnings("ignore:lowtide. this step needs")
@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.costly)])
def test_the_trainer_trains_as_without_a_limit(tmp_path, capsys, bf16):
    def fit(budget):
        torch.manual_seed(0)
        model, given = MODELS["GPT-2"](), batch(is_padded=True)
        rows = [{name: part[i] for name, part in given.items()} | {"unused": 0} for i in range(8)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=2,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            bf16=bf16,
            disable_tqdm=True,
        )
        model = lowtide.limit(model, budget) if budget else model
        loss = transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
        return loss, model.state_dict()

    actual = fit("min")
    assert "estimated peak" in capsys.readouterr().err
    assert_same(actual, fit(None), tolerance=1e-3 if bf16 else 1e-5)


def test_microbatch_joins_a_models_output():
    model, tokens = MODELS["GPT-2"]().eval(), batch(is_padded=False)["input_ids"]
    joined = lowtide.microbatch(model, 3)(tokens, use_cache=False)
    assert_same(joined.logits, model(tokens).logits, tolerance=1e-5)


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("way", WAYS)
def test_one_trace_serves_dynamically_padded_batches(name, way):
    def fit(prepare):
        torch.manual_seed(0)
        model, runs = MODELS[name]().train(), []
        note = runs.append
        model.get_output_embeddings().register_forward_hook(lambda *_: note(None))

        def step(given):
            loss = model(**given).loss
            loss.backward()
            gradients = [each.grad for each in model.parameters()]
            model.zero_grad()
            return loss.detach(), gradients

        step, results = prepare(model, step), []
        for length in 29, 27, 25, 30, 22:
            runs.clear()
            given = batch(is_padded=True).items()
            results.append(step({key: each[:, :length].clone() for key, each in given}))
        return results, runs

    actual, last_runs = fit(WAYS[way])
    assert_same(actual, fit(lambda model, step: step)[0], tolerance=1e-5)
    assert not last_runs
