"""`ringfold.lightning`, against plain Lightning in one process."""

import importlib
import os
import shutil
import signal

import pytest

from tests.elastic.adapters.language import assert_close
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
    steps_in,
    the_same,
    through_faults,
)

pytestmark = [pytest.mark.frameworks, needs("lightning")]
IMPORTS = (*TORCH, "tests.elastic.adapters.module")


def parts():
    """Only the workers import Lightning, which takes long."""
    import torch
    from lightning.pytorch import callbacks

    from tests.elastic.adapters import module

    return module, callbacks, torch


def fit(*given, **arguments):
    return parts()[0].fit(*given, **arguments)


def stock(job, work=fit, **arguments):
    return job.run(lambda: work(is_stock=True, **arguments), 1)[0]


def logs(job):
    return job.run(lambda: [parts()[0].logged(folder() / name) for name in ("out", "stock")], 1)[0]


def in_each_step(disturb):
    return lambda trainer, at: at == "training" and disturb and disturb(trainer.strategy._elastic)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"limit_train_batches": 3, "limit_val_batches": 4, "max_steps": 5},
        {"val_check_interval": 3, "max_epochs": 2},
        {"check_val_every_n_epoch": 2, "accumulate_grad_batches": 1},
        {"overfit_batches": 2, "reload_dataloaders_every_n_epochs": 1},
    ],
)
def test_with_no_fault_the_weights_and_the_logs_are_one_processs(job, arguments):
    assert_close(the_same(job.run(lambda: fit(**arguments), 4)), stock(job, **arguments))
    assert_close(*logs(job))


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_through_a_kill_a_join_and_a_resume_they_are_too_and_so_is_an_ema(job, micro_batch):
    def work(disturb=None, is_stock=False, **options):
        more = [parts()[1].EMAWeightAveraging(decay=0.9), parts()[1].LearningRateMonitor("step")]
        options |= {"micro_batch": micro_batch}
        return fit(in_each_step(disturb), is_stock=is_stock, options=options, more=more)

    found, right = through_faults(job, work), stock(job, work)
    assert_close(found, right)
    assert_close(*logs(job))
    finished = job.run(lambda: work(checkpoints=folder() / "saved"), 1)[0]
    assert_close(finished[:3], right[:3])


def test_a_stream_goes_through_those_faults(job):
    def work(disturb=None, is_stock=False, **options):
        module, _, torch = parts()
        training, validation = module.loaders()

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(training.dataset)

        data = torch.utils.data.DataLoader(Stream(), 5), validation
        arguments = {"is_stock": is_stock, "options": options, "accumulate_grad_batches": 3}
        return fit(in_each_step(disturb), data=data, **arguments)

    assert_close(through_faults(job, work), stock(job, work))


def test_a_joiner_votes_on_checkpoints_and_plateaus_as_the_others_do(job):
    def work(is_stock=False):
        module, callbacks, torch = parts()

        class Plateau(module.Module):
            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.parameters(), 0.05)
                scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
                return [optimizer], [{"scheduler": scheduler, "monitor": "val"}]

        def disturb(elastic):
            if elastic and elastic.step == 3:
                admit(elastic, "late")

        savers = [callbacks.ModelCheckpoint(every_n_train_steps=1)]
        reach = in_each_step(not is_stock and disturb)
        return fit(reach, Plateau, is_stock=is_stock, callbacks=savers)

    team = Team([*job.start(work, 2), job.joiner(work, "late")])
    assert_close(the_same(team.results()), stock(job, work))


def test_logging_validation_and_saving_outlive_rank_0(job):
    def work():
        from lightning.pytorch.plugins import TorchCheckpointIO

        class Saving(TorchCheckpointIO):
            def save_checkpoint(self, checkpoint, *rest):
                if (me(), checkpoint["global_step"]) == ("w1", 6):
                    die()
                super().save_checkpoint(checkpoint, *rest)

        def reach(trainer, point):
            now = me(), trainer.global_step, point
            if now in {("w0", 3, "validating"), ("w2", 10, "training")}:
                die()
            if now[1:] == (3, "training"):
                admit(trainer.strategy._elastic, "late")

        return fit(reach, plugins=[Saving(), parts()[0].LightningEnvironment()])

    team = job.start(work, 3)
    assert_close(job.joiner(work, "late").result(), stock(job))
    assert_killed(*team)
    assert_close(*logs(job))
    saved = sorted(path.name for path in job.folder.glob("out/*/version_0/checkpoints/*"))
    assert saved == [f"epoch={epoch}-step={3 * epoch + 3}.ckpt" for epoch in range(4)]


def test_it_resumes_from_a_checkpoint_of_lightnings_and_from_one_of_version_1(job):
    right = stock(job)
    (theirs,) = job.folder.glob("stock/*/*/checkpoints/epoch=1-*")
    assert_close(the_same(job.run(lambda: fit(resume=theirs), 2)), right)
    shutil.copytree(ROOT / "tests/data/checkpoints_v1/lightning", job.folder / "saved")
    found = job.run(lambda: fit(options={"checkpoints": folder() / "saved"}), 2)
    assert_close(the_same(found), right)


@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
def test_a_finished_job_goes_on_if_it_is_given_more(job, limit):
    for most in (2, 4):
        found = job.run(
            lambda m=most: fit(options={"checkpoints": folder() / "s"}, **{limit: m}), 2
        )
    assert_close(the_same(found)[:3], stock(job, **{limit: 4})[:3])


def test_an_early_stop_is_final(job):
    def work(is_stock=False):
        points, options = [], {"checkpoints": folder() / "saved"}
        more = [parts()[1].EarlyStopping("val", mode="max", patience=1)]
        found = fit(lambda _, at: points.append(at), is_stock=is_stock, options=options, more=more)
        return "training" in points, found[:2]

    (has_trained, first), (has_trained_again, again) = (the_same(job.run(work, 2)) for _ in "12")
    assert has_trained and not has_trained_again and first[1] == 6
    assert_close([first, again], [stock(job, work)[1]] * 2)


@pytest.mark.parametrize("interval", [4, 5], ids=["within an epoch", "after one"])
def test_a_notice_during_a_validation_saves_before_its_batch_has_ended(job, interval):
    def reach(trainer, point):
        if point == "validating":
            preempt()
            wait_until(lambda: is_saved(folder() / "saved", trainer.global_step))
            die()

    arguments = {"val_check_interval": interval, "options": {"checkpoints": job.folder / "saved"}}
    assert_killed(*job.start(lambda: fit(reach, **arguments), 1))
    assert_close(the_same(job.run(lambda: fit(**arguments), 2)), stock(job, **arguments))
    assert_close(*logs(job))


def test_trials_leave_no_checkpoint_and_the_fit_after_them_starts_afresh(job):
    def work(is_stock=False):
        from lightning.pytorch.tuner import Tuner

        module, options = parts()[0], {"checkpoints": folder() / "saved"}
        fit(is_stock=is_stock, options=options, fast_dev_run=2)
        trainer, model = module.build(is_stock, options, accumulate_grad_batches=1), module.Module()
        Tuner(trainer).lr_find(model, module.loaders()[0], num_training=15)
        assert not steps_in(folder() / "saved")
        if not is_stock:
            trainer.strategy._group.barrier()
        trainer.fit(model, *module.loaders())
        return module.outcome(trainer), model.lr

    right = stock(job, work)
    assert_close(the_same(job.run(work, 2)), right)


def test_a_finder_runs_its_trials_before_the_fit(job):
    def work(is_stock=False):
        finders = [parts()[1].LearningRateFinder(num_training_steps=15)]
        options = {"checkpoints": folder() / "saved"}
        return fit(is_stock=is_stock, options=options, callbacks=finders, accumulate_grad_batches=1)

    assert_close(the_same(job.run(work, 2)), stock(job, work))


def test_the_workers_share_a_test_after_a_fit(job):
    def work(is_stock=False):
        module, points = parts()[0], []
        trainer, model = module.build(is_stock), module.Module(lambda _, at: points.append(at))
        trainer.fit(model, *module.loaders())
        points.clear()
        return trainer.test(model, module.loaders()[1], ckpt_path="best"), len(points)

    (right, batches), found = stock(job, work), job.run(work, 2)
    assert sum(count for _, count in found) == batches + 1  # Both have tried the first.
    assert_close(the_same([metrics for metrics, _ in found]), right)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_validation_that_adds_up_by_itself_is_right_too(job, is_nested):
    def work(is_stock=False):
        class Meter:
            correct = 0

        class Counting(parts()[0].Module):
            def on_validation_epoch_start(self):
                self.correct, self.meters = 0, {"top 1": Meter()}

            def validation_step(self, batch, _):
                holder = self.meters["top 1"] if is_nested else self
                holder.correct += int((self.layers(batch[0]).argmax(1) == batch[1]).sum())

            def on_validation_epoch_end(self):
                self.log("val", float(self.correct + self.meters["top 1"].correct), sync_dist=True)

        return fit(kind=Counting, is_stock=is_stock, max_epochs=1)

    assert_close(the_same(job.run(work, 2)), stock(job, work))


def test_running_values_nested_lists_and_means_of_losses_go_through_faults(job):
    def work(disturb=None, is_stock=False, **options):
        module, _, torch = parts()

        class Collecting(module.Module):
            def setup(self, stage):
                self.kept = {"mean": module.torchmetrics.MeanMetric(), "losses": [[], []]}

            def training_step(self, batch, number):
                self.last = loss = super().training_step(batch, number)
                self.log("running", self.accuracy.compute())
                self.kept["mean"].update(loss)
                self.kept["losses"][number % 2].append(loss.detach())
                return loss

            def on_train_epoch_end(self):
                self.log("mean", self.kept["mean"].compute(), sync_dist=True)
                self.log("odd", torch.stack(self.kept["losses"][1]).sum())

            def on_validation_epoch_end(self):
                self.log("rows", float(self.all_gather(torch.cat(self.scores)).numel()))
                self.scores.clear()

        return fit(in_each_step(disturb), Collecting, is_stock=is_stock, options=options)

    assert_close(through_faults(job, work), stock(job, work))
    assert_close(*logs(job))


def test_a_loss_that_ignores_labels_or_weighs_classes_is_the_whole_batchs(job):
    def work(is_stock=False, accumulate=1):
        module, _, torch = parts()

        class Weighing(module.Module):
            def training_step(self, batch, _):
                (x, y), weight = batch, torch.tensor([1.0, 5.0]).double()
                y = y.masked_fill(x[:, 2] > 0.5, 9)
                loss = torch.nn.functional.cross_entropy(self.layers(x), y, weight, ignore_index=9)
                self.log("loss", loss, on_epoch=True)
                return 2 * loss

        return fit(kind=Weighing, is_stock=is_stock, accumulate_grad_batches=accumulate)

    assert_close(the_same(job.run(work, 3)), stock(job, work))
    assert_close(*logs(job))
    outcomes = job.start(lambda: work(accumulate=2), 2).outcomes()
    assert_failed(outcomes, ValueError, "batches cannot be accumulated")


def test_hooks_run_in_lightnings_order_and_see_the_whole_batch(job):
    def work(is_stock=False):
        _, callbacks, _ = parts()

        def hear(name):
            return lambda self, trainer, *_: heard.append((name, trainer.global_step))

        def batch_end(self, trainer, module, outputs, batch, number):
            heard.append((number, round(float(outputs["loss"]), 5), batch[1].tolist()))

        apart = "checkpoint", "validation_batch", "before_backward"
        names = [n for n in vars(callbacks.Callback) if n.startswith("on_")]
        hooks = {name: hear(name) for name in names if not any(each in name for each in apart)}
        heard, ear = (
            [],
            type("Ear", (callbacks.Callback,), hooks | {"on_train_batch_end": batch_end}),
        )
        fit(is_stock=is_stock, more=[ear()], accumulate_grad_batches=1, max_epochs=2)
        return [each for each in heard if each[0] != "on_before_zero_grad"]

    assert job.run(work, 2) == [stock(job, work)] * 2


def test_stock_callbacks_go_through_faults(job):
    def work(disturb=None, is_stock=False, **options):
        _, callbacks, _ = parts()

        class Thaw(callbacks.BaseFinetuning):
            def freeze_before_training(self, module):
                self.freeze(module.layers[0])

            def finetune_function(self, module, epoch, optimizer):
                if epoch == 1:
                    self.unfreeze_and_add_param_group(module.layers[0], optimizer)

        class Frozen(parts()[0].Module):
            def configure_optimizers(self):
                return parts()[2].optim.AdamW(self.layers[1:].parameters(), self.lr)

        more = [
            Thaw(),
            callbacks.GradientAccumulationScheduler({0: 2, 2: 1}),
            callbacks.Timer("00:01:00:00"),
            callbacks.RichProgressBar(),
            callbacks.ModelSummary(),
            callbacks.DeviceStatsMonitor(cpu_stats=False),
            callbacks.LambdaCallback(on_train_start=lambda *_: None),
        ]
        arguments = {"is_stock": is_stock, "options": options, "accumulate_grad_batches": 1}
        return fit(in_each_step(disturb), Frozen, more=more, **arguments)

    assert_close(through_faults(job, work, stop=7), stock(job, work))


def test_a_loss_scale_goes_through_faults(job):
    def work(disturb=None, is_stock=False, **options):
        from lightning.pytorch.plugins import MixedPrecision

        scaler = parts()[2].amp.GradScaler("cpu", growth_interval=2)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler), parts()[0].LightningEnvironment()]
        more = [] if is_stock else [parts()[1].OnExceptionCheckpoint(folder())]
        arguments = {"is_stock": is_stock, "options": options, "plugins": plugins, "more": more}
        found = fit(in_each_step(disturb), **arguments)
        return found, scaler.get_scale()

    assert_close(through_faults(job, work), stock(job, work))


def test_manual_optimization_with_two_optimizers(job):
    def work(is_stock=False):
        module, _, torch = parts()

        class Manual(module.Module):
            automatic_optimization = False

            def training_step(self, batch, number):
                for optimizer in self.optimizers():
                    optimizer.zero_grad()
                    self.manual_backward(
                        loss := torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
                    )
                    optimizer.step()
                self.log("loss", loss, on_epoch=True)

            def configure_optimizers(self):
                halves = self.layers[:2], self.layers[2:]
                return [torch.optim.SGD(each.parameters(), 0.1) for each in halves]

        return fit(
            kind=Manual, is_stock=is_stock, accumulate_grad_batches=1, gradient_clip_val=None
        )

    assert_close(the_same(job.run(work, 3)), stock(job, work))
    assert_close(*logs(job))


def test_an_all_gather_of_a_micro_batch_is_refused_on_every_worker(job):
    def reach(trainer, point):
        if point == "training":
            trainer.lightning_module.all_gather(parts()[2].ones(1))

    outcomes = job.start(lambda: fit(reach), 2).outcomes()
    assert_failed(outcomes, ValueError, "all_gather cannot work in training_step")


def test_slurms_signal_is_put_off_to_a_steps_end_where_all_hear_of_it(job):
    def work():
        from lightning.pytorch.plugins.environments import SLURMEnvironment
        from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

        def reach(trainer, point):
            if (me(), trainer.global_step, point) == ("w1", 1, "training"):
                os.kill(os.getpid(), signal.SIGUSR1)

        heard = []
        _SignalConnector._slurm_sigusr_handler_fn = lambda self, *_: heard.append(
            self.trainer.global_step
        )
        fit(reach, plugins=[SLURMEnvironment()])
        return heard

    assert job.run(work, 2) == [[2]] * 2


def test_what_cannot_be_right_is_refused_at_the_start_by_name(job):
    def work():
        module, callbacks, _ = parts()
        for each in (
            callbacks.StochasticWeightAveraging(0.1),
            callbacks.ModelPruning("l1_unstructured"),
            callbacks.ThroughputMonitor(len),
            callbacks.SpikeDetection(),
        ):
            with pytest.raises(ValueError, match=f"cannot run this fit: {type(each).__name__}"):
                fit(more=[each])
        with pytest.raises(ValueError, match="cannot run this fit: sync_batchnorm"):
            fit(sync_batchnorm=True)
        with pytest.raises(ValueError, match="one training loader, not several"):
            fit(data=(module.loaders(), None))

    job.run(work, 1)


def test_a_release_that_lacks_a_private_name_is_refused_on_import(job):
    def work():
        from lightning.pytorch.loops import _TrainingEpochLoop

        from ringfold.lightning import internals

        del _TrainingEpochLoop._should_check_val_fx
        importlib.reload(internals)

    assert_failed(job.start(work, 1).outcomes(), ImportError, "lightning .* lacks .*_should_check")
