"""`ringfold.accelerate`, against Accelerate in one process."""

import os

import pytest

from tests.elastic.adapters import language
from tests.elastic.adapters.language import assert_close, gpt2, texts, weights
from tests.support.cluster import TORCH, Team
from tests.support.commands import needs
from tests.support.jobs import (
    assert_failed,
    assert_killed,
    die,
    folder,
    me,
    the_same,
    through_faults,
)

pytestmark = [pytest.mark.frameworks, needs("transformers")]
IMPORTS = (*TORCH, "trl.trainer.sft_trainer", *language.IMPORTS)


def prepared(is_stock=False, accumulate=2, **options):
    import accelerate
    import torch
    from transformers import default_data_collator

    import ringfold.accelerate

    kind = accelerate.Accelerator if is_stock else ringfold.accelerate.Accelerator
    accelerator, model = kind(gradient_accumulation_steps=accumulate, **options), gpt2()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.9)
    loaders = (
        torch.utils.data.DataLoader(texts()[:count], size, collate_fn=default_data_collator)
        for count, size in ((25, 6), (17, 3))
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler, *loaders)


def evaluate(accelerator, model, loader, reach=lambda: None):
    """As Accelerate's examples do."""
    import torch

    model.eval()
    losses, guesses = [], []
    for batch in loader:
        reach()
        with torch.no_grad():
            output = model(**batch)
        found = accelerator.gather_for_metrics((output.loss.repeat(3), output.logits.argmax(-1)))
        losses.append(found[0])
        guesses.append(found[1])
    return torch.cat(losses).mean().item(), torch.cat(guesses).numpy()


def train(disturb=lambda _: None, is_stock=False, **options):
    accelerator, model, optimizer, scheduler, training, held_out = prepared(is_stock, **options)
    record = {"norms": [], "evaluations": []}
    accelerator.register_for_checkpointing(
        type("Record", (), {"state_dict": lambda _: record, "load_state_dict": record.update})()
    )
    for epoch in range(3) if is_stock else accelerator.epochs(3):
        model.train()
        for batch in training:
            disturb(None if is_stock else accelerator._elastic)
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    record["norms"].append(
                        accelerator.clip_grad_norm_(model.parameters(), 1).item()
                    )
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        record["evaluations"].append(evaluate(accelerator, model, held_out)[0])
        accelerator.save_state(folder() / ("stock" if is_stock else "out") / str(epoch))
    return weights(model), record


def stock(job, work=train, **arguments):
    return job.run(lambda: work(is_stock=True, **arguments), 1)[0]


@pytest.mark.parametrize(("workers", "accumulate"), [(1, 1), (3, 1), (3, 2), (7, 1)])
def test_with_no_fault_the_weights_and_the_metrics_are_one_processs(job, workers, accumulate):
    found = job.run(lambda: train(accumulate=accumulate), workers)
    assert_close(the_same(found), stock(job, accumulate=accumulate))


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_through_a_kill_a_join_and_a_resume_they_are_too(job, micro_batch):
    found = through_faults(
        job, lambda *given, **more: train(*given, micro_batch=micro_batch, **more)
    )
    assert_close(found, right := stock(job))

    def load():
        accelerator, model, *_ = prepared(is_stock=True)
        for path in folder().glob("out/2/custom*"):
            path.unlink()
        accelerator.load_state(folder() / "out" / "2")
        return weights(model)

    assert_close(job.run(load, 1)[0], right[0])


def test_a_script_that_changes_only_its_import_survives_a_kill_under_torchrun(job):
    def work(is_stock=False):
        if not is_stock:
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        accelerator, model, optimizer, _, training, _ = prepared(is_stock, accumulate=1)
        mains, losses = [], []
        for epoch in range(2):
            for batch in training:
                if (me(), epoch, is_stock) == ("w0", 1, False):
                    die()
                optimizer.zero_grad()
                accelerator.backward(loss := model(**batch).loss)
                optimizer.step()
                losses += [loss.item()] * accelerator.sync_gradients
            mains.append(accelerator.is_main_process)
        accelerator.end_training()
        return mains, (weights(model), losses)

    victim, *team = job.start(work, 3)
    mains, found = zip(*Team(team).results(), strict=True)
    assert_killed(victim)
    assert mains == ([False, True], [False, False])
    assert_close(the_same(found), stock(job, work)[1])


@pytest.mark.parametrize("lost", [0, 1])
def test_an_evaluation_is_shared_and_keeps_its_order_through_a_kill(job, lost):
    def work(is_stock=False):
        def reach():
            seen.append(None)
            if (me(), len(seen)) == (f"w{lost}", 2) and not is_stock:
                die()

        seen, (accelerator, model, *_, held_out) = [], prepared(is_stock)
        return evaluate(accelerator, model, held_out, reach), len(seen)

    (right, batches), team = stock(job, work), job.start(work, 3)
    victim = team.pop(lost)
    found, counts = zip(*team.results(), strict=True)
    assert_killed(victim)
    assert max(counts) < batches
    assert_close(the_same(found), right)


def test_an_evaluation_that_adds_up_by_itself_gets_every_batch(job):
    def work(is_stock=False):
        _, model, *_, held_out = prepared(is_stock)
        model.eval()
        return sum(model(**batch).loss.item() for batch in held_out)

    assert_close(job.run(work, 2), [stock(job, work)] * 2)


def test_padding_sums_and_triggers_are_one_processs(job):
    def work(is_stock=False):
        import torch

        accelerator, model, optimizer, _, training, held_out = prepared(is_stock)
        for batch in training:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            if 13 in batch["input_ids"][:, 0]:
                accelerator.set_trigger()
            if accelerator.sync_gradients and accelerator.check_trigger():
                break
        model.eval()
        rows, total = [], 0
        for batch in held_out:
            ragged = batch["input_ids"][:, : 2 + batch["input_ids"][0, 0] % 5]
            found = accelerator.gather(accelerator.pad_across_processes(ragged, 1, pad_index=-1))
            rows += [row[row >= 0].tolist() for row in found]
            total += accelerator.reduce(torch.tensor(len(ragged)), "sum").item()
        return weights(model), rows, total

    assert_close(the_same(job.run(work, 3)), stock(job, work))


def test_it_resumes_from_accelerates_own_checkpoint_and_a_new_rank_0_starts_the_trackers(job):
    def work(is_stock=False):
        from accelerate.tracking import GeneralTracker

        class Tracker(GeneralTracker):
            name, requires_logging_directory, tracker = "list", False, None

            def log(self, values, step=None):
                logged.append(step)

        logged, step = [], 0 if is_stock else 2
        accelerator, model, optimizer, _, training, _ = prepared(is_stock, 1, log_with=Tracker())
        accelerator.init_trackers("run")
        if not is_stock:
            accelerator.load_state(folder() / "state")
        for batch in accelerator.skip_first_batches(training, step):
            if (me(), step, is_stock) == ("w0", 3, False):
                die()
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                accelerator.log({}, step := step + 1)
            if is_stock and step == 2:
                accelerator.save_state(folder() / "state")
        return logged, weights(model)

    (_, right), (victim, survivor) = stock(job, work), job.start(work, 2)
    assert_close(survivor.result(), ([4, 5], right))
    assert_killed(victim)


@pytest.mark.parametrize("is_guarded", [False, True], ids=["by all", "by the main process"])
def test_save_state_numbers_its_folders_and_overwrites_none_of_another_run(job, is_guarded):
    def work():
        from accelerate.utils import ProjectConfiguration

        naming = ProjectConfiguration(folder(), automatic_checkpoint_naming=True)
        accelerator, model, optimizer, _, training, _ = prepared(False, 1, project_config=naming)
        for epoch in accelerator.epochs(3):
            for batch in training:
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            if (me(), epoch, is_guarded) == ("w0", 1, False):
                die()
            if accelerator.is_main_process or not is_guarded:
                accelerator.save_state()

    job.start(work, 2)[not is_guarded :].results()
    saved = sorted(path.parent.name for path in job.folder.glob("checkpoints/*/optimizer.bin"))
    assert saved == [f"checkpoint_{number}" for number in range(3)]
    assert_failed(job.start(work, 1).outcomes(), ValueError, "already exists")


def test_a_second_model_is_trained_like_the_first_unless_it_would_resume_from_that(job):
    def work(**options):
        import torch

        accelerator, found = prepared(accumulate=1, **options)[0], []
        for _ in range(2):
            accelerator.free_memory()
            optimizer = torch.optim.SGD((model := gpt2()).parameters(), 0.5)
            loader = torch.utils.data.DataLoader(torch.arange(32).reshape(8, 4), 4)
            model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
            for rows in loader:
                accelerator.backward(model(rows, labels=rows).loss)
                optimizer.step()
                optimizer.zero_grad()
            found.append(weights(model))
        return found

    the_same(the_same(job.run(work, 2)))
    outcomes = job.start(lambda: work(checkpoints=folder() / "saved"), 1).outcomes()
    assert_failed(outcomes, RuntimeError, "a second training would resume")


def gathers_first(accelerator, model, optimizer, batch, number):
    accelerator.gather(model(**batch).loss)


def skips(accelerator, model, optimizer, batch, number):
    pass


def counts_batches(accelerator, model, optimizer, batch, number):
    accelerator.backward(model(**batch).loss)
    if number % 2:
        optimizer.step()
        optimizer.zero_grad()


def goes_back_twice(accelerator, model, optimizer, batch, number):
    for _ in range(2):
        accelerator.backward(model(**batch).loss)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (gathers_first, "before backward"),
        (skips, "without accelerator.backward"),
        (counts_batches, "gradient_accumulation_steps"),
        (goes_back_twice, "takes one backward"),
    ],
)
def test_a_loop_that_cannot_be_right_is_refused(job, body, cause):
    def work():
        accelerator, model, optimizer, _, training, _ = prepared(accumulate=1)
        for number, batch in enumerate(training):
            body(accelerator, model, optimizer, batch, number)

    assert_failed(job.start(work, 1).outcomes(), RuntimeError, cause)


def test_settings_that_cannot_be_right_are_refused_at_the_start_by_name(job):
    def work():
        from accelerate.utils import GradientAccumulationPlugin

        plugin = GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=False)
        prepared(accumulate=1, gradient_accumulation_plugin=plugin)

    assert_failed(job.start(work, 1).outcomes(), ValueError, "sync_with_dataloader=False")


@pytest.mark.parametrize("adapter", ["accelerate", "transformers"])
def test_an_unknown_release_is_refused_on_import(job, adapter):
    def work(change):
        import importlib

        change(importlib.import_module(adapter))
        importlib.reload(importlib.import_module(f"ringfold.{adapter}.internals"))

    def newer(framework):
        framework.__version__ = "99.0"

    def changed(framework):
        framework.Accelerator = object
        if adapter == "transformers":
            framework.Trainer._clip_grad_norm = lambda self, model, more: None

    for change, cause in (newer, "99.0"), (changed, "lacks .*(_models|_clip_grad_norm)"):
        outcomes = job.start(lambda change=change: work(change), 1).outcomes()
        assert_failed(outcomes, ImportError, f"does not know {adapter} .*{cause}")
