"""How much faster two workers evaluate than one, through each adapter. Each has one thread.

The machine's most is what two jobs that know nothing of each other get done together.
"""

import importlib
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import ringfold.accelerate
import ringfold.lightning
import ringfold.transformers
from benchmarks import harness
from tests.support.cluster import Cluster, Team
from tests.support.jobs import Job, folder

TEXTS, TOKENS, WORDS, BATCH, ROUNDS = 256, 64, 1000, 2, 5

IMPORTS = ("benchmarks.evaluation",)

Evaluate = Callable[[], float]

_prepared: list[Evaluate] = []


def by_trainer(model: Any, texts: Any) -> Evaluate:
    arguments = transformers.TrainingArguments(
        folder(), per_device_eval_batch_size=BATCH, use_cpu=True, disable_tqdm=True
    )
    trainer = ringfold.transformers.Trainer(model, arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    return lambda: trainer.evaluate(texts)["eval_loss"]


class Module(lightning.LightningModule):
    def validation_step(self, batch: Any) -> None:
        self.log("loss", self.model(**batch).loss)


def by_lightning(model: Any, texts: Any) -> Evaluate:
    module, strategy = Module(), ringfold.lightning.ElasticStrategy()
    module.model = model
    trainer = lightning.Trainer(strategy=strategy, logger=False, enable_progress_bar=False)
    return lambda: trainer.validate(module, DataLoader(texts, BATCH), verbose=False)[0]["loss"]


def by_accelerate(model: Any, texts: Any) -> Evaluate:
    accelerator = ringfold.accelerate.Accelerator(cpu=True)
    model, loader = accelerator.prepare(model.eval(), DataLoader(texts, BATCH))

    @torch.no_grad()
    def evaluate() -> float:
        losses = [accelerator.gather_for_metrics(model(**batch).loss) for batch in loader]
        return torch.cat(losses).mean().item()

    return evaluate


def prepare(_: object, adapter: Callable[[Any, Any], Evaluate]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"n_embd": 256, "n_layer": 4, "n_head": 4, "vocab_size": WORDS}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(WORDS, (TEXTS, TOKENS))]
    _prepared.append(adapter(transformers.GPT2LMHeadModel(config), texts))
    _prepared[0]()


def timed(_: object) -> tuple[float, float]:
    start, loss = time.perf_counter(), _prepared[0]()
    return time.perf_counter() - start, loss


def compare(job: Job, adapter: Callable[[Any, Any], Evaluate]) -> tuple[float, ...]:
    """The three take turns, since a shared machine's speed drifts."""
    alone, other, pair = (job.start(lambda: None, workers) for workers in (1, 1, 2))
    everyone = Team(alone + other + pair)
    everyone.results()
    everyone.start(prepare, adapter).results(600)
    teams = alone, pair, Team(alone + other)
    rounds = [[max(team.run(timed)) for team in teams] for _ in range(ROUNDS)]
    (_, right), (_, loss), _ = rounds[0]
    assert math.isclose(loss, right, rel_tol=1e-6), (loss, right)
    one, two, apart = (statistics.median(s for s, _ in each) for each in zip(*rounds, strict=True))
    return one, two, one / two, 2 * one / apart


def main() -> None:
    adapters = {"`Trainer`": by_trainer, "Lightning": by_lightning, "Accelerate": by_accelerate}
    harness.heading("adapter", "1 worker (s)", "2 workers (s)", "speed-up", "the machine's most")
    for label, adapter in adapters.items():
        with tempfile.TemporaryDirectory() as name, Cluster(imports=IMPORTS) as cluster:
            cluster.own_coordinator()
            harness.row(label, *(f"{x:.2f}" for x in compare(Job(cluster, Path(name)), adapter)))


if __name__ == "__main__":
    importlib.import_module(IMPORTS[0]).main()  # Workers then find its functions by name.
