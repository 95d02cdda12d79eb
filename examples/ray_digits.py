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
        import elastic_digits

        self.state = elastic_digits.initial_state()
        self.group = ringfold.attach(coordinator, workers=workers, min_workers=2, on_loss="raise")

    def train_until(self, steps: int) -> str:
        import elastic_digits

        self.state = elastic_digits.train(self.group, self.state, steps)
        return f"{self.group.size} workers, {elastic_digits.digits.report(self.state[1])}"


ray.init(
    include_dashboard=False,
    runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).parent.resolve())}},
)
trainers = [Trainer.remote(os.environ["RINGFOLD_COORDINATOR"], 3) for _ in range(3)]
ray.get([trainer.train_until.remote(100) for trainer in trainers])
reports = [trainer.train_until.remote(300) for trainer in trainers]
ray.kill(trainers[0])
print(*ray.get(reports[1:]), sep="\n")
