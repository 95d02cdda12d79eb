"""`ringfold drain`, `evict` and `stop`, on real jobs."""

import signal
import subprocess
import threading

import pytest

from ringfold import AttachError, EvictedError, Replica, RingfoldError, WorkerLostError
from tests.elastic.regression import BATCH, check, train
from tests.faults.calls import assert_all, await_state, roll_call
from tests.support.cluster import RINGFOLD, wait_until
from tests.support.commands import assert_one_line_refusal, ringfold
from tests.support.jobs import Job, folder, me, the_same


@pytest.fixture
def job(cluster, tmp_path):
    return Job(cluster, tmp_path)


def command(cluster, verb, job, *worker):
    return ringfold(verb, "--coordinator", cluster.coordinator.address, "--job", job, *worker)


def reasons(cluster, job):
    return [change.reason for change in cluster.coordinator.history(job)[-1].changes]


def on_a_thread(function):
    def catch():
        try:
            found.append(function())
        except SystemExit as leaving:
            found.append(leaving)

    found = []
    (thread := threading.Thread(target=catch)).start()
    thread.join()
    return found[0]


@pytest.mark.parametrize("run", [lambda loop: loop(), on_a_thread], ids=["main", "another thread"])
def test_a_drained_worker_costs_no_step_and_no_sample(cluster, job, run):
    def before(elastic):
        if (me(), elastic.step) == ("w1", 3):
            (folder() / "in step 3").touch()
            wait_until(lambda: elastic._driver.boundary._notice.has_come)

    team = job.start(lambda: run(lambda: train(before)), 3)
    wait_until((job.folder / "in step 3").exists)
    assert command(cluster, "drain", job.name, "w1").stdout == "gave notice to w1\n"
    assert isinstance(leaving := team.pop(1).outcome(), SystemExit) and leaving.code == 143
    assert max(map(len, check(the_same(team.results())))) == BATCH
    assert reasons(cluster, job.name)[1:] == ["w1 was drained by an operator"]


def test_a_notice_outlives_a_restart_and_is_a_sigterm_to_a_loop_written_by_hand(cluster):
    coordinator = cluster.own_coordinator()
    team = cluster.team(3, min_workers=1)
    coordinator.kill()
    (drained := team.pop()).signal(signal.SIGSTOP)
    coordinator.start()
    coordinator.order("DrainWorker", team.job, "w2")
    coordinator.kill()
    coordinator.start()
    drained.signal(signal.SIGCONT)
    drained.process.join(60)
    assert drained.process.exitcode == -signal.SIGTERM
    assert team.run(roll_call) == [3, 3]
    assert reasons(cluster, team.job)[1].startswith("w2 was drained by an operator and died")


def test_a_notice_to_one_worker_drains_its_replica(cluster):
    def own(rank):
        return {"replica": Replica("ab"[rank // 2], rank % 2, 2), "rank": None}

    team = cluster.team(4, own, workers=2, min_workers=1)
    team.run(lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    assert cluster.coordinator.order("DrainWorker", team.job, "w3") == "gave notice to w2, w3"
    states = {each.name: each.state for each in cluster.coordinator.jobs(team.job)[0].workers}
    assert states == {"w0": "running", "w1": "running", "w2": "draining", "w3": "draining"}
    assert cluster.coordinator.order("EvictWorker", team.job, "b") == "evicted w2, w3"
    assert team[:2].run(roll_call) == [1, 2]


def test_an_evicted_worker_goes_at_once_from_the_job_and_its_subgroups(cluster):
    def split(group):
        group.sub = group.split(0)

    team = cluster.team(3, min_workers=1, timeout=600)
    team.run(split)
    team[:2].start(lambda group: (roll_call(group), roll_call(group.sub)))
    await_state(cluster, team, "stuck")
    assert command(cluster, "evict", team.job, "w2").stdout == "evicted w2\n"
    assert team[:2].results() == [(3, 3)] * 2
    errors = team[2:].attempt(roll_call) + team[2:].attempt(lambda group: roll_call(group.sub))
    assert_all(errors, EvictedError, "removed by an operator")
    assert reasons(cluster, team.job)[1:] == ["w2 was removed by an operator"]
    assert cluster.coordinator.jobs(team.job)[0].evictions == 1


def test_an_eviction_ends_a_fixed_job_and_a_frozen_worker_hears_of_it_when_it_wakes(cluster):
    team = cluster.team(2)
    team[1].signal(signal.SIGSTOP)
    cluster.coordinator.order("EvictWorker", team.job, "w1")
    assert_all(team[:1].attempt(roll_call), WorkerLostError, "w1 was removed by an operator")
    team[1].signal(signal.SIGCONT)
    assert_all(team[1:].attempt(roll_call), EvictedError, "removed by an operator")


def test_a_stop_gives_each_call_one_outcome_and_reaches_everyone(cluster):
    def count_calls(group):
        group.sub, calls = group.split(0), 0
        while True:
            try:
                group.all_reduce(1)
            except WorkerLostError as error:
                return calls, str(error)
            calls += 1

    team = cluster.team(3, min_workers=1).start(count_calls)
    joiner = cluster.attach(job=team.job, min_workers=1)
    joiner.result()
    wait_until(lambda: len(cluster.coordinator.jobs(team.job)) == 2)
    assert command(cluster, "stop", team.job).stdout == f"stopped job {team.job}\n"
    calls, error = the_same(team.results())
    assert calls > 0 and "an operator stopped the run" in error
    errors = team.attempt(lambda group: group.sub.barrier())
    errors.append(joiner.start(lambda group: group.sync(0)).outcome())
    assert_all(errors, RingfoldError, "an operator stopped the run")
    assert [run.outcome for run in cluster.coordinator.history(team.job)] == ["stopped"]
    assert cluster.team(1, job=team.job).run(roll_call) == [1]


def test_a_stop_waits_for_no_frozen_worker(cluster):
    team = cluster.team(2, timeout=600)
    team[1].signal(signal.SIGSTOP)
    team[0].start(roll_call)
    cluster.coordinator.order("StopJob", team.job)
    assert_all([team[0].outcome()], WorkerLostError, "an operator stopped the run")
    team[1].signal(signal.SIGCONT)
    assert_all(team[1:].attempt(roll_call), RingfoldError, "an operator stopped the run")


@pytest.mark.parametrize("order", [("StopJob",), ("EvictWorker", "w1")], ids=["stop", "evict"])
def test_messages_end_too(cluster, order):
    def talk(group):
        if group.rank == 2:
            return group.recv(0, 1, tag=1)
        while True:
            group.send(0, 1 - group.rank)
            group.recv(0, 1 - group.rank)

    team = cluster.team(3, min_workers=1, timeout=600)
    team[:2].run(lambda group: (group.send(0, 1 - group.rank), group.recv(0, 1 - group.rank)))
    team.start(talk)
    cluster.coordinator.order(order[0], team.job, *order[1:])
    assert_all(team.outcomes(), RingfoldError, "an operator")


@pytest.mark.slow
def test_a_run_that_was_stopped_while_it_seemed_lost_does_not_wake(cluster):
    coordinator = cluster.own_coordinator("--dead-after", 1)
    (worker,) = team = cluster.team(1, min_workers=1, timeout=1)
    coordinator.kill()
    worker.signal(signal.SIGSTOP)
    coordinator.start()
    wait_until(lambda: coordinator.history()[0].outcome == "lost")
    coordinator.order("StopJob", team.job)
    worker.signal(signal.SIGCONT)
    errors = wait_until(lambda: [e for e in team.attempt(roll_call) if isinstance(e, Exception)])
    assert_all(errors, WorkerLostError, "an operator stopped the run")


def test_the_last_worker_of_a_loop_written_by_hand_is_not_drained(cluster):
    team = cluster.team(1, min_workers=1)
    assert_one_line_refusal(command(cluster, "drain", team.job, "w0"), "last holder of the job's")
    assert team.run(roll_call) == [1]


def test_a_stopped_job_resumes_from_its_last_finished_step(cluster, job):
    def before(elastic):
        if elastic.step == 3:
            (folder() / me()).touch()
            wait_until((folder() / "stopped").exists)

    checkpoints = job.folder / "checkpoints"
    team = job.start(lambda: train(before, checkpoints=checkpoints), 2)
    job.stop_once(lambda: (job.folder / "w0").exists() and (job.folder / "w1").exists())
    assert_all(team.outcomes(), WorkerLostError, "an operator stopped the run")

    def resume():
        steps = []
        return train(lambda elastic: steps.append(elastic.step), checkpoints=checkpoints), steps[0]

    ((result, first_step),) = job.run(resume, 1)
    assert first_step == 3 and check(result)


def test_workers_that_wait_for_a_start_can_be_removed(cluster):
    name = cluster.new_job()
    first, second = (cluster.attach(job=name, workers=3, name=each) for each in "ab")
    wait_until(lambda: [len(job.workers) for job in cluster.coordinator.jobs(name)] == [2])
    cluster.coordinator.order("EvictWorker", name, "a")
    assert_all([first.outcome()], AttachError, "removed by an operator")
    cluster.coordinator.order("StopJob", name)
    assert_all([second.outcome()], AttachError, "an operator stopped")


def test_a_command_that_cannot_be_carried_out_says_why_and_changes_nothing(cluster):
    team = cluster.team(3, lambda rank: {"name": "w1" if rank else "w0"})
    assert_one_line_refusal(command(cluster, "drain", team.job, "w0"), "is not elastic")
    for arguments, cause in [
        (("StopJob", "other"), "no job named other"),
        (("EvictWorker", team.job, "w9"), "no worker named w9. Its workers are w0, w1, w1"),
        (("EvictWorker", team.job, ""), "no worker named"),
        (("EvictWorker", team.job, "w1"), "2 workers are named w1: give one of their addresses"),
    ]:
        with pytest.raises(RingfoldError, match=cause):
            cluster.coordinator.order(*arguments)
    assert team.run(roll_call) == [5] * 3
    address = cluster.coordinator.plan(team.job).members[2].address
    cluster.coordinator.order("EvictWorker", team.job, address)
    assert_all(team[2:].attempt(roll_call), EvictedError)
    team[:2].attempt(roll_call)
    assert reasons(cluster, team.job)[1] == f"w1 was removed by an operator (w1 at {address})"


@pytest.mark.slow
def test_the_launcher_replaces_nobody_that_was_drained_or_stopped(cluster, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import time, ringfold\n"
        "with ringfold.Elastic(0) as elastic:\n"
        "    for _ in elastic.shares(10**6, 2):\n"
        "        time.sleep(0.02)\n"
    )
    # The launcher's own token is revoked, so it can learn nothing from the coordinator.
    (token := tmp_path / "token").write_text("old")
    coordinator, name = cluster.own_coordinator("--token-file", token, "--http", "127.0.0.1:0"), "j"
    coordinator.token = "old"
    launch = [*RINGFOLD, "run", "-n2", "--restarts=5", "--coordinator", coordinator.address, script]
    with subprocess.Popen(
        ["env", f"RINGFOLD_JOB={name}", "RINGFOLD_TOKEN=old", *launch],
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            wait_until(lambda: steps_of(coordinator, name))
            token.write_text(new := "new")
            coordinator.token = new
            wait_until(lambda: coordinator.get("/metrics")[0] == 200)
            coordinator.order("DrainWorker", name, "worker-1")
            said = next(line for line in launcher.stderr if "worker 1" in line)
            coordinator.order("StopJob", name)
            rest = launcher.communicate(timeout=60)[1]
        finally:
            launcher.kill()
    assert "worker 1 was drained; the others carry on" in said
    assert launcher.returncode == 1 and "replacement" not in rest
    assert "[0] ringfold: an operator stopped the run" in rest and "Traceback" not in rest
    assert [run.outcome for run in coordinator.history(name)] == ["stopped"]


def test_a_replacement_gets_the_token_that_is_in_the_launchers_file_by_then(cluster, tmp_path):
    (tmp_path / "token").write_text("old")
    (tmp_path / "train.py").write_text(
        "import os, pathlib, sys\n"
        "print(os.environ['RINGFOLD_TOKEN'])\n"
        "pathlib.Path('token').write_text('new')\n"
        "sys.exit(os.environ['RINGFOLD_NAME'].startswith('worker-0@'))\n"
    )
    coordinator = cluster.own_coordinator(env={"RINGFOLD_TOKEN": "old"})
    options = "-n1", "--min-workers=1", "--restarts=1", "--coordinator", coordinator.address
    env = {"RINGFOLD_TOKEN_FILE": "token", "RINGFOLD_JOB": cluster.new_job()}
    finished = ringfold("run", *options, "train.py", env=env, cwd=tmp_path)
    assert finished.stdout == "[0] old\n[0.1] new\n"


def steps_of(coordinator, name):
    workers = [worker for job in coordinator.jobs(name) for worker in job.workers]
    return min((worker.progress.steps if worker.progress else 0 for worker in workers), default=0)
