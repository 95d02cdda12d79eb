"""The adapters under local steps."""

from unittest import mock

import cloudpickle
import pytest

from ringfold import Local
from ringfold.api.communicator import GroupCommunicator
from tests.elastic.adapters import language, test_accelerate, test_lightning, test_trainer
from tests.elastic.adapters.language import assert_close
from tests.support.cluster import TORCH, Team
from tests.support.commands import needs
from tests.support.jobs import assert_killed, die, folder, me, the_same, through_faults

pytestmark = [pytest.mark.frameworks, needs("transformers"), needs("lightning")]
IMPORTS = (*TORCH, "trl.trainer.sft_trainer", *language.IMPORTS, "tests.elastic.adapters.module")

AS_AVERAGING, STREAMING = Local(1, lr=1, momentum=0, delay=0), Local(2, fragments=2, delay=1)


def trainer(disturb=None, is_stock=False, **options):
    """Each returns the weights, the steps that the framework has counted, and an evaluation."""
    reach = test_trainer.in_each_step(disturb or (lambda _: None), "training" * (not is_stock))
    weights, logs = test_trainer.train(reach, is_stock, options, max_grad_norm=0)
    return weights, logs[-1]["step"], logs[-2]["eval_loss"]


def lightning(disturb=None, is_stock=False, callbacks=(), **options):
    module, _, torch = test_lightning.parts()

    class Plain(module.Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    arguments = {"is_stock": is_stock, "options": options, "gradient_clip_val": None}
    weights, steps, _, metrics = module.fit(
        test_lightning.in_each_step(disturb), Plain, callbacks=list(callbacks), **arguments
    )
    return weights, steps, metrics["val"]


def accelerate(disturb=None, is_stock=False, **options):
    accelerator, model, optimizer, scheduler, training, held_out = test_accelerate.prepared(
        is_stock, **options
    )
    optimizer.param_groups[0]["momentum"] = 0
    for _ in range(3) if is_stock else accelerator.epochs(3):
        model.train()
        for batch in training:
            if disturb:
                disturb(accelerator._elastic)
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        loss = test_accelerate.evaluate(accelerator, model, held_out)[0]
    return language.weights(model), scheduler.scheduler.last_epoch, loss


@pytest.mark.parametrize("train", [trainer, lightning, accelerate])
def test_merging_every_step_is_the_stock_framework_and_faults_change_no_count(job, train):
    def dying(elastic):
        if (me(), elastic.step) == ("w1", 2):  # It is the last of an epoch.
            die()

    right = job.run(lambda: train(is_stock=True), 1)[0]
    assert_close(the_same(job.run(lambda: train(local=AS_AVERAGING), 2)), right)
    first, victim = job.start(lambda: train(dying, local=STREAMING), 2)
    assert first.result()[1] == right[1]
    assert_killed(victim)
    found = through_faults(job, lambda *x, **more: train(*x, local=STREAMING, **more), stop=5)
    assert found[1] == right[1] and found[2] < 1.5 * right[2]


def test_the_trainer_waits_for_no_call_between_merges_and_heeds_one_workers_wish(job):
    def work():
        def reach(trainer, point):
            if point == "begin":
                calls.append(run.call_count)
                trainer.control.should_training_stop |= (me(), trainer.state.global_step) == (
                    "w1",
                    8,
                )

        calls, arguments = [], {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
        arguments |= {"eval_strategy": "steps", "eval_steps": 5, **test_trainer.UNSAVED}
        with mock.patch.object(
            GroupCommunicator, "_run", autospec=True, side_effect=GroupCommunicator._run
        ) as run:
            weights, logs = test_trainer.train(reach, False, {"local": STREAMING}, **arguments)
        evaluated = [each["step"] for each in logs if "eval_loss" in each]
        return weights, len(set(calls[:5])), evaluated, logs[-1]["step"]

    _, counts, evaluated, last = the_same(job.run(work, 2))
    assert (counts, evaluated[:2]) == (1, [5, 10]) and 9 < last <= 12


def test_lightnings_workers_rank_checkpoints_by_one_sites_training_loss(job):
    def work():
        from lightning.pytorch.callbacks import ModelCheckpoint

        module, *_ = test_lightning.parts()
        saver = ModelCheckpoint(folder(), "{epoch}-{loss_epoch:.4f}", "loss_epoch", save_top_k=2)
        arguments = {"options": {"local": STREAMING}, "enable_checkpointing": True}
        module.fit(
            lambda *_: cloudpickle.loads(cloudpickle.dumps(saver)), callbacks=[saver], **arguments
        )
        return saver.best_model_path, sorted(saver.best_k_models)

    best, kept = the_same(job.run(work, 2))
    assert best in kept and kept == sorted(map(str, job.folder.glob("*.ckpt")))


def test_lightning_validates_and_ends_with_one_average_of_the_weights(job):
    def work():
        from lightning.pytorch.callbacks import WeightAveraging

        module, *_ = test_lightning.parts()
        arguments = {"callbacks": [WeightAveraging()], "val_check_interval": 3}
        weights, _, _, metrics = module.fit(options={"local": Local(4)}, **arguments)
        return weights, metrics["val"]

    the_same(job.run(work, 2))


def test_a_save_between_lightnings_accumulated_batches_changes_nothing(job):
    def work(every):
        from lightning.pytorch.callbacks import LambdaCallback

        def save(trainer, *_):
            if every:
                trainer.save_checkpoint(folder() / "last.ckpt")

        return lightning(local=AS_AVERAGING, callbacks=[LambdaCallback(on_train_batch_end=save)])

    assert_close(the_same(job.run(lambda: work(1), 2)), job.run(lambda: work(0), 2)[0])


def test_accelerate_merges_after_a_break(job):
    def work():
        accelerator, model, optimizer, _, training, _ = test_accelerate.prepared(
            accumulate=1, local=Local(30)
        )
        for batch in training:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                break
        return language.weights(model)

    the_same(Team(job.start(work, 2)).results())
