"""Jobs whose workers make their own `Elastic`, and faults for them to suffer."""

import os
import re
import signal
from pathlib import Path

import numpy as np

from tests.support.cluster import PATIENCE, Team, wait_until


class Job:
    """Its founders are named w0, w1... by rank."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        self.name = None

    def start(self, function, workers, **settings):
        """A new run."""
        self.name = self.cluster.new_job()
        self._settings = {"workers": workers} | settings
        return Team(self.worker(function, f"w{rank}", rank=rank) for rank in range(workers))

    def run(self, function, workers, **settings):
        return self.start(function, workers, **settings).results()

    def joiner(self, function, name):
        """It starts once the others `admit` it."""

        def join():
            wait_until((self_folder / name).exists)
            return function()

        self_folder = self.folder
        return self.worker(join, name)

    def worker(self, function, name, **settings):
        settings |= self._settings | {"name": name, "job": self.name}
        settings = {"coordinator": self.cluster.coordinator.address, "timeout": PATIENCE} | settings
        env = {f"RINGFOLD_{key.upper()}": str(value) for key, value in settings.items()}
        env |= {"JOB_FOLDER": str(self.folder), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        return self.cluster.worker(env).start(lambda _: function())

    def stop_once(self, condition):
        """Workers that wait for the file `stopped` then meet the end at their next call."""
        wait_until(condition)
        self.cluster.coordinator.order("StopJob", self.name)
        wait_until(lambda: self.cluster.coordinator.history(self.name)[0].ended_at)
        (self.folder / "stopped").touch()


def steps_in(path):
    return sorted(int(file.name.split("-")[1]) for file in path.glob("step-*"))


def is_saved(path, step):
    """A checkpoint has its name while it is still being written, but then has a marker too."""
    return steps_in(path) == [step] and not any(path.glob(".writing-*"))


def assert_killed(*workers):
    for worker in workers:
        worker.process.join(PATIENCE)
        assert worker.process.exitcode == -signal.SIGKILL, worker.outcome(0)


def assert_failed(outcomes, kind, pattern):
    for outcome in outcomes:
        assert isinstance(outcome, kind) and re.search(pattern, str(outcome)), repr(outcome)


def the_same(results):
    """What every worker returned, to the bit."""
    for other in results[1:]:
        np.testing.assert_equal(other, results[0])
    return results[0]


def through_faults(job, train, kill=1, join=3, stop=6):
    """Rank 0 of three is killed, a worker joins, all are preempted, and two others resume.

    `train` takes a function to call with its `Elastic` in each step, and that one's options.
    """

    def disturb(elastic):
        if (me(), elastic.step) == ("w0", kill):
            die()
        if elastic.step == join:
            admit(elastic, "late")
        if elastic.step == stop:
            preempt()

    saved = {"checkpoints": job.folder / "saved"}
    victim, *team = job.start(lambda: train(disturb, **saved), 3)
    for error in Team([*team, job.joiner(lambda: train(disturb, **saved), "late")]).outcomes():
        if not (isinstance(error, SystemExit) and error.code == 143):
            raise error if isinstance(error, BaseException) else AssertionError("it ran on")
    assert_killed(victim)
    return the_same(job.run(lambda: train(lambda _: None, **saved), 2))


# What follows runs in the workers.


def me():
    return os.environ["RINGFOLD_NAME"]


def folder():
    return Path(os.environ["JOB_FOLDER"])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def admit(elastic, *names):
    """Returns once a joiner waits. It enters after the step whose vote comes next."""
    for name in names:
        (folder() / name).touch()
    wait_until(lambda: elastic._driver.communicator.joiner_waits)


def preempt():
    os.kill(os.getpid(), signal.SIGTERM)


def await_checkpoint(elastic):
    elastic._driver.saver.close()


def samples_in(mean):
    """Reads a step's samples off the mean of their one-hot rows. An owed one may come twice."""
    counts = np.rint(mean / mean[mean > 0].min()).astype(int)
    np.testing.assert_allclose(mean, counts / counts.sum(), rtol=1e-4)
    return np.repeat(np.arange(len(mean)), counts)


def assert_all_used(batches, samples, epochs, batch_size):
    assert max(map(len, batches)) <= batch_size + -(-batch_size // 4)
    assert np.bincount(np.concatenate(batches).astype(int)).tolist() == [epochs] * samples
