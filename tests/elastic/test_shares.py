"""The arithmetic of shares, of speeds and of orders, with no processes."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfold import Indices
from ringfold.elastic.assignment import Division, deal
from ringfold.elastic.pace import Pace, PaceMeter, agreed_costs, counts_by_cost
from ringfold.elastic.shares import Share, correction
from ringfold.elastic.sources.indices import Permutations


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.integers(1, 2), st.data())
def test_scaled_means_add_up_to_the_mean_of_the_survivors_samples(length, size, parts, least, data):
    batch, members = np.arange(length), tuple(range(10, 10 + size))
    survivors = tuple(sorted(data.draw(st.sets(st.sampled_from(members), min_size=1))))
    shares = {
        member: [
            Share(batch, members, rank, Division(i, parts, least), batch) for i in range(parts)
        ]
        for rank, member in enumerate(members)
    }
    taken = [s.indices for each in shares.values() for s in each if not s.is_empty]
    assert np.concatenate(taken).tolist() == batch.tolist()
    assert min(map(len, taken)) >= min(least, length)

    kept = [share for member in survivors for share in shares[member]]
    used = [i for share in kept if not share.is_empty for i in share.indices]
    assert sorted([*used, *kept[0].unused(survivors)]) == list(batch)
    mean = np.mean([share.indices.mean() * share.weights.factor(size) for share in kept])
    mean *= correction([kept[0].weights], size, survivors)
    assert mean == pytest.approx(np.mean(used) if used else 0)


@given(st.lists(st.sampled_from([0.5, 1, 1.3, 3, 10]), min_size=1, max_size=3), st.integers(0, 9))
def test_no_other_shares_would_finish_sooner(costs, count):
    def seconds(counts):
        return max(cost * part for cost, part in zip(costs, counts, strict=True))

    dealt = deal(range(count), dict(enumerate(costs)))
    assert [turn for turns in dealt.values() for turn in turns] == list(range(count))
    possible = (c for c in itertools.product(range(10), repeat=len(costs)) if sum(c) == count)
    assert seconds(map(len, dealt.values())) == min(map(seconds, possible))


def shares_over_time(seconds_of, steps, workers=3, count=14):
    """`seconds_of` takes a step and a rank, and returns the time of one micro-batch."""
    now, history = [0.0], []
    meters = [PaceMeter(lambda: now[0]) for _ in range(workers)]
    for step in range(steps):
        costs = agreed_costs([meter.pace for meter in meters], count)
        history.append(counts_by_cost(costs, count))
        for rank, meter in enumerate(meters):
            meter.cost = costs[rank]
            meter.start()
            now[0] += seconds_of(step, rank) * history[-1][rank]
            meter.stop(history[-1][rank])
    return history


def test_equal_workers_keep_equal_shares_through_noise_and_pauses():
    dice = np.random.default_rng(0)

    def seconds(step, rank):
        return 0.1 * dice.lognormal(sigma=0.2) * (30 if step % 50 < 5 and rank == 1 else 1)

    assert set(shares_over_time(seconds, 2000)) == {(5, 5, 4)}


def test_a_steadily_slow_worker_gets_less_until_it_recovers():
    history = shares_over_time(lambda step, rank: 0.3 if rank == 0 and step < 30 else 0.1, 50)
    assert history[8:30] == [(2, 6, 6)] * 22 and history[-1] == (5, 5, 4)


def test_a_worker_that_is_too_slow_to_help_becomes_a_spare_and_is_tried_again():
    history = shares_over_time(lambda step, rank: 9 if rank == 0 and step < 100 else 0.1, 230)
    assert history[8:200] == [(0, 7, 7)] * 192 and history[-1] == (5, 5, 4)


def test_a_joiner_counts_as_typical_and_changes_nobodys_cost():
    paces = [Pace(3, 0.3, 0.3, 0.3), Pace(1, 0.1, 0.1, 0.1), Pace()]
    assert agreed_costs(paces, 14) == (3, 1, 1)


def test_the_order_never_changes_since_checkpoints_rely_on_it():
    order = Permutations(Indices(8, 4)).order(2**40 + 3, 1)
    assert [order.batch(number).tolist() for number in (0, 1)] == [[0, 3, 6, 1], [7, 5, 2, 4]]


def test_an_order_that_is_not_shuffled_takes_no_memory():
    assert next(iter(Indices(2**50, 3, shuffle=False))).tolist() == [0, 1, 2]
