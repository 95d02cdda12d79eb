import os
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy

import ringfold
from ringfold import CoordinatorLostError
from ringfold.state.store import Store
from tests.elastic.regression import STEPS, check, train
from tests.support import ROOT
from tests.support.jobs import assert_killed, await_checkpoint, die, folder, me, steps_in, the_same

SAMPLE = ROOT / "tests" / "data" / "checkpoints_v1" / "tree"


def preempt_at(step):
    return lambda elastic: elastic.step == step and os.kill(os.getpid(), signal.SIGTERM)


def save_now(elastic):
    elastic._driver.saver.save_in_background()
    await_checkpoint(elastic)


def resume(place=lambda: folder() / "saved", **options):
    """Returns the first step that it ran, and the job's result."""
    steps = []
    result = train(lambda elastic: steps.append(elastic.step), checkpoints=place(), **options)
    return min(steps, default=None), result


def test_a_job_whose_workers_are_all_told_resumes_from_the_founder_that_has_the_newest(job):
    def own_folder():
        return folder() / me()

    for error in job.start(lambda: train(preempt_at(6), checkpoints=own_folder()), 2).outcomes():
        assert error.code == 143
    assert steps_in(job.folder / "w0") == steps_in(job.folder / "w1") == [7]
    shutil.rmtree(job.folder / "w0")

    first, result = the_same(job.run(lambda: resume(own_folder), 3))
    assert first == 7 and max(map(len, check(result))) == 10
    assert the_same(job.run(lambda: resume(own_folder), 1))[0] is None  # It has finished.


def test_a_kill_during_a_write_leaves_the_last_one_whole_and_what_is_owed_is_kept(job):
    def work():
        def write_half(store, name, size, chunks):
            write(store, name, size, chunks)
            if len(steps_in(folder() / "saved")) == 2:
                os.truncate(store.url_of(name), size // 2)
                die()

        def before(elastic):
            if (me(), elastic.step) == ("w1", 2):
                die()
            if elastic.step in (3, 9):
                save_now(elastic)

        write, Store.write = Store.write, write_half
        train(before, checkpoints=folder() / "saved")

    assert_killed(*job.start(work, 2))
    first, result = the_same(job.run(resume, 2))
    assert first == 3 and list(map(len, check(result)[2:6])) == [5, 13, 4, 11]


def test_a_job_that_is_resumed_again_and_again_keeps_three(job):
    def work(step):
        os.environ["RINGFOLD_JOB"] = "resumed"
        train(preempt_at(step), checkpoints=folder() / "saved")

    for step in range(5):
        assert job.start(lambda step=step: work(step), 1)[0].outcome().code == 143
    assert steps_in(job.folder / "saved") == [3, 4, 5]
    assert len(list((job.folder / "saved").iterdir())) == 4  # The last run's label too.


def test_a_shared_folder_keeps_a_runs_newest_three_and_a_damaged_one_is_passed_over(job):
    saved = job.folder / "saved"
    job.run(lambda: train(await_checkpoint, checkpoints=saved, checkpoint_every=0), 2)
    assert steps_in(saved) == [STEPS - 2, STEPS - 1, STEPS]

    _, flipped, cut = files = sorted(saved.glob("*.safetensors"))
    assert safetensors.numpy.load_file(cut)["state['count']"] == STEPS
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\xff")
    os.truncate(cut, 500)
    first, result = the_same(job.run(resume, 2))
    assert first == STEPS - 2 and check(result)

    for file in saved.glob("*.safetensors"):
        file.write_bytes(b"")
    with pytest.raises(ValueError, match="every checkpoint is damaged"):
        job.run(resume, 1)
    assert all(file.exists() for file in files)


def test_the_last_finished_step_is_saved_before_a_coordinator_lost_error(job):
    def before(elastic):
        if (me(), elastic.step) == ("w1", 4):
            os.kill(coordinator, signal.SIGKILL)
            die()

    coordinator = job.cluster.own_coordinator().process.pid
    team = job.start(lambda: train(before, checkpoints=folder() / "saved"), 2, timeout=2)
    assert isinstance(team[0].outcome(), CoordinatorLostError)
    assert steps_in(job.folder / "saved") == [4]


def test_a_checkpoint_of_version_1_resumes_but_only_on_its_own_terms(job):
    def other_state():
        ringfold.Elastic({"weights": np.zeros(4)}, checkpoints=folder() / "saved")

    shutil.copytree(SAMPLE, job.folder / "saved")
    with pytest.raises(ValueError, match="seed=1, but the checkpoint has 0"):
        job.run(lambda: resume(seed=1), 1)
    with pytest.raises(ValueError, match=r"where this job has .*float64\[4\]"):
        job.run(other_state, 1)
    first, result = the_same(job.run(resume, 2))
    assert first == 3 and list(map(len, check(result)[2:4])) == [5, 13]


def test_a_checkpoint_of_version_1_from_a_later_loop_resumes_at_that_item(job):
    """It stands in the second loop, and owes two samples to the data of the first and the third."""

    def work(has_epochs):
        state = {"uses": np.zeros((2, 12)), "scale": 1.0}
        with ringfold.Elastic(state, checkpoints=folder() / "saved") as elastic:
            phases = list(enumerate([12, 9, 12]))
            for phase, samples in elastic.epochs(phases) if has_epochs else phases:
                for rows in elastic.shares(samples, 4, seed=phase):
                    used = elastic.mean(np.bincount(rows, minlength=12) / len(rows))
                    elastic.state["uses"][phase % 2] += np.rint(used / used[used > 0].min())
                elastic.state["scale"] *= 2
        return elastic.state["uses"].tolist(), elastic.state["scale"], elastic.step, elastic.epoch

    shutil.copytree(SAMPLE.with_name("loops"), job.folder / "saved")
    with pytest.raises(ValueError, match=r"checkpoint is past this loop.*elastic\.epochs\(n\)"):
        job.run(lambda: work(False), 1)
    # Release 0.2 ends with the same.
    assert job.run(lambda: work(True), 2) == [([[2] * 12, [1] * 9 + [0] * 3], 8, 9, 3)] * 2


@pytest.mark.parametrize("step", [1, 3, 5])
def test_code_before_and_between_loops_counts_once_in_a_resumed_job(job, step):
    def work(preempt=lambda elastic: None):
        with ringfold.Elastic(np.array([0.0, 1.0]), checkpoints=folder() / "saved") as elastic:
            first = elastic.step
            for _ in elastic.epochs(3):
                elastic.state[1] /= 2
                for _ in elastic.shares(4, 1):
                    preempt(elastic)
                    elastic.state[0] += elastic.state[1]
            return first, elastic.state.tolist()

    assert job.start(lambda: work(preempt_at(step)), 1).outcomes()[0].code == 143
    assert job.run(work, 2) == [(step + 1, [3.5, 0.125])] * 2
