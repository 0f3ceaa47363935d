"""Fine-tunes DistilGPT2 with Hugging Face's Trainer, within a budget that the plain run exceeds.

    pip install ".[torch]" transformers accelerate
    python examples/finetune_with_trainer.py [--text FILE] [--budget 2GB]
    python examples/finetune_with_trainer.py --plain     the same steps without lowtide, to compare

The model comes from Hugging Face.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import lowtide

NAME = "distilbert/distilgpt2"


def windows(text, length, count):
    """`count` stretches of tokens in random order. The model shifts the labels by itself."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)(text).input_ids)
    rows = tokens[: len(tokens) - len(tokens) % length].reshape(-1, length)
    if len(rows) < count:
        raise SystemExit(f"The text has {len(rows)} stretches of {length} tokens, not {count}.")
    return [{"input_ids": row, "labels": row} for row in rows[torch.randperm(len(rows))[:count]]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--budget", default="2GB")
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()

    torch.manual_seed(0)
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    batch = options.batch_size
    rows = windows(text, options.length, (options.steps + 1) * batch)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    if not options.plain:
        lowtide.limit(model, options.budget, optimizer=optimizer)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=batch,
            per_device_eval_batch_size=1,
            save_strategy="no",
        )
        data = {"train_dataset": rows[batch:], "eval_dataset": rows[:batch]}
        trainer = transformers.Trainer(model, arguments, optimizers=(optimizer, None), **data)
        before = trainer.evaluate()["eval_loss"]
        with lowtide.measure("torch") as measured:
            trainer.train()
        after = trainer.evaluate()["eval_loss"]
    weights = sum(each.nbytes for each in model.parameters())
    print(f"measured peak {(weights + measured.added) / 1e9:.2f} GB")
    print(f"loss on held-out text {before:.4f} -> {after:.4f}")


if __name__ == "__main__":
    main()
