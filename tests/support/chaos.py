"""An elastic training job on real processes, and the faults that can be done to it."""

import collections
import contextlib
import itertools
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import ringfold
from tests.faults.calls import reset_connections
from tests.support.cluster import Team, wait_until

DEAD_AFTER = 2
REPLICA_SIZE, BATCH = 2, 12
# Each replica has a slot, and a replacement takes the same. Slot 0 is never meant to be lost.
SLOTS = range(4)
JOINERS_SLOT = 4
HOST_OF_SLOT = (0, 0, 1, 2, 2)
DEAF_HOST = 3


def train(_, address, slot, index, journal, stop, is_local, options):
    signal.signal(signal.SIGUSR1, lambda *_: reset_connections())
    replica = ringfold.Replica(f"{slot} {journal.stem}", index, REPLICA_SIZE)
    options = {"job": "chaos", "timeout": 60, "min_workers": 1, "replica": replica} | options
    is_misfit = options.pop("is_misfit", False)
    script = (Merging if is_local else Averaging)(index, int(journal.stem), is_misfit)
    with (
        ringfold.attach(address, **options) as group,
        ringfold.Elastic(script.state, group=group, local=script.local) as elastic,
        journal.with_suffix(f".journal-{index}").open("w", buffering=1) as lines,
    ):
        for number, step in enumerate(elastic.steps(script.source, micro_batch=1, epochs=None)):
            weight = script.take(elastic, step)
            print(json.dumps([elastic.step, group.members, weight]), file=lines)
            if (slot == JOINERS_SLOT and number == 2) or elastic.step == last_step(stop):
                return
            time.sleep(0.001)


class Averaging:
    """A sample's gradient is its own power of two, times the factors of its step and its shard."""

    local, source = None, ringfold.Indices(BATCH, BATCH)

    def __init__(self, index, life, is_misfit):
        self._ramp = np.arange(1.0, 9 if is_misfit else 35_000) * (index + 1)
        self.state = np.zeros_like(self._ramp)

    def take(self, elastic, step):
        factor, ramp = elastic.step % 7 + 1, self._ramp
        for (row,) in step:
            step.add((factor << row) * ramp)
        total = np.rint(step.mean() * BATCH)
        assert np.array_equal(total, weight_of(elastic.step) * ramp), "a wrong sum"
        elastic.state = weights = elastic.state + total
        assert np.array_equal(weights, weights[0] / ramp[0] * ramp), "a wrong state"
        return weights[0] / ramp[0]


class Merging:
    """Each sample has a place in every fragment, to which a worker adds 1, n and n squared.

    Every worker has another n, so what has been merged there shows whether just one has added.
    """

    local = ringfold.Local(4, lr=1, momentum=0, fragments=3, delay=2)
    source = ringfold.Indices(64 * BATCH, BATCH, shuffle=False)
    _MERGED_AFTER_STEPS = 50

    def __init__(self, index, life, is_misfit):
        self.state = np.zeros((BATCH, 8, 8, BATCH, 3 + is_misfit))
        self._mark = (1 + life % 61) ** np.arange(3)

    def take(self, elastic, step):
        for (row,) in step:
            gradient = np.zeros_like(self.state)
            gradient.reshape(BATCH, -1, 3)[:, row] = self._mark
            step.add(gradient)
        elastic.state = state = elastic.state + step.mean()
        if (old := elastic.step - self._MERGED_AFTER_STEPS) >= 0:
            marks = state.reshape(BATCH, 64, BATCH, 3)[:, old % 64]
            weights, firsts, seconds = np.moveaxis(marks, -1, 0)
            assert (weights > 1e-6).all(), "a sample was not merged"
            assert np.allclose(firsts**2, weights * seconds, 1e-8), "a sample was merged twice"
            marks[...] = 0
        return


def weight_of(step):
    return (step % 7 + 1) * (2**BATCH - 1)


def last_step(stop):
    return int(stop.read_text()) if stop.exists() else None


Held = collections.namedtuple("Held", ["descriptors", "threads", "mib"])


def held_by(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    counts = (len(os.listdir(f"/proc/{pid}/{folder}")) for folder in ("fd", "task"))
    return Held(*counts, round(pages * os.sysconf("SC_PAGESIZE") / 2**20, 1))


class Job:
    """Without `hosts`, all is on loopback."""

    def __init__(self, cluster, hosts, folder, is_local):
        self.cluster, self.hosts, self.folder, self._is_local = cluster, hosts, folder, is_local
        self.workers = {}
        self._journals = {}
        self._lives = itertools.count()

    def start(self, slot, host=None, **options):
        journal = self._journals[slot] = self.folder / f"{next(self._lives)}.journal-0"
        namespace = self.hosts and self.hosts.names[host or HOST_OF_SLOT[slot]]
        if slot == 3:
            options["network"] = ringfold.Network("tcp")
        address, stop = self.cluster.coordinator.address, self.folder / "stop"
        self.workers[slot] = Team(
            self.cluster.worker(namespace=namespace).start(
                train, address, slot, index, journal, stop, self._is_local, options
            )
            for index in range(REPLICA_SIZE)
        )
        return self.workers[slot]

    def kill(self, slot):
        for worker in self.workers.pop(slot):
            worker.kill()

    def fill(self):
        for slot in set(SLOTS) - self.workers.keys():
            self.start(slot)
        self.await_steps(SLOTS)

    def await_steps(self, slots):
        """Each of these workers finishes two more steps, so one that began after this call."""
        for slot in [*slots, *slots]:
            before = self._written(slot)
            wait_until(lambda s=slot, n=before: self._assert_trains(s) or self._written(s) > n)

    def await_absence(self, slot):
        """Until slot 0 has taken a step without this worker."""

        def is_absent():
            self._assert_trains(0)
            return not any(name.startswith(f"{slot} ") for name in self._last_line()[1])

        wait_until(is_absent)

    def stop(self):
        """Checks that the workers agree on every step, and returns how many there were."""
        (self.folder / "next").write_text(str(self._last_line()[0] + 200))
        (self.folder / "next").rename(self.folder / "stop")
        assert all(team.results() == [None] * REPLICA_SIZE for team in self.workers.values())
        steps, weight = {}, 0
        for journal in self.folder.glob("*.journal-*"):
            for step, *outcome in map(json.loads, journal.read_text().splitlines()):
                assert steps.setdefault(step, outcome) == outcome, f"they differ on step {step}"
        for step in range(max(steps) + 1):
            weight += weight_of(step)
            assert steps[step][1] == (None if self._is_local else weight), (
                f"step {step} was lost or applied twice"
            )
        return len(steps)

    def _assert_trains(self, slot):
        for worker in self.workers[slot]:
            assert not worker.has_answered(), f"slot {slot} was innocent: {worker.outcome()!r}"

    def _last_line(self):
        """Of slot 0's journal."""
        with self._journals[0].open("rb") as lines:
            lines.seek(max(self._written(0) - 1000, 0))
            return json.loads(lines.read().split(b"\n")[-2])

    def _written(self, slot):
        return self._journals[slot].stat().st_size if self._journals[slot].exists() else 0


class Faults:
    """Strikes several faults at once. `dice` choose them, and their timing is left to chance."""

    def __init__(self, job, dice):
        self.counts = collections.Counter()
        self._job, self._dice = job, dice
        self._calm_at = collections.defaultdict(float)

    def strike(self, *, restarts):
        chosen = self._choose(restarts)
        print(*(f"{fault.__name__}{list(targets) or ''}" for fault, *targets in chosen))
        with ThreadPoolExecutor(len(chosen)) as threads:
            for fault in [threads.submit(self._after_a_moment, *each) for each in chosen]:
                fault.result()
        self.counts.update(fault.__name__ for fault, *_ in chosen)
        self._job.await_steps(list(self._job.workers))
        self._job.fill()

    def _choose(self, restarts):
        dice, chosen = self._dice, []
        # Two harmless faults in a row can add up to one that is rightly fatal, so a host rests.
        for host in {HOST_OF_SLOT[slot] for slot in SLOTS}:
            slot = dice.choice([slot for slot in SLOTS if HOST_OF_SLOT[slot] == host])
            odds = {(): 3, (self.kill, slot): 6 * bool(slot)}
            if time.monotonic() >= self._calm_at[host]:
                odds[self.reset, slot] = odds[self.short_freeze, slot] = 6
                odds[self.long_freeze, slot] = bool(slot)
                odds[self.outage, host] = 6 * bool(self._job.hosts)
            chosen += dice.choices(list(odds), list(odds.values()))
        joiners = {self.misfit_joiner: 4, self.impatient_joiner: 4, self.killed_joiner: 4}
        joiners[self.unreachable_joiner] = bool(self._job.hosts)
        if dice.random() < 0.5:
            chosen.append(dice.choices(list(joiners), list(joiners.values())))
        if restarts and dice.random() < 0.3:
            chosen.append([self.coordinator_restart])
        return list(filter(None, chosen)) or self._choose(restarts)

    def _after_a_moment(self, fault, *targets):
        time.sleep(random.uniform(0, 0.3) * random.random() ** 2)
        fault(*targets)

    def _harmless_seconds(self):
        return random.uniform(0.02, 0.7) * DEAD_AFTER

    def _rest(self, host):
        self._calm_at[host] = time.monotonic() + DEAD_AFTER / 2

    def _one_of(self, slot):
        return random.choice(self._job.workers[slot])

    @contextlib.contextmanager
    def _frozen(self, slot):
        (worker := self._one_of(slot)).signal(signal.SIGSTOP)
        yield
        worker.signal(signal.SIGCONT)

    def _joiner_ends_with(self, kinds, **options):
        outcomes = self._job.start(JOINERS_SLOT, **options).outcomes()
        assert all(isinstance(outcome, kinds) for outcome in outcomes), outcomes
        self._job.kill(JOINERS_SLOT)

    def _assert_evicted(self, workers):
        outcomes = Team(workers).outcomes()
        assert all(isinstance(each, ringfold.EvictedError) for each in outcomes), outcomes

    # Each fault returns when it is over.

    def kill(self, slot):
        (victim := self._one_of(slot)).kill()
        self._assert_evicted(each for each in self._job.workers[slot] if each is not victim)
        self._job.kill(slot)

    def reset(self, slot):
        self._one_of(slot).signal(signal.SIGUSR1)
        self._rest(HOST_OF_SLOT[slot])

    def short_freeze(self, slot):
        with self._frozen(slot):
            time.sleep(self._harmless_seconds())
        self._rest(HOST_OF_SLOT[slot])

    def long_freeze(self, slot):
        with self._frozen(slot):
            self._job.await_absence(slot)
        self._assert_evicted(self._job.workers[slot])
        self._job.kill(slot)

    def outage(self, host):
        with self._job.hosts.unplugged(host):
            time.sleep(self._harmless_seconds())
        self._rest(host)

    def misfit_joiner(self):
        self._joiner_ends_with(ringfold.AttachError, is_misfit=True)

    def impatient_joiner(self):
        timeout = random.uniform(0.01, 1)
        self._joiner_ends_with((type(None), ringfold.RingfoldError), timeout=timeout)

    def unreachable_joiner(self):
        self._joiner_ends_with(ringfold.EvictedError, host=DEAF_HOST)

    def killed_joiner(self):
        self._job.start(JOINERS_SLOT)
        time.sleep(random.uniform(0, 0.5))
        self._job.kill(JOINERS_SLOT)

    def coordinator_restart(self):
        self._job.cluster.coordinator.kill()
        self._job.cluster.coordinator.start()
