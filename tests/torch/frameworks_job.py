"""torchrun SCRIPT FRAMEWORK BACKEND FOLDER: trains a little, and has rank 0 save its losses."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ringfold.torch  # noqa: F401

STEPS = 6


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))


def train(model):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    torch.manual_seed(dist.get_rank())
    for x in torch.randn(STEPS, 4, 8):
        optimizer.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compiled_ddp(backend, folder):
    dist.init_process_group(backend)
    return train(torch.compile(nn.parallel.DistributedDataParallel(network())))


def fsdp2(backend, folder):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group(backend)
    for module in (*(model := network())[::2], model):
        fully_shard(module)
    return train(model)


def compiled_tensor_parallel(backend, folder):
    from torch.distributed.tensor import parallel

    dist.init_process_group(backend)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = dist.init_device_mesh("cpu", (2,))
    return train(torch.compile(parallel.parallelize_module(network(), mesh, plan)))


def lightning(backend, folder):
    from lightning.pytorch import LightningModule, Trainer, strategies

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, x):
            self.log("loss", loss := (self.network(x) - x).square().mean(), sync_dist=True)
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    losses, strategy = [], strategies.DDPStrategy(process_group_backend=backend)
    trainer = Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, default_root_dir=folder
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(8 * STEPS, 8), 4))
    return losses


def transformers(backend, folder):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    # Trainer's own ddp_backend takes only names from a fixed list, so the group is made first.
    dist.init_process_group(backend)
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(50, (8 * STEPS, 8))]
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "logging_steps": 1}
    trainer = Trainer(
        model, TrainingArguments(folder, use_cpu=True, **options), train_dataset=samples
    )
    trainer.train()
    assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    framework, backend, folder = sys.argv[1:]
    losses = globals()[framework](backend, folder)
    assert dist.get_backend() == backend and dist.get_world_size() == 2
    if dist.get_rank() == 0:
        Path(folder, "losses.json").write_text(json.dumps(losses))
    dist.barrier()
    dist.destroy_process_group()
