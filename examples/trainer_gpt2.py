"""Fine-tunes distilgpt2 on Python's own manual, through Hugging Face's Trainer.

ringfold run -n 3 --restarts 2 examples/trainer_gpt2.py OUTPUT --kill-at 10 40
"""

import argparse
import os
import signal
from pydoc_data.topics import topics
from typing import Any

import transformers

import ringfold
from ringfold.transformers import Trainer  # In place of transformers.Trainer.

MODEL, TOKENS = "distilbert/distilgpt2", 48


class Faults(transformers.TrainerCallback):
    """Rank 0 kills itself at the given steps. The log notes who finished each step."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in options.kill_at and state.is_world_process_zero:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.log_history[-1]["workers"] = group.size


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--kill-at", type=int, nargs="*", default=[], metavar="STEP")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)  # To compare runs.
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout)
tokens = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"]
rows = [tokens[start : start + TOKENS] for start in range(0, 234 * 4 * TOKENS, 4 * TOKENS)]
texts = [{"input_ids": row, "labels": row} for row in rows]

arguments = transformers.TrainingArguments(
    options.output,
    per_device_train_batch_size=6,  # The global batch.
    num_train_epochs=2,
    learning_rate=1e-4,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_only_model=True,
    disable_tqdm=True,
)
with ringfold.attach(min_workers=1) as group:
    splits = {"train_dataset": texts[24:], "eval_dataset": texts[:24]}
    Trainer(model, arguments, **splits, callbacks=[Faults], group=group).train()
