"""Warm calls run from start to end in native code, and faults there reach the state machine."""

import ctypes
import enum
import itertools
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import ringfold.jax
from ringfold import MismatchError, Network, _native
from ringfold.api.group import attachment_of
from ringfold.calls.prepared import MOST_CACHED
from tests.faults.calls import own_bit
from tests.support.cluster import wait_until
from tests.support.internals import engine_of, statuses_taken_over


@pytest.fixture(scope="module", params=["auto", "tcp"])
def team(request, lasting_cluster):
    return lasting_cluster.team(3, network=Network(request.param))


def cached(group):
    return len(attachment_of(group).dispatcher._cache)


def test_a_result_has_its_own_inputs_keys_in_their_order(team):
    def calls(group):
        label = enum.IntEnum("Label", {"CAT": 1, "DOG": 0})
        values = [{0: 1.0, 1: 2.0}, {label.CAT: 1.0, label.DOG: 2.0}, {True: 1.0, False: 2.0}]
        values += [[1.0, ({"loss": 1.0, "acc": {"z": 1.0, "a": None}},)]]
        ways = (
            lambda x: group.all_reduce(x, "max"),
            lambda x: group.broadcast_async(x).result(),
            group.sync,
        )
        return all(repr(way(value)) == repr(value) for way in ways for value in values)

    assert team.run(calls) == [True] * 3


def test_trees_that_differ_only_in_their_containers_are_each_prepared_once(cluster):
    def calls(group):
        x, before = np.ones(3), cached(group)
        for value in [[x], (x,), {"loss": x}, {"acc": x}] * 3:
            group.all_reduce(value)
        return cached(group) - before

    assert cluster.team(1).run(calls) == [4]


def test_python_starts_no_warm_call_of_any_kind(team):
    def calls(group):
        x, names = np.ones(9, np.float32), map(str, itertools.count())
        jitted = jax.jit(lambda x: ringfold.jax.all_reduce(x, group, name="jitted"))
        ways = [
            lambda: group.all_reduce(x),
            lambda: group.all_reduce({"x": x, "n": 1}, name=next(names))["x"],
            lambda: group.all_reduce_async(x).result(),
            lambda: group.all_gather(x).sum(0),
            lambda: jitted(x),
        ]
        with statuses_taken_over(group) as cold:
            assert all((way() == 3).all() for way in ways)
        with statuses_taken_over(group) as warm:
            assert all((way() == 3).all() for way in ways * 20)
        # A call that has waited for long pauses for signals, and Python then sees it to its end.
        return _native.NOT_STARTED in cold, set(warm) - {_native.PAUSED}

    assert team.run(calls) == [(True, set())] * 3


def test_plain_arrays_reach_none_of_the_dispatchers_python_even_when_traced(cluster, tmp_path):
    def calls(group):
        x, out, peer = np.ones(9, np.float32), np.zeros(9, np.float32), 1 - group.rank
        ways = [
            lambda: group.all_reduce(x, name="loss"),
            lambda: group.all_reduce(x, out=out),
            lambda: group.all_reduce(1.0),
            lambda: group.all_reduce(jax.numpy.ones(9)),
            lambda: group.barrier() or 2,
            lambda: group.send(x, peer) or 2 * group.recv(x, peer),
        ]
        for _ in range(3):  # The last is warm, and has its links.
            dispatcher = attachment_of(group).dispatcher
            with (
                mock.patch.object(dispatcher, "prepare", wraps=dispatcher.prepare) as calls,
                mock.patch.object(
                    dispatcher, "_prepare_message", wraps=dispatcher._prepare_message
                ) as messages,
                statuses_taken_over(group) as statuses,
            ):
                assert all(np.all(way() == 2) for way in ways)
        return calls.call_count, messages.call_count, set(statuses) - {_native.PAUSED}

    team = cluster.team(2, env={"RINGFOLD_TRACE": str(tmp_path)})
    assert team.run(calls) == [(0, 0, set())] * 2
    for file in tmp_path.iterdir():
        spans = [event for event in json.loads(file.read_text()) if event["ph"] == "X"]
        usual = ["all_reduce 'loss'", *["all_reduce"] * 3, "barrier", "message", "message"]
        assert [span["name"] for span in spans] == ["attach", *usual * 3]
        assert [span["args"]["bytes"] for span in spans[-7:]] == [36, 36, 8, 36, 0, 36, 0]


def test_a_jitted_call_needs_no_gil(cluster, tmp_path):
    def reduce(group, while_it_runs):
        def wait_then_sum(x):
            for _ in range(20):  # So that the program is still computing when the GIL is taken.
                x = x @ x
            return ringfold.jax.all_reduce(x, group)

        total, x = jax.jit(wait_then_sum), np.eye(500, dtype=np.float32)
        total(x).block_until_ready()
        result = total(x)
        while_it_runs()
        return float(result[0, 0])

    def hold_the_gil_until_told():
        ctypes.PyDLL(None).system(f"until [ -e {tmp_path}/done ]; do sleep 0.01; done".encode())

    first, second = cluster.team(2)
    first.start(reduce, hold_the_gil_until_told)
    try:
        assert second.start(reduce, lambda: None).result(30) == 2
    finally:
        (tmp_path / "done").touch()
    assert first.result() == 2


def test_a_new_name_prepares_nothing_and_shapes_fill_only_the_cache(team):
    def calls(group):
        group.all_reduce(x := np.ones(3, np.int8))
        before = cached(group)
        for step in range(50):
            group.all_reduce(x, name=f"step {step}")
        added = cached(group) - before
        for length in range(MOST_CACHED + 50):
            assert group.all_reduce(np.ones(length, np.int8)).sum() == 3 * length
        return added, cached(group)

    assert team.run(calls) == [(0, MOST_CACHED)] * 3


@pytest.mark.parametrize("odd_rank", range(3))
def test_warm_calls_that_differ_are_a_mismatch(team, odd_rank):
    """An all-reduce sends its signature alone only when it has to wait, and this one must."""
    x = np.ones(4, np.int32)
    ways = [
        lambda g: g.all_reduce(x),
        lambda g: g.all_reduce(x, "max"),
        lambda g: g.all_reduce(x, algorithm="ring"),
        lambda g: g.reduce(x, root=1),
        lambda g: g.all_reduce(x, name="named"),
        lambda g: g.broadcast(x),
        lambda g: g.barrier(),
    ]

    def disagree(group):
        for usual, odd in itertools.permutations(ways, 2):
            usual(group), odd(group)
            with pytest.raises(MismatchError):
                (odd if group.rank == odd_rank else usual)(group)
        return group.all_reduce(x).tolist()

    assert team.run(disagree) == [[3] * 4] * 3


def test_native_code_runs_a_new_call_only_if_that_is_one_program(cluster):
    """A call that is queued just as the turn comes free is bound before its first attempt."""

    def always_queued(group):
        group.all_gather(1)  # An epoch's first small call has a round of its own.
        queue = attachment_of(group).dispatcher.queue
        queue.run = lambda call, status=None: queue.submit(call).result()
        x = np.full(group.rank + 1, group.rank + 10)
        with statuses_taken_over(group) as statuses:
            assert group.all_reduce(1) == 2 and _native.NOT_STARTED not in statuses
        return group.sync(x[0]), group.all_gather(x, concat=True).tolist(), group.epoch

    assert cluster.team(2).run(always_queued) == [(10, [10, 11, 11], 1)] * 2


def test_a_queued_call_that_is_interrupted_has_ended_before_its_caller_goes_on(cluster):
    def interrupted(group):
        def interrupt_once_queued():
            wait_until(lambda: len(pending) == 2)
            time.sleep(0.1)
            signal.raise_signal(signal.SIGINT)  # At this thread, so it wakes no other.

        earlier, pending = group.barrier_async(), attachment_of(group).dispatcher.queue._pending
        threading.Thread(target=interrupt_once_queued).start()
        with pytest.raises(KeyboardInterrupt):
            group.all_reduce(np.ones(3))
        return earlier.done(), len(pending)

    assert cluster.team(2)[0].run(interrupted) == (True, 0)


def test_signatures_that_were_sent_and_never_needed_pile_up_nowhere(cluster):
    def late_every_time(group):
        for step in range(12):
            time.sleep(0.005 * (group.rank == 2))
            assert group.all_reduce(np.ones(2**19, np.int32), algorithm="halving_doubling")[0] == 5
            assert group.all_reduce(np.full(1, step))[0] == 5 * step
        return group.broadcast(group.rank), group.epoch

    for transport in ("auto", "tcp"):
        assert cluster.team(5, network=Network(transport)).run(late_every_time) == [(0, 1)] * 5


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("way", ["blocking", "asynchronous", "jitted"])
def test_kills_land_inside_the_native_path_and_survivors_agree(cluster, way, transport):
    def sum_until_two_are_left(group):
        x = np.full(64, own_bit(group), np.int32)
        call = {
            "blocking": group.all_reduce,
            "asynchronous": lambda x: group.all_reduce_async(x).result(),
            "jitted": jax.jit(lambda x: ringfold.jax.all_reduce(x, group)),
        }[way]
        # Rank 3 dies among four and rank 2 among three, each once the calls are warm again.
        fatal_total, delay = {3: 15, 2: 7}.get(group.rank), random.Random(way).uniform(0, 0.01)
        totals = []
        while 3 not in totals[-1:]:
            (total,) = set(np.asarray(call(x)).tolist())
            totals.append(total)
            if total == fatal_total and totals.count(total) == 5:
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
        return totals

    def off_the_main_thread(group):
        """A call on the main thread that has waited for long is in Python's hands already."""
        with statuses_taken_over(group) as statuses, ThreadPoolExecutor(1) as thread:
            return thread.submit(sum_until_two_are_left, group).result(), set(statuses)

    team = cluster.team(4, min_workers=2, network=Network(transport))
    (first, seen), (second, also_seen) = team.start(off_the_main_thread)[:2].results()
    assert first == second == sorted(first, reverse=True) and set(first) == {15, 7, 3}
    assert _native.BROKEN in seen | also_seen


def test_an_idle_workers_progress_threads_never_wake(team):
    def wakeups_in_a_second(group):
        peer = (group.rank + 1) % 3
        sending = group.send_async(1, peer)
        group.recv(0, (group.rank - 1) % 3), sending.result(), group.barrier_async().result()
        time.sleep(0.5)
        names = ("ringfold-calls", "ringfold-messages", "ringfold-listener")
        threads = [str(each.native_id) for each in threading.enumerate() if each.name in names]
        tasks = Path("/proc/self/task")
        threads += [t.name for t in tasks.iterdir() if "ringfold-p2p" in (t / "comm").read_text()]

        def activity():
            """Times scheduled, and nanoseconds spent running."""
            return [(tasks / thread / "schedstat").read_text() for thread in threads]

        before = activity()
        time.sleep(1)
        return len(threads), activity() == before, engine_of(group).snapshot.ending

    assert team.run(wakeups_in_a_second) == [(4, True, None)] * 3
