"""Ray actors train together, and carry on when one of them is killed.

ringfold coordinator &
RINGFOLD_COORDINATOR=127.0.0.1 python examples/ray_digits.py
"""

import os
from pathlib import Path

import ray

import ringfold


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, coordinator: str, workers: int) -> None:
        from elastic_digits import digits, optimizer

        params = digits.init()
        group = ringfold.attach(coordinator, workers=workers, min_workers=2)
        self.elastic = ringfold.Elastic((params, optimizer.init(params)), group=group)

    def train(self, epochs: int) -> str:
        from digits_data import GLOBAL_BATCH, TRAIN_IMAGES, TRAIN_LABELS
        from elastic_digits import digits, loss_and_gradients, update

        elastic = self.elastic
        for rows in elastic.shares(len(TRAIN_LABELS), GLOBAL_BATCH, epochs=epochs):
            _, grads = loss_and_gradients(elastic.state[0], TRAIN_IMAGES[rows], TRAIN_LABELS[rows])
            elastic.state = update(*elastic.state, elastic.mean(grads))
        return f"{elastic.group.size} workers, {digits.report(elastic.state[0])}"


ray.init(
    include_dashboard=False,
    runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).parent.resolve())}},
)
trainers = [Trainer.remote(os.environ["RINGFOLD_COORDINATOR"], 3) for _ in range(3)]
ray.get([trainer.train.remote(5) for trainer in trainers])
reports = [trainer.train.remote(20) for trainer in trainers]
ray.kill(trainers[0])
print(*ray.get(reports[1:]), sep="\n")
