"""Fine-tune distilgpt2 with Hugging Face's Trainer, and resume the run from its halfway point.

pip install ".[torch]" transformers accelerate
python examples/torch_finetune.py --steps 6
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer

MODEL, LENGTH = "distilbert/distilgpt2", 32


def passages() -> list[dict[str, torch.Tensor]]:
    """Cut a page of the language reference that comes with Python into passages."""
    text = " ".join(topics["with"].split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]


def run(folder: str, steps: int, blocks: int, checkpoint: str | None = None) -> float:
    """Train the last blocks of a new copy of the model, and return the averaged weights' loss."""
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    model.transformer.h[-blocks:].requires_grad_()  # Frozen parameters cost no state.
    adamw = to.AdamW(lr=3e-4, exclude_from_weight_decay=["bias", "ln_"])
    stack = to.MovingAverage(to.ClipByGlobalNorm(adamw, max_norm=1.0), average_decay=0.5)
    optimizer = TorchOptimizer(model.named_parameters(), stack)
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=max(steps // 2, 1),
        per_device_train_batch_size=2,
        max_grad_norm=0,  # The stack clips.
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    data = passages()
    # The Trainer adds its own scheduler, which lowers the rate to zero.
    trainer = Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    if not checkpoint:
        print(f"loss before: {trainer.evaluate(data[:4])['eval_loss']:.6f}")
    trainer.train(resume_from_checkpoint=checkpoint)
    with optimizer.eval_params():
        return float(trainer.evaluate(data[:4])["eval_loss"])


def main() -> None:
    """Print the loss of a whole run, and of one resumed from its checkpoint."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--blocks", type=int, default=6, help="how many of the six to train")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(f"loss after: {run(folder, given.steps, given.blocks):.6f}")
        halfway = f"{folder}/checkpoint-{max(given.steps // 2, 1)}"
        print(f"loss when resumed: {run(folder, given.steps, given.blocks, halfway):.6f}")


if __name__ == "__main__":
    main()
