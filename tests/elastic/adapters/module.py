"""A Lightning module as people write them, and a fit of it that a test can reach into."""

import csv

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, TensorDataset

from ringfold.lightning import ElasticStrategy
from tests.elastic.classifier import BATCH, EPOCHS, Model, X, Y
from tests.support.jobs import folder

STEPS = 4 * 3  # Five batches an epoch, two to a step.


class Module(lightning.LightningModule):
    def __init__(self, reach=lambda trainer, point: None, lr=0.05):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.reach, self.lr = Model().layers, reach, lr
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.area, self.scores = torchmetrics.AUROC("binary"), []

    def training_step(self, batch, number):
        self.reach(self.trainer, "training")
        x, y = batch
        loss = torch.nn.functional.cross_entropy(logits := self.layers(x), y)
        self.accuracy(logits, y)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log_dict({"ones": y.sum().float()}, reduce_fx="sum", on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self.reach(self.trainer, "sanity" if self.trainer.sanity_checking else "validating")
        x, y = batch
        self.log("val", torch.nn.functional.cross_entropy(logits := self.layers(x), y))
        self.area.update(logits[:, 1].sigmoid(), y)
        self.log("area", self.area)
        self.scores.append(logits[:, 0])

    def on_validation_epoch_end(self):
        self.log("median", self.all_gather(torch.cat(self.scores)).median())
        self.scores.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def loaders():
    return DataLoader(TensorDataset(X, Y), BATCH), DataLoader(TensorDataset(X[:23], Y[:23]), 3)


def build(is_stock=False, options=None, more=(), **arguments):
    root = folder() / ("stock" if is_stock else "out")
    usual = {
        "logger": loggers.CSVLogger(root, flush_logs_every_n_steps=1),
        "log_every_n_steps": 1,
        "plugins": [LightningEnvironment()],  # Otherwise it starts MPI, if that is installed.
        "max_epochs": EPOCHS,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "enable_model_summary": False,
        "callbacks": [callbacks.ModelCheckpoint(monitor="val", save_top_k=-1), *more],
    }
    strategy = "auto" if is_stock else ElasticStrategy(**options or {})
    return lightning.Trainer(strategy=strategy, default_root_dir=root, **usual | arguments)


def outcome(trainer):
    weights = [each.detach().numpy() for each in trainer.lightning_module.parameters()]
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return weights, trainer.global_step, trainer.current_epoch, metrics


def fit(reach=lambda trainer, point: None, kind=Module, resume=None, data=None, **arguments):
    (trainer := build(**arguments)).fit(kind(reach), *data or loaders(), ckpt_path=resume)
    return outcome(trainer)


def logged(root):
    """The one file's rows."""
    (path,) = root.glob("*/*/*.csv")
    rows = csv.DictReader(path.read_text().splitlines())
    return [{name: float(value) for name, value in row.items() if value} for row in rows]
