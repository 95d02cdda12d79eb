"""A job says that it has saved only if it has, and then a whole step."""

import os
import re
import resource
import signal
import threading
import time

import jax
import numpy as np
import pytest

import ringfold
from ringfold import EvictedError, RingfoldError, WorkerLostError
from ringfold.elastic import attempts, last_step
from ringfold.state import writing
from ringfold.state.store import Store, StoreError
from tests.elastic.regression import STEPS, check, train
from tests.support import slow
from tests.support.cluster import wait_until
from tests.support.commands import ringfold as command
from tests.support.jobs import (
    admit,
    assert_failed,
    assert_killed,
    await_checkpoint,
    die,
    folder,
    me,
    preempt,
    steps_in,
    the_same,
)


def saved():
    return folder() / "saved"


def fill_disk():
    attempts._REFUSAL_SECONDS = 0.2
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))


def count(before=lambda elastic: None, steps=10**9, **options):
    """Returns the step that it began at. `before` may end the loop."""
    with ringfold.Elastic(np.zeros(1), **options) as elastic:
        first = elastic.step
        for _ in elastic.shares(steps, 1, shuffle=False):
            if before(elastic) == "break":
                break
            elastic.state = elastic.state + elastic.mean(1.0)
        assert elastic.state == elastic.step
    return first


@pytest.mark.parametrize("ending", ["end", "preemption", "break", "exit"])
def test_a_last_save_that_fails_fails_the_job_and_spoils_no_checkpoint(job, ending):
    def before(elastic):
        if elastic.step == 3:
            elastic._driver.saver.save_in_background()
            await_checkpoint(elastic)
            fill_disk()
        if elastic.step == 5 and ending == "preemption":
            preempt()
        if elastic.step == 5 and ending == "exit":
            raise SystemExit(0)
        return elastic.step == 5 and ending

    errors = job.start(lambda: count(before, 6, checkpoints=saved()), 2).outcomes()
    assert_failed(
        errors, RingfoldError, "could not be saved, since .*File too large.* is of step 3"
    )
    assert len([each for each in (job.folder / "saved").iterdir() if "step" in each.name]) == 1
    assert job.run(lambda: count(steps=6, checkpoints=saved()), 1) == [3]


@pytest.mark.parametrize("trouble", ["full", "hung"])
@pytest.mark.parametrize("every", [0, 600])
def test_another_worker_takes_over_from_a_writer_in_trouble(job, trouble, every):
    def work():
        if me() == "w0" and trouble == "full":
            fill_disk()
        if me() == "w0" and trouble == "hung":
            writing._STALLED_SECONDS, Store.write = 0.2, lambda *_: threading.Event().wait()
        return train(await_checkpoint, checkpoints=saved(), checkpoint_every=every)

    check(the_same((team := job.start(work, 2)).results()))
    assert steps_in(job.folder / "saved") == list(range(STEPS - 2 * (not every), STEPS + 1))
    assert any("was not written" in line for line in team[0].log())


def test_periodic_saves_that_keep_failing_end_the_job(job):
    def work():
        fill_disk()
        count(checkpoints=saved(), checkpoint_every=0.05)

    assert_failed(job.start(work, 2).outcomes(), RingfoldError, "too large. There is no checkpoint")


def test_status_and_metrics_show_the_newest_checkpoint_and_failing_saves(job):
    def work():
        def before(elastic):
            room = 1000 if (folder() / "full").exists() else resource.RLIM_INFINITY
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            time.sleep(0.01)

        attempts._REFUSAL_SECONDS = 600
        count(before, checkpoints=saved(), checkpoint_every=0.1)

    def training():
        return next((each.training for each in coordinator.jobs(job.name)), None)

    coordinator = job.cluster.own_coordinator("--http", "127.0.0.1:0", "--dead-after", 3)
    (worker,) = job.start(work, 1)
    wait_until(lambda: training() and training().checkpoint_step)
    (job.folder / "full").touch()
    wait_until(lambda: training().are_saves_failing and training().checkpoint_age_seconds > 1)
    metrics = dict(re.findall(r"^(\w+)\{.*\} (.+)$", coordinator.get("/metrics")[1], re.MULTILINE))
    assert 1 < float(metrics["ringfold_checkpoint_age_seconds"]) < 60
    assert float(metrics["ringfold_unsaved_steps"]) > 0
    assert float(metrics["ringfold_checkpoints_failing"]) == 1
    shown = r"step \d+, with a checkpoint of step \d+ that is \d+ s old. Saves are failing"
    assert re.search(shown, command("status", "--coordinator", coordinator.address).stdout)
    assert re.search(shown, coordinator.get("/")[1])
    with pytest.raises(RingfoldError, match=r"last holder.*its checkpoints are failing"):
        coordinator.order("DrainWorker", job.name, "w0")

    (job.folder / "full").unlink()
    wait_until(lambda: training().can_save)
    assert "once it has saved" in coordinator.order("DrainWorker", job.name, "w0")
    assert worker.outcome().code == 143
    wait_until(lambda: coordinator.history(job.name)[0].outcome == "stopped")


@pytest.mark.parametrize("min_workers", [1, 2])
def test_a_job_that_is_preempted_with_nowhere_to_save_fails(job, min_workers):
    """With 2, the last worker is preempted while it waits for a joiner."""

    def before(elastic):
        if elastic.step == 3 and (me() == "w1" or min_workers == 1):
            preempt()

    team = job.start(lambda: count(before), 2, min_workers=min_workers)
    if min_workers == 2:
        assert team.pop().outcome().code == 143
        team[0].signal(signal.SIGTERM)
    assert_failed(
        team.outcomes(), RingfoldError, "at step 4 with nowhere to save.*Set checkpoints="
    )


def test_the_last_holder_is_not_drained_until_it_has_handed_over(job):
    def before(elastic):
        if me() == "w0" and (folder() / "w1 is to die").exists():
            (folder() / "w0 waits").touch()
            wait_until(lambda: elastic._driver.boundary.has_notice)
            wait_until((folder() / "w1 is dead").exists)
            (folder() / "w1 is to die").unlink()
        if me() == "w0" and elastic._driver.boundary._notice._is_put_off:
            (folder() / "late").touch()
        return me() == "late" and elastic.group.size == 1 and "break"

    coordinator, (drained, other) = job.cluster.coordinator, job.start(lambda: count(before), 2)
    late = job.joiner(lambda: count(before), "late")
    wait_until(lambda: [each for each in coordinator.jobs(job.name) if each.training])
    (job.folder / "w1 is to die").touch()
    wait_until((job.folder / "w0 waits").exists)
    coordinator.order("DrainWorker", job.name, "w0")
    # The reason is another one until w1's first heartbeat from the loop has come.
    with pytest.raises(RingfoldError, match=r"w1 is the last holder.* checkpoints="):
        coordinator.order("DrainWorker", job.name, "w1")
    other.kill()
    (job.folder / "w1 is dead").touch()
    assert drained.outcome().code == 143
    late.result()


@pytest.mark.parametrize("has_copies", [True, False])
@pytest.mark.parametrize("make", [np.zeros, jax.numpy.zeros], ids=["numpy", "jax"])
def test_a_stop_saves_no_step_that_has_half_changed_the_state(job, make, has_copies):
    def work(pauses):
        if not has_copies:
            last_step._COPIED_BYTES_A_SECOND = 1e-9
        state = {"decays": make(1), "updates": make(1)}
        with ringfold.Elastic(state, checkpoints=saved()) as elastic:
            first = elastic.step
            for _ in elastic.shares(10, 1):
                elastic.state["decays"] += 1
                if pauses and elastic.step == 5:
                    (folder() / me()).touch()
                    wait_until((folder() / "stopped").exists)
                elastic.state["updates"] += elastic.mean(1.0)
        return first, [each.item() for each in elastic.state.values()]

    team = job.start(lambda: work(True), 2)
    job.stop_once(lambda: (job.folder / "w0").exists() and (job.folder / "w1").exists())
    assert_failed(team.outcomes(), WorkerLostError, "an operator stopped the run")
    is_kept = has_copies or make is not np.zeros
    assert is_kept or "finished 5 steps, but this worker could save only 0" in str(team[0].log())
    assert job.run(lambda: work(False), 1) == [(5 * is_kept, [10, 10])]


def test_a_stop_that_meets_the_start_of_a_loop_saves_nothing_of_its_items_code(job):
    def work(pauses):
        with ringfold.Elastic(np.ones(1), checkpoints=saved()) as elastic:
            first = elastic.step
            for item in elastic.epochs(2):
                elastic.state *= 2
                if pauses and item == 1:
                    (folder() / "paused").touch()
                    wait_until((folder() / "stopped").exists)
                for _ in elastic.shares(2, 1):
                    elastic.state += elastic.mean(1.0)
        return first, elastic.state.item()

    team = job.start(lambda: work(True), 1)
    job.stop_once((job.folder / "paused").exists)
    assert_failed(team.outcomes(), WorkerLostError, "an operator stopped the run")
    assert job.run(lambda: work(False), 1) == [(2, 10)]


@pytest.mark.parametrize("leaving", ["break", SystemExit, KeyboardInterrupt])
def test_a_step_that_the_script_leaves_halfway_is_not_saved(job, leaving):
    def work(leaving):
        with ringfold.Elastic(np.zeros(2), checkpoints=saved()) as elastic:
            for _ in elastic.shares(9, 1):
                elastic.state[0] += 1
                if (leaving, elastic.step) == ("break", 5):
                    break
                mean = elastic.mean(1.0)
                if isinstance(leaving, type) and elastic.step == 5:
                    raise leaving
                elastic.state[1] += mean
        return elastic.state.tolist()

    job.start(lambda: work(leaving), 1).outcomes()
    assert steps_in(job.folder / "saved") == [5] and job.run(lambda: work(None), 1) == [[9, 9]]


def test_a_preempted_worker_saves_if_the_one_that_was_to_stay_dies_after_its_vote(job):
    def after(elastic):
        if (me(), elastic.step) == ("w1", 3):
            die()

    def work():
        train(lambda e: (me(), e.step) == ("w0", 3) and preempt(), after, checkpoints=saved())

    last, heir = job.start(work, 2)
    assert last.outcome().code == 143 and steps_in(job.folder / "saved") == [4]
    assert f"step 4 is saved in {job.folder / 'saved'}" in str(last.log())
    assert_killed(heir)


def test_a_large_state_is_copied_for_the_steps_that_will_evaluate_after_their_update(job):
    def work():
        last_step._COPIED_BYTES_A_SECOND = 1e-9
        with ringfold.Elastic(np.zeros(1), checkpoints=saved()) as elastic:
            for _ in elastic.shares(20, 1):
                elastic.state += elastic.mean(1.0)
                if elastic.step % 5 == 4:
                    elastic.map(lambda _: elastic.step == 9 and preempt(), range(3))

    assert job.start(work, 1)[0].outcome().code == 143 and steps_in(job.folder / "saved") == [9]


def evaluating(where, during=lambda: None):
    """Each item changes the state before and after its evaluation, which must count once."""

    def evaluate(place):
        if place == where == "by hand":
            during()
        elif place == where:
            elastic.map(lambda _: during(), range(200))

    with ringfold.Elastic(jax.numpy.zeros(1), checkpoints=saved()) as elastic:
        first = elastic.step
        for item in elastic.epochs(2):
            for step in elastic.steps(ringfold.Indices(6, 2)):
                evaluate(elastic.step == 4 and "before a step")
                for _ in step:
                    step.add(1.0)
                elastic.state += step.mean()
                evaluate(elastic.step == 4 and "after its update")
            elastic.state *= 2
            evaluate(item == 0 and "after a loop")
            evaluate(item == 0 and "by hand")
            elastic.state += 1
        return first, elastic.state.item()


@pytest.mark.parametrize(
    ("where", "step"), [("before a step", 4), ("after its update", 4), ("after a loop", 3)]
)
def test_a_notice_during_map_saves_and_leaves_at_once(job, where, step):
    def during():
        assert not told, "it went on with the evaluation"
        told.append(preempt())

    told = []
    assert [e.code for e in job.start(lambda: evaluating(where, during), 2).outcomes()] == [143] * 2
    assert job.run(lambda: evaluating(where), 1) == [(step, 21)]


def test_a_notice_between_loops_saves_while_the_script_runs_on(job):
    def during():
        def fail_once(*_):
            Store.write = write
            raise StoreError("the connection was reset")

        write, Store.write = Store.write, fail_once
        preempt()
        threading.Event().wait()

    team = job.start(lambda: evaluating("by hand", during), 2)
    wait_until(lambda: steps_in(job.folder / "saved") and not [*job.folder.glob("saved/.writing*")])
    for worker in team:
        worker.kill()
    assert job.run(lambda: evaluating("by hand"), 1) == [(3, 21)]


def test_one_worker_leaves_a_map_at_once_and_the_others_finish_it(job):
    def work():
        return evaluating("after a loop", lambda: me() == "w1" and preempt())

    staying, leaving = job.start(work, 2)
    assert leaving.outcome().code == 143 and staying.result() == (0, 21)


@pytest.mark.parametrize(("loses_store", "old_is_further"), [(0, 0), (0, 1), slow(1, 0), (1, 1)])
def test_of_two_live_runs_the_one_with_fewer_steps_stops(job, loses_store, old_is_further):
    def work(steps):
        with ringfold.Elastic(0) as elastic:
            for _ in elastic.shares(steps + 1, 1):
                while elastic.step == steps and not elastic.mean((folder() / "end").exists() + 0.0):
                    (folder() / me()).touch()
                    time.sleep(0.02)
            return elastic.step

    coordinator = job.cluster.own_coordinator("--dead-after", 1)
    (old,) = job.start(lambda: work(5), 1)
    wait_until((job.folder / "w0").exists)
    old.signal(signal.SIGSTOP)
    if loses_store:
        coordinator.kill()
        coordinator.state_dir /= "another"
        coordinator.start()
    # The first to come may be taken for a joiner, and sent away with the run that seems lost.
    while not (job.folder / "new").exists():
        new = job.worker(lambda: work(3 if old_is_further else 7), "new")
        wait_until(lambda new=new: (job.folder / "new").exists() or new.has_answered(), 20)
    old.signal(signal.SIGCONT)
    winner, loser = (old, new) if old_is_further else (new, old)
    assert_failed(
        [loser.outcome()], EvictedError, r"another run of the job is at step \d, and this"
    )
    (job.folder / "end").touch()
    assert winner.result() == (6 if old_is_further else 8)


def test_two_runs_with_coordinators_of_their_own_meet_in_their_folder(job):
    def work(before):
        os.environ["RINGFOLD_JOB"] = "one name"
        return count(before, 9, checkpoints=saved(), checkpoint_every=0)

    def pause(elastic):
        await_checkpoint(elastic)
        if elastic.step == 2:
            (folder() / "paused").touch()
            wait_until(lambda: 9 in steps_in(saved()) and not [*saved().glob(".writing*")])

    (old,) = job.start(lambda: work(pause), 1)
    wait_until((job.folder / "paused").exists)
    job.cluster.own_coordinator()
    assert job.run(lambda: work(await_checkpoint), 1) == [2]
    assert_failed([old.outcome()], EvictedError, "another run of this job has written .*step-0+9")
    assert steps_in(job.folder / "saved") == [7, 8, 9]


def test_a_joiner_that_holds_a_newer_checkpoint_says_so(job):
    def before(elastic):
        if me() == "w0" and elastic.step == 1:
            admit(elastic, "late")

    job.run(lambda: count(steps=9, checkpoints=folder() / "late's"), 1)
    team = job.start(lambda: count(before, 5, checkpoints=saved()), 1)
    (late := job.joiner(lambda: count(steps=5, checkpoints=folder() / "late's"), "late")).result()
    team.results()
    assert re.search("joined a run at step 2, .* newer checkpoint .*step-0+9-", str(late.log()))
