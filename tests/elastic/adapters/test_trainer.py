"""`ringfold.transformers`, against the stock `Trainer` in one process."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.elastic.adapters import language
from tests.elastic.adapters.language import WORDS, assert_close, gpt2, texts, weights
from tests.support import ROOT
from tests.support.cluster import TORCH, Team, wait_until
from tests.support.commands import needs
from tests.support.jobs import (
    admit,
    assert_failed,
    assert_killed,
    die,
    folder,
    is_saved,
    me,
    preempt,
    the_same,
    through_faults,
)

pytestmark = [pytest.mark.frameworks, needs("transformers")]
IMPORTS = (*TORCH, "trl.trainer.sft_trainer", *language.IMPORTS)

STEPS = 3 * 3  # Five batches an epoch, two to a step.
ARGUMENTS = {
    "per_device_train_batch_size": 6,
    "per_device_eval_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.5,
    "logging_steps": 1,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "load_best_model_at_end": True,
    "include_num_input_tokens_seen": "all",
    "use_cpu": True,
    "disable_tqdm": True,
}
VOCABULARY = {str(number): number for number in range(WORDS)}
UNSAVED = {"save_strategy": "no", "load_best_model_at_end": False}


def build(reach=lambda trainer, point: None, is_stock=False, options=None, **arguments):
    import transformers

    import ringfold.transformers

    class Reach(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            reach(trainer, "begin")

        def on_log(self, args, state, control, logs, **_):
            if state.is_world_process_zero and not is_stock:
                with (folder() / "log").open("a") as log:
                    print(json.dumps({"by": me(), "step": state.global_step} | logs), file=log)

    class Own(transformers.Trainer):
        def training_step(self, *arguments):
            loss = super().training_step(*arguments)
            reach(self, "training")
            return loss

        def prediction_step(self, *arguments, **options):
            reach(self, "evaluating")
            return super().prediction_step(*arguments, **options)

        def _save(self, *arguments, **options):
            reach(self, "saving")
            super()._save(*arguments, **options)

    def accuracy(found):
        guesses, labels = found.predictions[:, :-1], found.label_ids[:, 1:]
        return {"accuracy": (guesses == labels).sum() / (labels >= 0).sum(), "rows": len(labels)}

    parts = {
        "model": gpt2(),
        "train_dataset": texts(),
        "eval_dataset": texts()[:17],
        "compute_metrics": accuracy,
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
    } | (options or {})
    arguments = {"output_dir": folder() / ("stock" if is_stock else "out")} | ARGUMENTS | arguments
    stops = [transformers.EarlyStoppingCallback(arguments.pop("patience", 5))]
    trainer = (Own if is_stock else ringfold.transformers.elastic(Own))(
        args=transformers.TrainingArguments(**arguments),
        callbacks=[Reach, *stops * arguments["load_best_model_at_end"]],
        **parts,
    )
    return trainer


def history(trainer, *left_out):
    left_out += "runtime", "_per_second"
    logs = trainer.state.log_history
    return [{key: each[key] for key in each if not key.endswith(left_out)} for each in logs]


def train(*given, resume=None, **arguments):
    (trainer := build(*given, **arguments)).train(resume)
    return weights(trainer.model), history(trainer)


def stock(job, work=train, **arguments):
    return job.run(lambda: work(is_stock=True, **arguments), 1)[0]


def in_each_step(disturb, when="training"):
    return lambda trainer, point: point == when and disturb(trainer._elastic)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"max_steps": 4, "dataloader_drop_last": True, "eval_on_start": True},
        {"eval_strategy": "steps", "eval_steps": 2, "label_smoothing_factor": 0.1, **UNSAVED},
        {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "gradient_checkpointing": True},
        {"train_sampling_strategy": "sequential", "eval_accumulation_steps": 1},
    ],
)
def test_with_no_fault_the_weights_and_the_logs_are_the_stock_trainers(job, arguments):
    assert_close(the_same(job.run(lambda: train(**arguments), 3)), stock(job, **arguments))


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_through_a_kill_a_join_and_a_resume_they_are_too(job, micro_batch):
    def work(disturb, **options):
        return train(in_each_step(disturb), options=options | {"micro_batch": micro_batch})

    assert_close(through_faults(job, work), stock(job))


def test_a_stream_goes_through_those_faults(job):
    def work(disturb=None, is_stock=False, **options):
        import datasets

        stream = (
            datasets.Dataset.from_list(texts()).to_iterable_dataset(5).shuffle(1, buffer_size=4)
        )
        reach = in_each_step(disturb or (lambda _: None), "begin" * (not is_stock))
        options |= {"train_dataset": stream, "eval_dataset": stream.take(17)}
        return train(reach, is_stock, options, max_steps=8, gradient_accumulation_steps=3)

    assert_close(through_faults(job, work, stop=5), stock(job, work))


def test_logging_evaluation_and_saving_outlive_rank_0(job):
    def reach(trainer, point):
        step = trainer.state.global_step
        if (me(), step, point) in {("w0", 3, "evaluating"), ("w1", 6, "saving")}:
            die()
        if (step, point) == (3, "begin"):
            admit(trainer._elastic, "late")

    team = job.start(lambda: train(reach), 3)
    found = the_same(Team([team[2], job.joiner(lambda: train(reach), "late")]).results())
    assert_killed(*team[:2])
    assert_close(found, stock(job))
    logged = list(map(json.loads, (job.folder / "log").read_text().splitlines()))
    assert [each["by"] for each in logged if "loss" in each] == ["w0"] * 3 + ["w1"] * 3 + ["w2"] * 3
    assert [each["step"] for each in logged if "eval_loss" in each] == [3, 6, 9]
    saved = sorted(path.parent.name for path in job.folder.glob("out/*/trainer_state.json"))
    assert saved == ["checkpoint-3", "checkpoint-6", "checkpoint-9"]


def test_it_resumes_from_a_checkpoint_of_the_stock_trainers(job):
    often = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    right = stock(job, **often)
    resume = str(job.folder / "stock" / "checkpoint-4")
    assert_close(the_same(job.run(lambda: train(resume=resume, **often), 2))[0], right[0])


def test_a_finished_job_stays_as_it_is_unless_it_is_given_more_steps(job):
    def work(max_steps, is_stock=False):
        options = {} if is_stock else {"checkpoints": folder() / "saved"}
        fixed = {"lr_scheduler_type": "constant", "max_steps": max_steps, **UNSAVED}
        return train(is_stock=is_stock, options=options, **fixed)[0]

    first, again, longer = (job.run(lambda n=n: work(n), 2)[0] for n in (2, 2, 5))
    the_same([first, again])
    assert_close(longer, stock(job, work, max_steps=5))


def test_it_resumes_from_a_checkpoint_of_version_1(job):
    shutil.copytree(ROOT / "tests/data/checkpoints_v1/trainer", job.folder / "saved")
    found = job.run(lambda: train(options={"checkpoints": folder() / "saved"}, **UNSAVED), 2)
    assert_close(the_same(found)[0], stock(job, **UNSAVED)[0])


def test_an_early_stop_is_final(job):
    def work():
        begun, options = [], {"checkpoints": folder() / "saved"}
        stopping = {"patience": 1, "metric_for_best_model": "rows", "num_train_epochs": 9}
        found = train(lambda _, point: begun.append(point), options=options, **stopping)
        return begun.count("begin"), found[0]

    (steps, first), (more, again) = (the_same(job.run(work, 2)) for _ in range(2))
    assert (steps, more) == (6, 0)
    the_same([first, again])


@pytest.mark.parametrize("step", [2, 3], ids=["within an epoch", "after one"])
def test_a_notice_during_an_evaluation_saves_before_its_batch_has_ended(job, step):
    def reach(trainer, point):
        if point == "evaluating":
            preempt()
            wait_until(lambda: is_saved(folder() / "saved", step))
            die()

    arguments = {"eval_strategy": "steps", "eval_steps": step, **UNSAVED}
    saved = {"checkpoints": job.folder / "saved"}
    assert_killed(*job.start(lambda: train(reach, options=saved, **arguments), 1))
    team = job.start(lambda: train(options=saved, **arguments), 2)
    assert_close(the_same(team.results()), stock(job, **arguments))
    log = team[0].log()
    assert sum("resuming from" in line for line in log) == 1, log


def test_the_workers_share_an_evaluation_after_training_and_each_gets_all_predictions(job):
    def work(is_stock=False):
        points = []
        trainer = build(
            lambda _, point: points.append(point), is_stock, eval_strategy="no", **UNSAVED
        )
        trainer.train()
        found = trainer.predict(texts())
        return points.count("evaluating"), found.predictions, found.metrics["test_loss"]

    (batches, *right), found = stock(job, work), job.run(work, 3)
    assert sum(each[0] for each in found) == batches and all(each[0] for each in found)
    assert_close(the_same([each[1:] for each in found]), tuple(right))


def test_a_data_set_is_told_each_epoch(job):
    class Varying(list):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, row):
            return super().__getitem__((row + self.epoch) % 5)

    def work(disturb=None, is_stock=False, **options):
        reach = in_each_step(disturb, "training" if disturb else "")
        return train(reach, is_stock, options | {"train_dataset": Varying(texts())})

    assert_close(through_faults(job, work, stop=4), stock(job, work))


def test_each_sample_has_its_own_dropout_mask_whichever_worker_draws_it(job):
    def work(disturb=lambda _: None, **options):
        model, masks = gpt2(dropout=0.5), []
        model.transformer.drop.register_forward_hook(
            lambda drop, _, kept: masks.extend((kept != 0).numpy()) if drop.training else None
        )
        options |= {"model": model, "micro_batch": 2}
        return train(in_each_step(disturb), options=options, ignore_data_skip=True), masks

    (right, masks), (_, others) = job.run(work, 2)
    assert len(np.unique(masks + others, axis=0)) == 3 * len(texts())
    assert_close(through_faults(job, lambda *given, **options: work(*given, **options)[0]), right)


def test_a_subclasss_loss_with_class_weights_is_the_whole_batchs(job):
    def work(is_stock=False):
        import torch
        import transformers

        import ringfold.transformers

        class Weighing(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                labels = inputs.pop("labels")[:, 1]
                logits, weight = model(**inputs).logits[:, 0], torch.arange(1.0, WORDS + 1)
                return torch.nn.functional.cross_entropy(logits, labels, weight)

        own = {"gradient_accumulation_steps": 1, "eval_strategy": "no"}
        arguments = transformers.TrainingArguments(folder(), **ARGUMENTS | UNSAVED | own)
        kind = Weighing if is_stock else ringfold.transformers.elastic(Weighing)
        (trainer := kind(gpt2(), arguments, train_dataset=texts())).train()
        return weights(trainer.model), history(trainer)

    assert_close(the_same(job.run(work, 3)), stock(job, work))


def test_no_worker_joins_a_scripts_second_training_from_its_first(job):
    def work():
        def reach(trainer, point):
            if (trainer.state.global_step, point) == (1, "begin"):
                admit(trainer._elastic, "late")

        train()
        return train(reach)

    team, late = job.start(work, 1), job.joiner(work, "late")
    assert_failed([late.outcome()], ValueError, "in a later training")
    assert_close(team.results()[0], stock(job))


def test_under_a_torchrun_for_each_worker_they_train_one_model(job):
    def work():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        return train()

    assert_close(the_same(job.run(work, 2)), stock(job))


def test_callbacks_hear_of_the_same_events_and_rank_0_alone_may_stop_the_job(job):
    def work(is_stock=False):
        import transformers

        def hear(event):
            def heard(self, args, state, control, **_):
                events.append((event, state.global_step))
                if state.is_world_process_zero and event == "on_step_end":
                    control.should_epoch_stop = state.global_step == 1
                    control.should_training_stop = state.global_step == 5
                if state.is_world_process_zero and (event, state.global_step) in wishes:
                    setattr(control, wishes.pop((event, state.global_step)), True)

            return heard

        events, base = [], transformers.TrainerCallback
        wishes = {("on_log", 2): "should_evaluate", ("on_evaluate", 2): "should_save"}
        trainer = build(is_stock=is_stock)
        trainer.add_callback(type("Ear", (base,), {n: hear(n) for n in vars(base) if "on_" in n}))
        trainer.train()
        return events, weights(trainer.model)

    (events, found), (right_events, right) = the_same(job.run(work, 2)), stock(job, work)
    assert events == right_events
    assert_close(found, right)


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trls_counters_cover_the_whole_batch_through_faults(job, method):
    def work(disturb=None, is_stock=False, **options):
        import datasets
        import peft
        import tokenizers
        import transformers
        import trl

        import ringfold.transformers

        class Reach(transformers.TrainerCallback):
            def on_step_begin(self, *_, **__):
                disturb(trainer._elastic)

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, "0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
        rows = [{"text": f"{n + 1} " + "3 " * (n % 4 + 1)} for n in range(25)]
        if method == "DPO":
            rows = [{"prompt": "1 ", "chosen": each["text"], "rejected": "2 "} for each in rows]
        own = {"logging_steps": 2, "include_num_input_tokens_seen": "non_padding", "bf16": False}
        kind = getattr(trl, f"{method}Trainer")
        trainer = (kind if is_stock else ringfold.transformers.elastic(kind))(
            gpt2(),
            args=getattr(trl, f"{method}Config")(folder() / "out", **ARGUMENTS | UNSAVED | own),
            train_dataset=datasets.Dataset.from_list(rows),
            eval_dataset=datasets.Dataset.from_list(rows[:8]),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True),
            callbacks=[] if is_stock else [Reach],
            **options,
        )
        trainer.train()
        return weights(trainer.model), history(trainer, "flos")  # Those count the padding.

    found, right = through_faults(job, work), stock(job, work)
    assert {"mean_token_accuracy", "num_tokens", "entropy"} <= right[1][0].keys()
    assert_close(found, right)


def test_what_cannot_be_right_is_refused_at_the_start_by_name(job):
    def work():
        import transformers

        import ringfold.transformers

        refused = {"auto_find_batch_size": True, "enable_jit_checkpoint": True}
        refused |= {"save_on_each_node": True, "dataloader_in_order": False, "optim": "lomo"}
        for name, value in refused.items():
            with pytest.raises(ValueError, match=f"cannot be elastic: {name}"):
                build(**{name: value})

        class Own(transformers.Trainer):
            def get_batch_samples(self, *_):
                return [], None

        with pytest.raises(ValueError, match="Own has its own get_batch_samples"):
            ringfold.transformers.elastic(Own)(gpt2(), build().args, eval_dataset=texts())
        with pytest.raises(TypeError, match=r"takes a subclass of transformers\.Trainer"):
            ringfold.transformers.elastic(build())

    job.run(work, 1)


def test_a_worker_whose_script_fails_does_not_keep_the_others_waiting(job):
    def reach(trainer, point):
        if (me(), trainer.state.global_step, point) == ("w0", 1, "training"):
            raise KeyError

    failed, survivor = job.start(lambda: train(reach), 2).outcomes()
    assert isinstance(failed, KeyError)
    assert_close(survivor, stock(job))
