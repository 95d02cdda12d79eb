import time

import jax
import numpy as np

from ringfold import (
    AttachError,
    CallTimeoutError,
    EvictedError,
    MembershipChangedError,
    RingfoldError,
)
from tests.faults.calls import assert_all, own_bit, roll_call
from tests.support.cluster import Team, wait_until


def state(number):
    weights = np.full(500_000, number, np.float32)
    return {"step": number, "rate": number / 2, "weights": weights, "key": jax.random.key(number)}


def summary(state):
    key = jax.random.key_data(state["key"]).tolist()
    return state["step"], type(state["step"]), state["rate"], set(state["weights"]), key


def joiner(cluster, team, name, **options):
    worker = cluster.attach(job=team.job, name=name, **{"min_workers": 2} | options)
    worker.result()
    return worker


def sync_until(group, size):
    kept = group.sync(state(7))
    while group.size != size:
        assert group.sync(kept) is kept
    return group.members


def test_the_first_sync_gives_everyone_rank_zeros_state(cluster):
    found = cluster.team(3).run(lambda group: summary(group.sync(state(5 + group.rank))))
    assert found == [summary(state(5))] * 3


def test_a_joiner_delays_nobody_and_then_receives_the_state(cluster):
    team = cluster.team(2, min_workers=2)
    late = joiner(cluster, team, "w2", rank=0)
    for premature in (lambda group: group.rank, roll_call):
        assert_all([late.start(premature).outcome()], RingfoldError, "first call must be sync")
    assert team.run(roll_call) == [3, 3]
    late.start(lambda group: summary(group.sync(state(0))))
    assert team.run(sync_until, 3) == [("w0", "w1", "w2")] * 2
    assert late.result() == summary(state(7))
    team.append(late)
    assert team.run(lambda group: group.all_gather(own_bit(group)).tolist()) == [[1, 2, 4]] * 3


def test_a_joiner_gets_the_lowest_ranks_state_though_a_helper_differs_in_two_elements(cluster):
    def hold(group):
        kept = group.sync(state(7))
        kept["weights"][[1, -1]] += group.rank
        while group.size < 3:
            group.sync(kept)

    team = cluster.team(2, min_workers=2).start(hold)
    late = joiner(cluster, team, "w2")
    assert late.run(lambda group: summary(group.sync(state(0)))) == summary(state(7))
    team.results()


def test_a_worker_whose_rank_is_taken_joins_once_the_run_has_started(cluster):
    options = {"job": cluster.new_job(), "workers": 2, "min_workers": 1}
    first = cluster.attach(rank=0, name="a0", **options)
    wait_until(lambda: cluster.coordinator.jobs(options["job"]))
    second = cluster.attach(rank=0, name="b0", **options)
    assert not second.has_answered(0.5)
    team = Team([first, cluster.attach(rank=1, name="a1", **options), second])
    team.results()
    assert team.run(sync_until, 3) == [("a0", "a1", "b0")] * 3


def test_a_joiner_whose_state_does_not_fit_is_refused_alone(cluster):
    team = cluster.team(2, min_workers=2)
    late = joiner(cluster, team, "w2").start(lambda g: g.sync(state(0) | {"rate": np.ones(2)}))
    while not late.has_answered():
        team.run(sync_until, 2)
    assert_all([late.outcome()], AttachError, "state['rate'] = float64[2]")
    assert team.run(roll_call) == [3, 3]


def test_below_min_workers_only_sync_goes_on_and_waits_for_a_newcomer(cluster):
    team = cluster.team(2, min_workers=2)
    team.run(sync_until, 2)
    team.pop(0).kill()
    for _ in range(2):
        assert_all(team.attempt(roll_call), MembershipChangedError, "below min_workers=2")
    team.start(lambda group: (group.sync(state(7))["step"], group.members))
    assert joiner(cluster, team, "w2").run(lambda group: group.sync(state(0))["step"]) == 7
    assert team.results() == [(7, ("w1", "w2"))]


def test_waiting_for_newcomers_has_a_deadline(cluster):
    team = cluster.team(2, min_workers=2, timeout=3)
    team.pop().kill()
    assert_all(team.attempt(lambda group: group.sync(0)), CallTimeoutError, "min_workers")


def test_a_joiner_whose_run_ends_first_is_told(cluster):
    team = cluster.team(2, min_workers=2)
    late = joiner(cluster, team, "w2").start(lambda group: group.sync(0))
    team.run(lambda group: group.close())
    assert_all([late.outcome()], AttachError, "the run ended")


def test_a_joiner_adopts_the_runs_timeout(cluster):
    team = cluster.team(2, min_workers=2)
    team.run(sync_until, 2)
    team.start(sync_until, 3)
    late = joiner(cluster, team, "w2", timeout=1.5)
    late.start(lambda group: (group.sync(state(0)), group.barrier(), group.members)[-1])
    team.results()
    time.sleep(3)  # The veterans write a checkpoint.
    team.run(lambda group: group.barrier())
    assert late.result() == ("w0", "w1", "w2")


def test_a_state_that_is_slow_to_compute_costs_only_the_joiner(cluster):
    def sync_a_pending_array(group):
        x = jax.numpy.zeros((300, 300))
        pending = jax.lax.while_loop(lambda x: x[0, 0] == 0, lambda x: x @ x, x)
        while group.epoch < 3:  # The joiner comes, and goes.
            group.sync(pending if group.rank == 0 else x)
        return group.members

    team = cluster.team(2, min_workers=2, timeout=3)
    team.run(lambda group: group.sync(jax.numpy.zeros((300, 300))).shape)
    team.start(sync_a_pending_array)
    late = joiner(cluster, team, "w2").start(lambda g: g.sync(jax.numpy.zeros((300, 300))))
    assert_all([late.outcome()], EvictedError, "did not receive the state")
    assert team.results() == [("w0", "w1")] * 2


def test_a_state_that_cannot_be_sent_costs_only_the_joiner(cluster):
    def sync_a_deleted_array(group):
        (weights := jax.numpy.ones(3)).delete()
        return group.sync(weights) is weights, group.size

    team = cluster.team(2, min_workers=2)
    team.run(lambda group: group.sync(jax.numpy.ones(3)).shape)
    late = joiner(cluster, team, "w2").start(lambda group: group.sync(jax.numpy.ones(3)))
    while not late.has_answered():
        assert team.run(sync_a_deleted_array) == [(True, 2)] * 2
    assert_all([late.outcome()], AttachError, "could not be sent the state: w0 raised", "deleted")
    assert team.run(roll_call) == [3, 3]
