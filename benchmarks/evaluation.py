"""How much faster two workers evaluate than one, through each adapter. Each has one thread.

The machine's most is what two jobs that know nothing of each other get done together.
"""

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
from tests.support.cluster import Cluster
from tests.support.jobs import Job, folder

TEXTS, TOKENS, WORDS, BATCH, ROUNDS = 256, 32, 1000, 4, 9

IMPORTS = "ringfold.accelerate", "ringfold.lightning", "ringfold.transformers"

Evaluate = Callable[[], float]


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


def timed(adapter: Callable[[Any, Any], Evaluate]) -> tuple[float, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"n_embd": 256, "n_layer": 4, "n_head": 4, "vocab_size": WORDS}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(WORDS, (TEXTS, TOKENS))]
    evaluate = adapter(transformers.GPT2LMHeadModel(config), texts)
    seconds = []
    for _ in range(ROUNDS):
        start, loss = time.perf_counter(), evaluate()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), loss


def main() -> None:
    adapters = {"`Trainer`": by_trainer, "Lightning": by_lightning, "Accelerate": by_accelerate}
    harness.heading("adapter", "1 worker (s)", "2 workers (s)", "speed-up", "the machine's most")
    with tempfile.TemporaryDirectory() as name, Cluster(imports=IMPORTS) as cluster:
        cluster.own_coordinator()
        job = Job(cluster, Path(name))

        def slowest(adapter: Any, *sizes: int) -> tuple[float, float]:
            teams = [job.start(lambda: timed(adapter), workers) for workers in sizes]
            return max(result for team in teams for result in team.results(600))

        for label, adapter in adapters.items():
            (one, right), (two, loss) = slowest(adapter, 1), slowest(adapter, 2)
            assert math.isclose(loss, right, rel_tol=1e-6), (loss, right)
            most = 2 * one / slowest(adapter, 1, 1)[0]
            harness.row(label, *(f"{each:.2f}" for each in (one, two, one / two, most)))


if __name__ == "__main__":
    main()
