"""`ringfold.lightning.ElasticStrategy`. `make test-adapters` runs these."""

import csv
import os
import signal

import pytest

from tests.support.cluster import TORCH, Team
from tests.support.commands import needs
from tests.support.jobs import admit, assert_killed, die, folder, me, the_same

pytestmark = [pytest.mark.frameworks, needs("lightning")]
IMPORTS = (*TORCH, "ringfold.lightning")

STEPS = 4 * 3  # Five batches an epoch, two to a step.


def fit(reach=lambda trainer, point: None, is_stock=False, resume=None, options=None, **arguments):
    import lightning
    import torch
    from lightning.pytorch import callbacks, loggers

    from ringfold.lightning import ElasticStrategy
    from tests.elastic.classifier import BATCH, EPOCHS, SAMPLES, Model

    plateau, saving = arguments.pop("plateau", False), arguments.pop("saving", {})

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, rows, number):
            reach(self.trainer, "training")
            self.log("loss", loss := self.model(rows), sync_dist=True, batch_size=len(rows))
            self.log("batch", float(number))
            self.log("own", float(self.current_epoch * (-1) ** self.global_rank), logger=False)
            return loss

        def validation_step(self, rows, _):
            self.log("val", self.model(rows), sync_dist=True, batch_size=len(rows))

        def on_save_checkpoint(self, _):
            reach(self.trainer, "saving")

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.model.layers.parameters(), 0.05)
            if plateau:
                scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
                return [optimizer], [{"scheduler": scheduler, "monitor": "own"}]
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    torch.manual_seed(0)
    root, module = folder() / ("stock" if is_stock else "out"), Module()
    arguments = {"max_epochs": EPOCHS, "accumulate_grad_batches": 2} | arguments
    trainer = lightning.Trainer(
        strategy="auto" if is_stock else ElasticStrategy(**options or {}),
        logger=loggers.CSVLogger(root, flush_logs_every_n_steps=1),
        log_every_n_steps=1,
        gradient_clip_val=0.5,
        callbacks=[
            callbacks.ModelCheckpoint(monitor="val", save_top_k=-1, **saving),
            callbacks.EarlyStopping("val"),
        ],
        **arguments,
    )
    loaders = (torch.utils.data.DataLoader(range(n), BATCH) for n in (SAMPLES, 7))
    trainer.fit(module, *loaders, ckpt_path=resume)
    weights = [each.detach().numpy() for each in module.parameters()]
    return weights, trainer.global_step, trainer.current_epoch


def logged(root, key):
    """For each version of the logger, the steps and the values."""
    versions = (
        csv.DictReader(path.read_text().splitlines()) for path in sorted(root.glob("*/*/*.csv"))
    )
    return [[(int(r["step"]), float(r[key])) for r in rows if r.get(key)] for rows in versions]


def assert_close(ours, theirs):
    import torch

    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("arguments", [{}, {"limit_train_batches": 3, "max_steps": 5}])
def test_with_no_fault_the_weights_and_the_logs_are_one_processs(job, arguments):
    (stock,) = job.run(lambda: fit(is_stock=True, **arguments), 1)
    assert_close(the_same(job.run(lambda: fit(**arguments), 4)), stock)
    for key in ("loss", "val"):
        assert_close(logged(job.folder / "out", key), logged(job.folder / "stock", key))


@pytest.mark.parametrize("step", [3, 5], ids=["within an epoch", "between two"])
def test_a_joiner_takes_up_the_epoch_the_batch_and_the_schedule(job, step):
    def reach(trainer, point):
        if (trainer.global_step, point) == (step, "training"):
            admit(trainer.strategy._elastic, "late")

    (stock,) = job.run(lambda: fit(is_stock=True), 1)
    team = Team([*job.start(lambda: fit(reach), 1), job.joiner(fit, "late")])
    assert_close(the_same(team.results()), stock)


def test_a_joiner_votes_on_checkpoints_and_schedules_as_the_others_do(job):
    def work():
        def reach(trainer, point):
            if (trainer.global_step, point) == (3, "training"):
                admit(trainer.strategy._elastic, "late")

        return fit(reach, plateau=True, saving={"every_n_train_steps": 1})

    assert the_same(Team([*job.start(work, 2), job.joiner(work, "late")]).results())[1] == STEPS


def test_logging_validation_and_saving_outlive_rank_0(job):
    def reach(trainer, point):
        if (me(), trainer.global_step, point) in {("w0", 2, "training"), ("w1", 6, "saving")}:
            die()
        if (trainer.global_step, point) == (3, "training"):
            admit(trainer.strategy._elastic, "late")
        if (me(), trainer.global_step, point) == ("w2", 10, "training"):
            die()

    team = job.start(lambda: fit(reach), 3)
    assert job.joiner(lambda: fit(reach), "late").result()[1:] == (STEPS, 4)
    assert_killed(*team)
    versions = logged(job.folder / "out", "batch")
    assert [step for version in versions for step, _ in version] == list(range(STEPS))
    assert sum(map(len, logged(job.folder / "out", "val"))) == 4
    saved = sorted(path.name for path in job.folder.glob("out/*/version_0/checkpoints/*"))
    assert saved == [f"epoch={epoch}-step={3 * epoch + 3}.ckpt" for epoch in range(4)]


def test_it_resumes_from_its_own_checkpoints_and_from_lightnings(job):
    def preempt(trainer, point):
        if (trainer.global_step, point) == (3, "training"):
            os.kill(os.getpid(), signal.SIGTERM)

    (stock,) = job.run(lambda: fit(is_stock=True), 1)
    (theirs,) = job.folder.glob("stock/*/*/checkpoints/epoch=1-*")
    assert_close(the_same(job.run(lambda: fit(resume=theirs), 2)), stock)

    options = {"checkpoints": job.folder / "saved"}
    assert [e.code for e in job.start(lambda: fit(preempt, options=options), 2).outcomes()] == [
        143
    ] * 2
    assert job.run(lambda: fit(options=options, max_epochs=2), 1)[0][1:] == (6, 2)
    for _ in range(2):  # The second finds it finished.
        assert_close(the_same(job.run(lambda: fit(options=options), 3)), stock)
