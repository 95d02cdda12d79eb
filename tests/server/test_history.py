"""How runs ended and who came and went, across restarts and within the bounds."""

import contextlib
import json
import signal
import time

import pytest

from ringfold_protos.protocol.messages import Hello, JobSettings
from ringfold_server.jobs import events
from ringfold_server.jobs.coordinator import Coordinator, Policy
from ringfold_server.runs.steps import NoteChange, NoteOutcome
from ringfold_server.storage import history
from ringfold_server.storage.sqlite import SqliteStore
from tests.elastic.regression import train
from tests.faults.calls import roll_call
from tests.support.cluster import wait_until
from tests.support.commands import assert_one_line_refusal, ringfold
from tests.support.jobs import Job, preempt


def ending(coordinator, team):
    wait_until(lambda: coordinator.history(team.job)[-1].ended_at)
    run = coordinator.history(team.job)[-1]
    return run.outcome, run.reason


def test_every_change_and_the_end_outlive_restarts(cluster):
    coordinator, began = cluster.own_coordinator(), time.time()
    team = cluster.team(3, min_workers=1)
    team.pop().kill()
    team.run(roll_call)
    coordinator.kill()
    coordinator.start()
    team.append(cluster.attach(job=team.job, min_workers=1, name="é\x1b[2J"))
    team[2].result()
    team[2].start(lambda group: group.sync(0))
    wait_until(lambda: team[:2].run(lambda group: (group.sync(0), group.size)[1]) == [3, 3])
    team[2].result()
    assert [run.outcome for run in coordinator.history()] == ["running"]
    team.run(lambda group: group.close())
    assert ending(coordinator, team)[0] == "finished"
    coordinator.kill()
    coordinator.start()

    arguments = "history", "--coordinator", coordinator.address
    (run,) = json.loads(ringfold(*arguments, "--json").stdout)["runs"]
    assert [(each["epoch"], each["workers"], each["reason"]) for each in run["changes"]] == [
        (1, 3, "started with w0, w1, w2"),
        (2, 2, "w2 died"),
        (3, 3, "é\\x1b[2J joined"),
    ]
    times = [run["started_at"], *(each["time"] for each in run["changes"]), run["ended_at"]]
    assert times == sorted(times) and began < times[0] and times[-1] < time.time()
    env = {"TZ": "UTC", "PYTHONIOENCODING": "ascii"}
    lines = ringfold(*arguments, "--job", team.job, env=env).stdout.splitlines()
    assert lines[0] == f"job {team.job}, run {run['run_id'][:8]}: finished, links on one host"
    stamp = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(times[2]))
    assert lines[2] == f"  {stamp}  epoch 2, 2 in the run: w2 died"
    assert "finished: w0, w1, \\xe9\\x1b[2J left after call" in lines[4]
    assert_one_line_refusal(ringfold(*arguments, "--job", "other"), "no history of a job")


def test_a_run_that_loses_a_worker_it_needs_has_failed(cluster):
    team = cluster.team(2)
    team.pop().kill()
    team.attempt(roll_call)
    outcome, reason = ending(cluster.coordinator, team)
    assert outcome == "failed" and reason.startswith("w1 died, so the run has ended")


@pytest.mark.parametrize(("min_workers", "outcome"), [(None, "failed"), (1, "finished")])
def test_an_exception_after_the_last_call_is_quoted(cluster, min_workers, outcome):
    def finish(group):
        with group:
            group.split(0).barrier()
            if group.rank == 1:
                raise OSError("the disk is full")

    team = cluster.team(2, min_workers=min_workers)
    team.attempt(finish)
    found, reason = ending(cluster.coordinator, team)
    assert found == outcome and reason.endswith("w1 left after OSError: the disk is full")
    assert not [run for run in cluster.coordinator.history() if f"{team.job}/" in run.job]


def test_a_run_that_has_crossed_a_network_stays_on_record_as_such(tmp_path):
    seen = []
    with contextlib.closing(SqliteStore(tmp_path)) as store:
        for links in ("on one host", "in the clear", "on one host"):
            store.commit([NoteChange("job", "run", 1, 2, "", links)], 0)
            seen += [run.encryption for run in store.read_history(lambda job: True).runs]
    assert seen == ["on one host", "in the clear", "in the clear"]


def test_a_run_whose_fate_was_unknown_can_still_be_stopped():
    def outcomes(event, now):
        writes = coordinator.step(event, now).writes
        return [each.outcome for each in writes if isinstance(each, NoteOutcome)]

    hello = Hello("job", 1, "w", "host", "127.0.0.1:1", JobSettings(1), 600)
    *_, save = Coordinator(Policy(), [], bytes, 0).step(events.Opened(hello), 0).writes
    coordinator = Coordinator(Policy(), [save.record], bytes, 0)
    assert outcomes(events.Tick(), 20) == ["unknown"]
    assert outcomes(events.StopJob("job", "me"), 21) + outcomes(events.Tick(), 23) == [
        "running",
        "stopped",
    ]


def test_a_job_that_is_killed_whole_ends_without_waiting_for_its_timeout(cluster):
    team = cluster.team(2, timeout=600)
    for worker in team:
        worker.kill()
    assert ending(cluster.coordinator, team) == ("failed", "w0 died; w1 died")


def test_a_restart_brings_back_no_job_that_has_crashed_or_that_ended_meanwhile(cluster):
    coordinator = cluster.own_coordinator("--dead-after", 2)
    crashed, finished, alive = (cluster.team(2) for _ in range(3))
    for worker in crashed:
        worker.kill()
    assert ending(coordinator, crashed)[0] == "failed"
    cluster.team(1)  # The coordinator has ticked, and written its store, by the time this starts.
    coordinator.kill()
    finished.run(lambda group: group.close())
    coordinator.start()
    assert not coordinator.jobs(crashed.job)
    assert [job.state for job in coordinator.jobs(finished.job)] in (["silent"], [])
    assert ending(coordinator, finished)[0] == "unknown" and not coordinator.jobs(finished.job)
    assert ending(coordinator, crashed)[0] == "failed"
    wait_until(lambda: [job.state for job in coordinator.jobs(alive.job)] == ["running"])
    rerun = cluster.team(2, job=crashed.job)
    assert coordinator.order("EvictWorker", rerun.job, "w1") == "evicted w1"


def test_a_job_that_is_preempted_and_saves_has_not_failed(cluster, tmp_path):
    job = Job(cluster, tmp_path)
    team = job.start(lambda: train(lambda _: preempt(), checkpoints=tmp_path), 2)
    team.job = job.name
    assert [each.code for each in team.outcomes()] == [143] * 2
    assert ending(cluster.coordinator, team)[0] == "preempted"


@pytest.mark.parametrize("outcome", ["stopped", "failed"])
def test_a_job_that_ends_before_all_have_attached_is_in_the_history(cluster, outcome):
    coordinator, job = cluster.coordinator, cluster.new_job()
    worker = cluster.attach(job=job, workers=2)
    wait_until(lambda: coordinator.jobs(job))
    coordinator.order("StopJob", job) if outcome == "stopped" else worker.kill()
    (run,) = wait_until(lambda: coordinator.history(job))
    assert run.outcome == outcome and "when 1 of 2 workers had attached" in run.reason
    assert run.reason in ringfold("history", "--coordinator", coordinator.address).stdout


def test_a_silent_run_is_lost_until_it_wakes(cluster):
    coordinator = cluster.own_coordinator("--dead-after", 1)
    (worker,) = team = cluster.team(1, min_workers=1, timeout=1)
    worker.signal(signal.SIGSTOP)
    assert ending(coordinator, team) == ("lost", "w0 fell silent")
    worker.signal(signal.SIGCONT)
    wait_until(lambda: coordinator.history()[0].outcome == "running")
    worker.run(lambda group: group.close())
    assert ending(coordinator, team)[0] == "finished"


def test_the_oldest_are_dropped_at_the_bounds_and_never_a_running_run(tmp_path, monkeypatch):
    def change(job, epoch=1, reason=""):
        return NoteChange(job, f"id of {job}", epoch, 1, reason)

    def end(job, outcome):
        return NoteOutcome(job, f"id of {job}", outcome)

    def read():
        return {run.job: run for run in store.read_history(lambda job: True).runs}

    monkeypatch.setattr(history, "MAX_PAST_RUNS", 3)
    monkeypatch.setattr(history, "MAX_PAST_CHANGES", 10)
    with contextlib.closing(SqliteStore(tmp_path)) as store:
        store.commit([change("long", 1, "x" * 5000)], 0)
        for job in "abcde":
            store.commit([change(job), end(job, "finished")], 1)
        assert list(read()) == ["long", "c", "d", "e"]
        assert len(read()["long"].changes[0].reason) == 1000
        store.commit([change("long", epoch) for epoch in range(2, 30)], 2)
        store.commit([end("long", "failed"), end("e", "lost")], 3)
        runs = read()
    outcomes = {job: run.outcome for job, run in runs.items()}
    assert outcomes == {"long": "failed", "d": "finished", "e": "finished"}
    assert [change.epoch for change in runs["long"].changes] == list(range(20, 30))
    assert (runs["long"].earlier_changes, runs["long"].started_at) == (19, 0)
