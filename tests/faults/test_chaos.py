"""Training on real processes, under random kills, rejoins, freezes and coordinator restarts."""

import itertools
import json
import random
import signal
import time

import numpy as np
import pytest

import ringfold
from tests.support.cluster import wait_until

SLOTS = 4
DEAD_AFTER = 1.5


def train(_, address, slot, transport, journal, stop):
    """Each step's gradient is the worker's power of two, times the step's own factor."""
    options = {"workers": SLOTS, "min_workers": 1, "network": ringfold.Network(transport)}
    ramp = np.arange(1, 70_000)
    with (
        ringfold.attach(address, name=f"{slot} {journal.name}", timeout=60, **options) as group,
        journal.open("w", buffering=1) as lines,
    ):
        state = {"step": 0, "weights": np.zeros_like(ramp)}
        while True:
            state = group.sync(state)
            factor = state["step"] % 7 + 1
            total, stops = group.all_reduce(((factor << slot) * ramp, int(stop.exists())))
            members = sum(1 << int(name.split()[0]) for name in group.members)
            assert np.array_equal(total, members * factor * ramp), "a wrong sum"
            weights = state["weights"] + total
            assert np.array_equal(weights, weights[0] * ramp), "a wrong state"
            print(json.dumps([state["step"], group.members, int(weights[0])]), file=lines)
            state = {"step": state["step"] + 1, "weights": weights}
            if stops:
                return


class Run:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.lives = itertools.count()
        self.workers, self.journals = {}, {}

    def start(self, slot):
        self.journals[slot] = self.folder / f"{next(self.lives)}.journal"
        transport, address = ("auto", "tcp")[slot == 0], self.cluster.coordinator.address
        arguments = address, slot, transport, self.journals[slot], self.folder / "stop"
        self.workers[slot] = self.cluster.worker().start(train, *arguments)

    def await_steps(self, slots):
        """Each of these workers finishes another step, or is replaced if it has been evicted."""
        for slot in slots:
            before = self.written(slot)
            while wait_until(lambda s=slot, n=before: self.news(s, n)) == "ended":
                assert isinstance(error := self.workers[slot].outcome(), ringfold.EvictedError), (
                    error
                )
                self.workers[slot].kill()
                self.start(slot)
                before = 0

    def news(self, slot, before):
        return "ended" if self.workers[slot].has_answered() else self.written(slot) > before

    def written(self, slot):
        return self.journals[slot].stat().st_size if self.journals[slot].exists() else 0


@pytest.mark.parametrize("kills", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.timeout(1800)
def test_no_step_is_lost_repeated_or_wrong(cluster, tmp_path, kills):
    coordinator, run = cluster.own_coordinator("--dead-after", DEAD_AFTER), Run(cluster, tmp_path)
    dice, killed = random.Random(kills), 0
    for slot in range(SLOTS):
        run.start(slot)
    for turn in itertools.count():
        run.await_steps(range(SLOTS))
        if killed >= kills:
            break
        *victims, sleeper = dice.sample(range(SLOTS), dice.choice([2, 2, 3]))
        if restarts := turn % 8 == 5:
            coordinator.kill()
        if freezes := turn % 6 == 2:
            run.workers[sleeper].signal(signal.SIGSTOP)
        for slot in victims:
            time.sleep(dice.uniform(0, 0.01))  # So that the kill falls anywhere in a call.
            run.workers[slot].kill()
            killed += 1
        if restarts:
            coordinator.start()
        run.await_steps(set(range(SLOTS)) - {*victims, *[sleeper] * freezes})
        if freezes:
            run.workers[sleeper].signal(signal.SIGCONT)
        for slot in victims:
            run.start(slot)
    (tmp_path / "stop").touch()
    assert [worker.result() for worker in run.workers.values()] == [None] * SLOTS

    steps = {}
    for journal in tmp_path.glob("*.journal"):
        for step, *outcome in map(json.loads, journal.read_text().splitlines()):
            assert steps.setdefault(step, outcome) == outcome, f"the workers differ on step {step}"
    weight = 0
    for step in range(max(steps) + 1):
        members, found = steps[step]
        weight += sum(1 << int(name.split()[0]) for name in members) * (step % 7 + 1)
        assert found == weight, f"step {step} was lost or applied twice"
    print(f"{killed} kills in {len(steps)} steps, {next(run.lives)} workers")
