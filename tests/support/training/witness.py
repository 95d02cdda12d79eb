"""What must hold in every life of a job. The scripts and the world report here."""

import collections

import numpy as np

from ringfold import AttachError, MismatchError, WorkerLostError
from ringfold.elastic.preemption import Preemption
from tests.support.training.model import Killed
from tests.support.training.script import EPOCHS, SAMPLES
from tests.support.training.tags import Tags

# Under local steps a vote waits for the next call, and is heard some steps after that.
_STEPS_OF_A_VOTE = 6


class Witness:
    """`expected` has the states of an undisturbed job, unless this is that job."""

    def __init__(self, world, expected):
        self.states, self.is_over = {}, False
        self.drifted_at = None
        """How many steps the first wrong state has had."""
        self._world, self._script, self._expected = world, world.script, expected
        steps = EPOCHS * world.script.steps_an_epoch
        self.best_step, self._drift_step = world.dice.randrange(steps), world.dice.randrange(steps)
        self._is_calm = not world.faults_left and not world.script.local
        self._lag, self.tags = _STEPS_OF_A_VOTE if world.script.local else 0, Tags(SAMPLES)
        self._saved_step = 0
        """No run may begin before it."""

    def begin_run(self, run):
        self._run, self._is_restart = run, self.is_over
        self.has_killed = self.has_given_notice = self.has_broken_disk = False
        self._has_said_lost = self._has_been_ended = False
        self._begun_step = self._finished_step = self._latest_step = 0
        self._unsaved_steps = set()
        """Those before which a kill may have taken the writer, between its vote and its write."""
        self._steps_after_notice = collections.defaultdict(set)
        self._known_joiners, self._drawers, self._ends = set(), {}, []

    def end_run(self):
        world = self._world
        if self.drifted_at:
            assert not self._ends, "a drift went unnoticed"
            saved = (key.step for files in world.folder or () for key in files)
            assert max(saved, default=0) < self.drifted_at, "a drift went into a checkpoint"
        self.is_over = bool(self._ends or self.drifted_at)
        is_quiet = not (self.has_killed or self._has_said_lost or self.is_over)
        if is_quiet and not world.folder and not self._has_been_ended:
            assert not self._finished_step, "steps were lost in silence"
        if world.folder and not self.has_killed and not self._has_said_lost:
            self._saved_step = max(self._saved_step, self._finished_step)
        elif world.folder and not (
            world.checkpoint_every or world.is_disk_slow or self.has_broken_disk
        ):
            self._saved_step = max(self._saved_step, self._begun_step - 2 * self._lag)

    def sees_kill(self):
        self.has_killed = True
        self._unsaved_steps.add(self._latest_step + 1)

    def sees_step(self, job):
        worker, step = job.worker, job.elastic.step
        if job.merges:
            self.tags.check(job.merges.outer._merged["tags"])
        if job.is_in_extra_step:
            return
        self._latest_step = max(self._latest_step, step)
        if step not in self._unsaved_steps:
            self._begun_step = max(self._begun_step, step)
        assert step >= self._saved_step and not self._is_restart, "finished steps were lost"
        # A step that has begun is finished by whoever is left, its owed batches included.
        is_enough = len(worker.members) >= worker.min_workers
        assert is_enough or step in job.steps, "too few workers trained"
        assert not self.drifted_at or step < self._noticed_by, "a drift was noticed late"
        if worker.notice.has_come and not worker.notice._is_put_off:
            self._steps_after_notice[worker].add(step)
            assert len(self._steps_after_notice[worker]) < 2 + self._lag, "a notice was ignored"
        if worker.joiner_waits and not self._script.has_call_before_loop:
            worker.steps_with_news.add(step)
            assert len(worker.steps_with_news) < 2 + self._lag, "a joiner was ignored"
            self._known_joiners.update(each for r in self._run.waiting_joiners for each in r)
        if self._is_calm and step > self.best_step:
            assert job.toy.plain["best"], "rank 0's plain value was not passed on"

    def sees_micro_batch(self, job, has_read):
        is_alone = self.has_killed or self.has_given_notice
        assert not has_read or is_alone, "the others waited for a worker that was behind"

    def sees_share(self, job):
        drawer = job.worker.id - job.worker.index, job.toy.division.part
        first = self._drawers.setdefault(job.toy.generators.draw, drawer)
        assert first == drawer, "two shares had one seed"

    def sees_end_of_item(self, job, item):
        assert not self._is_restart, "a finished item ran again"
        assert job.elastic.step == (item + 1) * self._script.steps_an_epoch, "a wrong state"
        self._compare(item, job, item + 1)

    def sees_end(self, job):
        assert job.elastic.step == EPOCHS * self._script.steps_an_epoch, "a wrong state"
        self._compare("end", job, EPOCHS)
        self._ends.append((job.toy.model["weight"].item(), job.worker.index))
        weights = {weight for weight, index in self._ends if index == job.worker.index}
        assert len(weights) == 1, "the workers' states differ"

    def sees_exit(self, job, error):
        if job.elastic is not None:
            self._finished_step = max(self._finished_step, job.elastic.step)
        self._has_been_ended |= isinstance(error, WorkerLostError)
        said = " ".join([str(error), *getattr(error, "__notes__", ())])
        self._has_said_lost |= "could not be saved" in said or "nowhere to save" in said
        if isinstance(error, AttachError):
            may_miss = (
                self._ends or self.has_killed or job.worker.min_workers > 1 or self.drifted_at
            )
            assert may_miss or job.worker not in self._known_joiners, "a joiner was left behind"
        elif not self._may_raise(job, error):
            raise error

    def drift(self, job):
        """A joiner's first update goes wrong, or else that of rank 1 in a certain step."""
        step = job.elastic.step
        is_due = job.is_joiner or (job.worker.rank == 1 and step == self._drift_step)
        if not self._world.drifts or not is_due or self.drifted_at:
            return 0.0
        self.drifted_at = self._noticed_by = step + 1
        if self._world.seconds_of_a_check and not job.is_joiner:
            self._noticed_by = 1 << step.bit_length()
        return 1.0

    def _may_raise(self, job, error):
        if isinstance(error, Killed | Preemption | WorkerLostError | None):
            return True
        if isinstance(error, MismatchError) and "states differ" in str(error):
            return self.drifted_at
        if "nowhere to save" in str(error):
            is_waiting = len(job.worker.members) < job.worker.min_workers
            votes = job.elastic._driver.boundary.votes[job.worker.id]
            is_preempted = any(vote.has_notice and not vote.is_drained for vote in votes)
            is_preempted |= not job.worker.notice.can_wait
            assert is_waiting or is_preempted, "a drain lost the state"
            return not self._world.folder
        if "could not be saved" in str(error):
            return self._world.was_unable_to_write
        may_be_short = self.has_killed or self.has_given_notice
        if isinstance(error, MismatchError):
            return job.is_joiner and self._script.has_call_before_loop and may_be_short
        return "last members were lost" in str(error) and may_be_short

    def _compare(self, moment, job, epochs):
        assert not self.drifted_at, "a drift was noticed late"
        assert job.toy.model["begun"] == job.elastic.step, "half a step was saved"
        uses, weight = (job.toy.model[name].copy() for name in ("uses", "weight"))
        if self._script.local:
            uses = self.tags.uses(job.toy.model["tags"])
        if self._expected is None:
            self.states[moment] = uses, weight
            assert self._script.form == "function" or (uses == epochs).all()
            return
        right_uses, right_weight = self._expected[moment]
        assert np.allclose(uses, right_uses), "a sample was not used once an epoch"
        # The short form's batches change when samples are owed, and local steps with the members.
        is_right = (
            self._script.is_short_form or self._script.local or abs(weight - right_weight) < 1e-9
        )
        assert is_right, "a wrong state"
