"""Fine-tunes distilgpt2 with LoRA on a stream of Python's own manual, through TRL's SFTTrainer.

ringfold run -n 3 --restarts 1 examples/trainer_gpt2.py OUTPUT CHECKPOINTS --kill-at 3 24

CHECKPOINTS is a folder or a URL such as s3://bucket/run.
"""

import argparse
import os
import signal
import textwrap
from pydoc_data.topics import topics
from typing import Any

import datasets
import peft
import transformers
import trl

import ringfold
import ringfold.transformers

SFTTrainer = ringfold.transformers.elastic(trl.SFTTrainer)


class Faults(transformers.TrainerCallback):
    """Rank 0 kills itself, or all get notice. The log notes how many finished each step."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in options.kill_at and state.is_world_process_zero:
            os.kill(os.getpid(), signal.SIGKILL)
        if state.global_step == options.preempt_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.log_history[-1]["workers"] = group.size


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("checkpoints")
parser.add_argument("--kill-at", type=int, nargs="*", default=[], metavar="STEP")
parser.add_argument("--preempt-at", type=int, metavar="STEP")
options = parser.parse_args()

passages = textwrap.wrap(" ".join(" ".join(topics.values()).split()), 160)
texts = datasets.Dataset.from_dict({"text": passages}).train_test_split(24, seed=0)
transformers.set_seed(0)  # TRL draws LoRA's first weights before it sets the seed.
arguments = trl.SFTConfig(
    options.output,
    per_device_train_batch_size=6,  # The global batch.
    max_steps=40,
    learning_rate=2e-3,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=20,
    bf16=False,
    activation_checkpointing=False,
    disable_tqdm=True,
)
with ringfold.attach(min_workers=1) as group:
    SFTTrainer(
        "distilbert/distilgpt2",
        arguments,
        train_dataset=texts["train"].to_iterable_dataset(8).shuffle(seed=0, buffer_size=200),
        eval_dataset=texts["test"],
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True),
        callbacks=[Faults],
        group=group,
        checkpoints=options.checkpoints,
        micro_batch=2,
    ).train()
