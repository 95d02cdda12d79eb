"""Small calls have no closing barrier, so one worker can return a call that another cannot end."""

import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import ringfold.jax
from ringfold import EvictedError, Network, WorkerLostError, _native
from ringfold.agreement.watch import Alarm
from ringfold_protos.protocol.messages import Cause, Leave, Report
from tests.faults.calls import assert_all, await_state
from tests.support.cluster import wait_until
from tests.support.internals import bytes_sent, engine_of

SECRET = 0x5EC2E7_5EC2E7


def tree_of(group):
    """With leaves whose sizes leave the next dtype off its alignment."""
    rows = np.arange(group.size)[:, None] + 10 * group.rank
    return {"a": (rows * [1, 2, 3]).astype(np.int8), "b": rows * [0.1, 0.7], "c": rows + SECRET}


CALLS = {
    "all_reduce": lambda group, x: group.all_reduce([x["c"], x["c"][0]]),
    "one array": lambda group, x: group.all_reduce(x["b"], "mean"),
    "compressed": lambda group, x: group.all_reduce([x["b"], x["b"]], compress="int8"),
    "into its input": lambda group, x: group.all_reduce(x["c"], out=x["c"]),
    "jitted": lambda group, x: jax.jit(lambda y: ringfold.jax.all_reduce(y, group))(x["a"]),
    "all_gather": lambda group, x: group.all_gather(x),
    "all_to_all": lambda group, x: group.all_to_all(x),
    "reduce_scatter": lambda group, x: group.reduce_scatter(x),
    "reduce": lambda group, x: group.reduce(x, root=2),
    "gather": lambda group, x: group.gather(x, root=2),
    "broadcast": lambda group, x: group.broadcast(x, root=0),
    "scatter": lambda group, x: group.scatter(x, root=0),
    "barrier": lambda group, x: group.barrier(),
}


def make(group, name="all_reduce"):
    return [
        np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(CALLS[name](group, tree_of(group)))
    ]


def miss_the_end_of(group, name):
    """It sends its part and then freezes. The coordinator hears of that only in `report`."""
    engine, before = engine_of(group), bytes_sent(group)
    group.reports, send = [], engine.session.send
    engine.session.send = lambda m: group.reports.append(m) if isinstance(m, Report) else send(m)
    group.thread = ThreadPoolExecutor(1)
    group.missed = group.thread.submit(make, group, name)
    wait_until(lambda: bytes_sent(group) > before)
    engine.post(Alarm(engine.snapshot.plan.epoch, engine.queue.entered, Cause.LINK))
    wait_until(lambda: group.reports)


def report(group):
    del engine_of(group).session.send
    engine_of(group).session.send(group.reports[-1])
    with group.thread:
        return group.missed.result()


def with_one_behind(team, name="all_reduce"):
    """Ranks 0 and 1 return the call. Returns what rank 2 gets of the same call when all is well."""
    expected = team.run(make, name)
    team[2].run(miss_the_end_of, name)
    assert team[:2].run(make, name) == expected[:2]
    return expected[2]


@pytest.mark.parametrize(
    ("transport", "names"), [("auto", CALLS), ("tcp", ["all_reduce", "all_to_all", "broadcast"])]
)
def test_a_survivor_that_missed_the_end_gets_the_result_that_others_returned(
    cluster, transport, names
):
    team = cluster.team(3, network=Network(transport))
    for name in names:
        expected = with_one_behind(team, name)
        assert team[2].run(report) == expected, name
    assert team.run(lambda group: (group.all_reduce(1), group.epoch)) == [(3, 1 + len(names))] * 3


@pytest.mark.parametrize("min_workers", [None, 1], ids=["fixed", "elastic"])
def test_it_does_so_after_one_has_died_and_the_other_has_left(cluster, min_workers):
    coordinator = cluster.own_coordinator()
    team = cluster.team(3, min_workers=min_workers)
    expected = with_one_behind(team)
    team[1].kill()
    team[0].run(lambda group: group.close())
    coordinator.kill()
    coordinator.start()
    wait_until(lambda: team[2].run(lambda group: engine_of(group).session.is_connected))
    assert team[2].run(report) == expected
    (after,) = team[2:].attempt(lambda group: group.all_reduce(1))
    assert after == 1 if min_workers else isinstance(after, WorkerLostError)


def test_the_call_runs_again_if_only_the_dead_returned_it(cluster):
    team = cluster.team(3, min_workers=1)
    with_one_behind(team, "one array")
    for worker in team[:2]:
        worker.kill()
    own = team[2].run(lambda group: tree_of(group)["b"].tobytes())
    assert team[2].run(report) == [own]


def test_the_coordinator_cannot_read_what_it_passes_on(cluster):
    def what_it_leaves(group):
        session, said = engine_of(group).session, []
        send = session.send
        session.send = lambda message: (said.append(message), send(message))
        total = group.all_reduce(np.full(8, SECRET))
        group.close()
        (kept,) = (message.kept for message in said if isinstance(message, Leave))
        return len(kept.sealed) > total.nbytes, total[:1].tobytes() in kept.sealed

    assert cluster.team(2).run(what_it_leaves) == [(True, False)] * 2


def test_a_sealed_result_opens_only_whole_and_with_its_key():
    key, sealed = b"k" * 16, _native.seal(b"k" * 16, b"a result")
    assert _native.unseal(key, sealed) == b"a result" and sealed != _native.seal(key, b"a result")
    changed = (
        sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :] for at in range(len(sealed))
    )
    assert {_native.unseal(key, each) for each in (*changed, sealed[:-1], b"")} == {None}
    assert _native.unseal(b"K" * 16, sealed) is None


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_evicted_worker_cannot_finish_a_call_from_the_frames_that_were_left_for_it(
    cluster, transport
):
    cluster.own_coordinator("--dead-after", 1)
    survivor, sleeper = team = cluster.team(2, min_workers=1, network=Network(transport))
    team.run(lambda group: group.all_reduce(1))
    await_state(cluster, team, "running")
    sleeper.signal(signal.SIGSTOP)
    assert survivor.run(lambda group: group.all_reduce(1)) == 1
    sleeper.start(lambda group: group.all_reduce(1))
    sleeper.signal(signal.SIGCONT)
    assert_all([sleeper.outcome()], EvictedError, "silent")


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_quick_worker_may_leave_before_a_slow_one_has_read_the_last_call(cluster, transport):
    coordinator = cluster.own_coordinator()
    team = cluster.team(4, network=Network(transport))
    team.run(lambda group: group.all_reduce(np.ones(1000)))
    coordinator.kill()  # So no verdict can help.

    def send_and_wait(group):
        slept = engine_of(group).queue.pump.slept_seconds
        group.last = group.all_reduce_async(np.ones(1000))
        wait_until(lambda: engine_of(group).queue.pump.slept_seconds > slept)

    def last_call(group):
        with group:
            return group.all_reduce(np.ones(1000)).sum()

    team[3].run(send_and_wait)
    team[3].signal(signal.SIGSTOP)
    assert team[:3].run(last_call) == [4000] * 3
    team[3].signal(signal.SIGCONT)
    assert team[3].run(lambda group: group.last.result().sum()) == 4000
