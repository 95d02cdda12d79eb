"""One seeded life of a job: its runs and their faults."""

import functools
import itertools
import random

import greenlet

from ringfold import AttachError, WorkerLostError
from ringfold.elastic.assignment import Division
from ringfold.elastic.preemption import Preemption
from tests.support.training.disk import Disk
from tests.support.training.model import Killed, Run, Worker
from tests.support.training.script import Job, Script
from tests.support.training.witness import Witness

MOST_EVENTS = 20_000


@functools.cache
def undisturbed(script):
    world = World(0, script)
    world.run()
    return world.witness.states


class World:
    """Given a `script`, it runs that on one worker with no fault. `settings` load the dice."""

    def __init__(self, seed, script=None, form=None, is_local=False, **settings):
        self.dice = dice = random.Random(seed)
        self.script = script or Script.drawn(dice, form, is_local)
        self.drifts = not script and dice.random() < 0.1
        """Whether one worker's update goes wrong. The only other fault is then a join."""
        self.faults_left = 0 if script else dice.choice([0, 2, 4, 8])
        self.replica_size = 1 if script else dice.choice([1, 1, 2])
        self.min_workers = 1 if script else dice.choice([1, 1, 2])
        self.folder = [{} for _ in range(self.replica_size)] if dice.random() < 0.7 else None
        self.checkpoint_every = dice.choice([0, 1e12])
        self.seconds_of_a_check = dice.choice([0, 1e6])
        self.is_disk_slow, self.is_disk_full = dice.random() < 0.5, False
        self.faults = ["kill", "give_notice", "join"] * 2 + ["break_disk", "stop"]
        self.labels = dice.choice([1, 1, 2])
        self.most_founders = 1 if script else 4
        self.sites, self.seconds_of_a_merge = [None], 0
        if is_local:
            has_sites = self.replica_size == 1 and dice.random() < 0.5
            self.sites = ["a", "a", "b", "b", None] if has_sites else [None]
            self.drifts, self.seconds_of_a_merge = False, dice.choice([0, 6])
        vars(self).update(settings)
        self.witness = Witness(self, None if script else undisturbed(self.script))
        # FSDP's workers divide their work, but a script's own sum would leave out the siblings'.
        self._is_divided = dice.random() < 0.6 and self.script.form != "own reduction"
        self._runs = itertools.count(1)

    def run(self):
        """A job that has finished is started once more, and must then find nothing to do."""
        while not self.witness.is_over:
            self._run_once()
        if self.folder and not self.witness.drifted_at:
            self.faults_left = 0
            self._run_once()

    # A run.

    def _run_once(self):
        dice = self.dice
        self._run = run = Run(next(self._runs), dice, self.min_workers, self.replica_size)
        self._ids, self._jobs, self.is_disk_full = itertools.count(1), {}, False
        self.was_unable_to_write = False
        self.witness.begin_run(run)
        for _ in range(dice.randint(self.min_workers, self.most_founders)):
            run.replicas.append(self._start_replica(is_member=True))
        faults = ["join"] if self.drifts else self.faults
        odds = dice.choice([0.01, 0.03, 0.1])
        for _ in range(MOST_EVENTS):
            if self.faults_left and run.replicas and dice.random() < odds:
                self.faults_left -= 1
                getattr(self, f"_{dice.choice(faults)}")()
            if not self._jobs:
                self.witness.end_run()
                return
            if run.replicas and run.waiting_joiners:
                dice.choice(dice.choice(run.replicas)).joiner_waits = True
            self._note_disks()
            self._advance()
        raise AssertionError("the job never ends")

    def _start_replica(self, is_member):
        workers = [Worker(self._run, next(self._ids), i) for i in range(self.replica_size)]
        for each in self._run.new_subgroup(workers) if self.script.local else ():
            each.host.siblings = each
        for worker in workers:
            parts = self.replica_size if self._is_divided else 1
            disk = self.folder and functools.partial(
                Disk, self.folder[worker.index], self.dice.randint(1, self.labels), self
            )
            division = Division(worker.index % parts, parts)
            worker.is_member = is_member
            self._jobs[worker] = job = Job(self.script, worker, division, disk, self)
            worker.greenlet = greenlet.greenlet(job.run)
        return workers

    def _advance(self):
        run = self._run
        if ready := [w for w in self._jobs if w.call is None or w.is_gone]:
            worker = self.dice.choice(ready)
            self._resume(worker, Killed() if worker.call else worker.answer)
        elif not run.replicas:
            self._resume(run.joiners[0][0], AttachError("the run has ended"))
        elif not run.finish_call():
            is_waiting = all(w.call.signature == ("sync", True) for w in run.workers)
            assert is_waiting and len(run.replicas) < self.min_workers, "the job never ends"
            self._end_run() if self.dice.random() < 0.3 else self._join()

    def _resume(self, worker, answer):
        worker.answer = worker.call = error = None
        try:
            if isinstance(answer, BaseException):
                worker.greenlet.throw(answer)
            else:
                worker.greenlet.switch(*[answer] * (answer is not None))
            if not worker.greenlet.dead:
                return
        except (Exception, Killed, Preemption) as raised:
            error = raised
        self._run.remove(worker)
        self.witness.sees_exit(self._jobs.pop(worker), error)

    # Faults.

    def _victims(self, odds_of_all):
        everyone = self._run.workers
        return everyone if self.dice.random() < odds_of_all else [self.dice.choice(everyone)]

    def _kill(self):
        self.witness.sees_kill()
        for worker in self._victims(0.1):
            self._resume(worker, Killed())

    def _give_notice(self):
        self.witness.has_given_notice = True
        is_drain = self.dice.random() < 0.3
        for worker in self._victims(0.3):
            notice = worker.notice
            try:
                if is_drain:
                    notice.drain()
                if not is_drain or notice.must_be_woken:
                    notice.preempt()
            except Preemption as preemption:
                if worker.call:
                    self._resume(worker, preemption)

    def _stop(self):
        self.witness.has_killed = True
        self._end_run()

    def _break_disk(self):
        self.witness.has_broken_disk = True
        self.is_disk_full |= self.dice.random() < 0.4
        for worker in self._victims(0) if self.folder else ():
            if job := self._jobs.get(worker):
                job.disk.is_broken = True

    def _note_disks(self):
        """Whether, for some shard, no member of the run can write."""
        if self.witness.has_broken_disk and self.folder:
            shards = zip(*self._run.replicas, strict=True)
            is_stuck = any(all(self._jobs[w].disk.is_broken for w in each) for each in shards)
            self.was_unable_to_write |= self.is_disk_full or is_stuck

    def _join(self):
        self._run.joiners.append(self._start_replica(is_member=False))

    def _end_run(self):
        for worker in list(self._jobs):
            self._resume(worker, WorkerLostError("too few workers"))
