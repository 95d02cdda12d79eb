"""Ray actors train together, and carry on when one of them is killed.

ringfold coordinator &
RINGFOLD_COORDINATOR=127.0.0.1 python examples/ray_digits.py
"""

import itertools
import os
from pathlib import Path

import ray

import ringfold


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, coordinator: str, workers: int) -> None:
        from digits_data import GLOBAL_BATCH, TRAIN_LABELS
        from elastic_digits import digits, optimizer

        params = digits.init()
        group = ringfold.attach(coordinator, workers=workers, min_workers=2)
        self.elastic = ringfold.Elastic((params, optimizer.init(params)), group=group)
        batches = ringfold.Indices(len(TRAIN_LABELS), GLOBAL_BATCH)
        self.steps = iter(self.elastic.steps(batches, micro_batch=20, epochs=25))

    def train(self, steps: int | None) -> str:
        """Takes so many more steps of the one loop, or all that are left."""
        from elastic_digits import digits, loss_and_gradients, update

        elastic = self.elastic
        for step in itertools.islice(self.steps, steps):
            for rows in step:
                step.add(loss_and_gradients(elastic.state[0], rows, step.seed)[1])
            elastic.state = update(*elastic.state, step.mean())
        return f"{elastic.group.size} workers, {digits.report(elastic.state[0])}"


ray.init(
    include_dashboard=False,
    runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).parent.resolve())}},
)
trainers = [Trainer.remote(os.environ["RINGFOLD_COORDINATOR"], 3) for _ in range(3)]
ray.get([trainer.train.remote(60) for trainer in trainers])
reports = [trainer.train.remote(None) for trainer in trainers]
ray.kill(trainers[0])
print(*ray.get(reports[1:]), sep="\n")
