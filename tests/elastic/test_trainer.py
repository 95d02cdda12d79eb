"""`ringfold.transformers.Trainer`. `make test-adapters` runs these."""

import json
import os
import signal

import numpy as np
import pytest

from tests.support.cluster import TORCH, Team
from tests.support.commands import needs
from tests.support.jobs import admit, assert_killed, die, folder, me, the_same

pytestmark = [pytest.mark.frameworks, needs("transformers")]
IMPORTS = (*TORCH, "ringfold.transformers", "transformers.models.gpt2.modeling_gpt2")

SAMPLES, LENGTH = 25, 8
STEPS = 3 * 3  # Five batches an epoch, two to a step.


def texts():
    """Their lengths differ, and the first token says which it is."""
    random = np.random.RandomState(0)
    rows = [[i, *random.randint(0, 32, LENGTH - 1).tolist()] for i in range(SAMPLES)]
    labels = [row[: 2 + i % 7] + [-100] * (6 - i % 7) for i, row in enumerate(rows)]
    return [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]


def train(
    reach=lambda trainer, point: None, is_stock=False, resume=None, options=None, **arguments
):
    import torch
    import transformers

    import ringfold.transformers

    class Reach(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            reach(trainer, "begin")

        def on_log(self, args, state, control, logs, **_):
            if state.is_world_process_zero:
                with (folder() / "log").open("a") as log:
                    print(json.dumps({"by": me(), "step": state.global_step} | logs), file=log)

    class Saving(transformers.Trainer if is_stock else ringfold.transformers.Trainer):
        def _save(self, *arguments, **options):
            reach(self, "saving")
            super()._save(*arguments, **options)

    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 32, "n_positions": LENGTH}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout))
    arguments = {
        "output_dir": folder() / ("stock" if is_stock else "out"),
        "per_device_train_batch_size": 6,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.5,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "include_num_input_tokens_seen": "all",
        "use_cpu": True,
    } | arguments
    trainer = Saving(
        model,
        transformers.TrainingArguments(**arguments),
        train_dataset=texts(),
        eval_dataset=texts()[:8],
        callbacks=[Reach, transformers.EarlyStoppingCallback(5)],
        **options or {},
    )
    trainer.train(resume)
    keys = (
        "step",
        "epoch",
        "loss",
        "eval_loss",
        "learning_rate",
        "num_input_tokens_seen",
        "total_flos",
    )
    history = [{k: v for k, v in each.items() if k in keys} for each in trainer.state.log_history]
    return [each.detach().numpy() for each in model.parameters()], history


def assert_close(ours, theirs):
    import torch

    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("arguments", [{}, {"max_steps": 4, "dataloader_drop_last": True}])
def test_with_no_fault_the_weights_and_the_logs_are_the_stock_trainers(job, arguments):
    (stock,) = job.run(lambda: train(is_stock=True, **arguments), 1)
    assert_close(the_same(job.run(lambda: train(**arguments), 3)), stock)


def test_logging_evaluation_and_saving_outlive_rank_0(job):
    def reach(trainer, point):
        step = trainer.state.global_step
        if (me(), step, point) in {("w0", 1, "begin"), ("w1", 6, "saving")}:
            die()
        if (step, point) == (3, "begin"):
            admit(trainer._elastic, "late")

    team = job.start(lambda: train(reach), 3)
    _, history = the_same(Team([team[2], job.joiner(lambda: train(reach), "late")]).results())
    assert_killed(*team[:2])
    assert [each["step"] for each in history if "loss" in each] == list(range(1, STEPS + 1))
    logged = list(map(json.loads, (job.folder / "log").read_text().splitlines()))
    assert [each["by"] for each in logged if "loss" in each] == ["w0"] + ["w1"] * 5 + ["w2"] * 3
    assert [each["step"] for each in logged if "eval_loss" in each] == [3, 6, 9]
    saved = sorted(path.parent.name for path in job.folder.glob("out/*/trainer_state.json"))
    assert saved == ["checkpoint-3", "checkpoint-6", "checkpoint-9"]


def test_it_resumes_from_its_own_checkpoints_and_from_the_stock_trainers(job):
    def preempt(trainer, point):
        if (trainer.state.global_step, point) == (3, "begin"):
            os.kill(os.getpid(), signal.SIGTERM)

    (stock,) = job.run(
        lambda: train(
            is_stock=True, save_strategy="steps", save_steps=1, eval_strategy="steps", eval_steps=1
        ),
        1,
    )
    resume = str(job.folder / "stock" / "checkpoint-4")
    resumed = job.run(
        lambda: train(
            resume=resume,
            load_best_model_at_end=True,
            save_strategy="steps",
            save_steps=1,
            eval_strategy="steps",
            eval_steps=1,
        ),
        2,
    )
    assert_close(the_same(resumed)[0], stock[0])

    (stock,) = job.run(lambda: train(is_stock=True), 1)
    options = {"checkpoints": job.folder / "saved"}
    assert [e.code for e in job.start(lambda: train(preempt, options=options), 2).outcomes()] == [
        143
    ] * 2
    short = {"checkpoints": job.folder / "short"}
    job.run(lambda: train(options=short, max_steps=2), 1)
    longer = job.run(lambda: train(options=short, max_steps=5), 1)
    assert longer[0][1][-1]["step"] == 5
    for _ in range(2):  # The second finds it finished.
        weights, history = the_same(job.run(lambda: train(options=options), 3))
        assert_close((weights, history[: len(stock[1])]), stock)
