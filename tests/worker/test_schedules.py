"""Every schedule, checked against the definition of its collective."""

import functools
import itertools
import random
from collections import Counter, defaultdict, deque
from dataclasses import replace

import pytest

from ringfold.fold.forms import BLOCK_ELEMENTS, Form
from ringfold.schedules import (
    barriers,
    butterfly,
    choice,
    direct,
    gathers,
    hierarchical,
    rewrites,
    ring,
)
from ringfold.schedules.steps import Input, Layout, Peer, Step
from ringfold_protos.limits import MAX_SUBCHUNKS
from tests.support import symbolic
from tests.support.symbolic import Flaw, Term

SIZES = range(1, 18)
ALL_REDUCES = [
    ring.all_reduce,
    butterfly.halving_doubling,
    butterfly.doubling,
    direct.shuffle,
    direct.ring_shuffle,
    direct.star,
    direct.exchange,
]


def layouts(size, subchunks=1):
    shuffler = random.Random(size * 100 + subchunks)
    rings = tuple(tuple(shuffler.sample(range(size), size)) for _ in range(subchunks))
    return [Layout(rank, rings) for rank in range(size)]


def uneven(size, longest):
    return [random.Random(size + rank).randint(0, longest) for rank in range(size)]


def reduced(size, length, piece=0):
    return {(0, i): Term(piece, i, frozenset(range(size)), True) for i in range(length)}


def moved(length, rank, piece=0, to=0):
    return {(to, i): Term(piece, i, frozenset([rank])) for i in range(length)}


def joined(lengths, piece=0):
    parts = [moved(length, rank, piece, to=rank) for rank, length in enumerate(lengths)]
    return {place: term for part in parts for place, term in part.items()}


def check(schedules, outputs, slices_sent=None):
    for options in ({}, {"window": 2, "as_the_pump": True}):
        outcome = symbolic.run(schedules, **options)
        if outcome.outputs != outputs:
            raise Flaw("the outputs are not the collective's")
        assert slices_sent in (None, outcome.sent.total())
    return outcome.sent


def check_ring_collectives(size, subchunks):
    places, root = layouts(size, subchunks), size // 3
    length = 2 * size * subchunks - 1
    check(
        [ring.all_reduce(place, length) for place in places],
        [reduced(size, length)] * size,
        2 * (size - 1) * length,
    )
    lengths = uneven(size, 2 * subchunks)
    check(
        [ring.reduce_scatter(place, lengths) for place in places],
        [reduced(size, lengths[rank], piece=rank) for rank in range(size)],
        (size - 1) * sum(lengths),
    )
    check(
        [ring.all_gather(place, lengths) for place in places],
        [joined(lengths)] * size,
        (size - 1) * sum(lengths),
    )
    length = 3 * subchunks + 1
    check(
        [ring.broadcast(place, length, root) for place in places],
        [moved(length, root)] * size,
        (size - 1) * length,
    )
    check(
        [ring.reduce(place, length, root) for place in places],
        [reduced(size, length) if rank == root else {} for rank in range(size)],
        (size - 1) * length,
    )


@pytest.mark.parametrize("size", SIZES)
def test_ring_collectives_on_as_many_rings_as_a_tpu_host_has_devices(size):
    for subchunks in range(1, 9):
        check_ring_collectives(size, subchunks)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("size", SIZES)
def test_ring_collectives_on_more_rings(size):
    for subchunks in range(9, MAX_SUBCHUNKS + 1):
        check_ring_collectives(size, subchunks)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("algorithm", ALL_REDUCES)
def test_all_reduces_of_any_length_plain_and_compressed(algorithm, size):
    for length in (0, 1, size - 1, 3 * size + 1):
        schedules = [algorithm(place, length) for place in layouts(size)]
        optimal = None if algorithm in choice.REPLICATED else 2 * (size - 1) * length
        check(schedules, [reduced(size, length)] * size, optimal)
        if size > 1 and algorithm not in choice.REPLICATED:
            check(
                list(map(rewrites.compressed, schedules)), [reduced(size, length)] * size, optimal
            )


@pytest.mark.parametrize("size", SIZES)
def test_direct_collectives_send_each_byte_once(size):
    places, root, lengths = layouts(size), size // 2, uneven(size, 4)
    check(
        [
            direct.gather(place, lengths[place.rank], lengths * (place.rank == root), root)
            for place in places
        ],
        [joined(lengths) if rank == root else {} for rank in range(size)],
        sum(lengths) - lengths[root],
    )
    check(
        [direct.scatter(place, 4, root) for place in places],
        [moved(4, root, piece=rank) for rank in range(size)],
        4 * (size - 1),
    )
    check(
        [direct.all_gather(place, lengths) for place in places],
        [joined(lengths)] * size,
        (size - 1) * sum(lengths),
    )
    check(
        [direct.broadcast(place, 4, root) for place in places],
        [moved(4, root)] * size,
        4 * (size - 1),
    )
    check(
        [direct.reduce_scatter(place, lengths) for place in places],
        [reduced(size, lengths[rank], piece=rank) for rank in range(size)],
        (size - 1) * sum(lengths),
    )
    sent = [lengths[rank:] + lengths[:rank] for rank in range(size)]
    received = list(zip(*sent, strict=True))
    check(
        [direct.all_to_all(place, sent[place.rank], received[place.rank]) for place in places],
        [joined(received[rank], piece=rank) for rank in range(size)],
        sum(sum(row) - row[rank] for rank, row in enumerate(sent)),
    )


@pytest.mark.parametrize("size", SIZES[1:])
def test_the_gathers_of_small_calls_give_everyone_everything(size):
    """Their steps are whole slices, which here are windows as long as the output."""
    lengths = [1 + length for length in uneven(size, 3)]
    terms = itertools.chain(*(moved(length, rank).values() for rank, length in enumerate(lengths)))
    expected = {(0, index): term for index, term in enumerate(terms)}
    for gather in (gathers.exchange, functools.partial(gathers.star, centre=1), gathers.bruck):
        schedules = [gather(place, lengths) for place in layouts(size)]
        outcome = symbolic.run(schedules, window=sum(lengths), as_the_pump=True)
        assert outcome.outputs == [expected] * size


@pytest.mark.parametrize("size", [2, 3])
def test_a_ring_spread_over_connections(size):
    length = size * 2 * (2 * BLOCK_ELEMENTS + 7)
    schedules = [rewrites.spread(ring.all_reduce(place, length), 4) for place in layouts(size, 2)]
    check(schedules, [reduced(size, length)] * size, 2 * (size - 1) * length)


GROUP_SIZES = [(2, 1), (1, 2), (2, 2), (1, 4), (3, 1, 2), (1, 1, 2, 1), (4, 4, 4), (11, 2, 9)]


def on_hosts(group_sizes, subchunks=1):
    """The rings are shuffled, so they do not keep a host's workers together by themselves."""
    hosts = tuple(host for host, workers in enumerate(group_sizes) for _ in range(workers))
    return [replace(place, hosts=hosts) for place in layouts(len(hosts), subchunks)]


def leaving(groups, sent):
    """The slices that leave each group."""
    crossings = Counter()
    for (source, target, _), slices in sent.items():
        crossings[groups[source]] += slices * (groups[source] != groups[target])
    return [crossings[group] for group in sorted(set(groups))]


@pytest.mark.parametrize("subchunks", [1, 3])
@pytest.mark.parametrize("group_sizes", GROUP_SIZES)
def test_hierarchical_collectives_send_the_least_between_hosts(group_sizes, subchunks):
    places, count = on_hosts(group_sizes, subchunks), len(group_sizes)
    hosts, size = places[0].hosts, len(places)
    for length in (0, 1, 5 * count * subchunks - 1, 5 * count * subchunks):
        schedules = [hierarchical.all_reduce(place, length) for place in places]
        sent = check(schedules, [reduced(size, length)] * size)
    assert leaving(hosts, sent) == [2 * (count - 1) * length // count] * count

    lengths = uneven(size, 5 * subchunks)
    owned = [
        sum(n for n, host in zip(lengths, hosts, strict=True) if host == h) for h in range(count)
    ]
    sent = check(
        [hierarchical.reduce_scatter(place, lengths) for place in places],
        [reduced(size, lengths[rank], piece=rank) for rank in range(size)],
    )
    assert leaving(hosts, sent) == [sum(lengths) - own for own in owned]
    sent = check(
        [hierarchical.all_gather(place, lengths) for place in places],
        [joined(lengths)] * size,
        (size - 1) * sum(lengths),
    )
    assert sum(leaving(hosts, sent)) == (count - 1) * sum(lengths)
    for root in range(size):
        sent = check(
            [hierarchical.broadcast(place, length, root) for place in places],
            [moved(length, root)] * size,
            (size - 1) * length,
        )
        assert sum(leaving(hosts, sent)) == (count - 1) * length


@pytest.mark.parametrize("group_sizes", GROUP_SIZES)
def test_a_hierarchical_all_reduce_codes_partial_results_only_between_hosts(group_sizes):
    places, count = on_hosts(group_sizes), len(group_sizes)
    hosts, size, length = places[0].hosts, len(places), 5 * count
    schedules = [
        rewrites.compressed(hierarchical.all_reduce(place, length), place.is_on_another_host)
        for place in places
    ]
    sent = check(schedules, [reduced(size, length)] * size)
    assert all(form is Form.CODED for one, other, form in sent if hosts[one] != hosts[other])
    uncoded = sum(slices for (*_, form), slices in sent.items() if form is not Form.CODED)
    assert uncoded == (size - count) * length


def test_sites_are_the_groups_and_keep_each_of_their_hosts_together():
    sites = (0, 0, 0, 1, 1, 1, 1, 1)
    places = [replace(place, sites=sites) for place in on_hosts((2, 1, 3, 2))]
    sent = check([hierarchical.all_reduce(place, 10) for place in places], [reduced(8, 10)] * 8)
    assert leaving(sites, sent) == [10, 10]
    hosts = places[0].hosts
    neighbours = {frozenset((one, other)) for one, other, _ in sent if hosts[one] != hosts[other]}
    assert len(neighbours) == 4


def test_hierarchical_rounds_spread_over_connections():
    places, lengths = on_hosts((3, 2), 2), [2 * BLOCK_ELEMENTS * rank + 7 for rank in range(5)]
    schedules = [rewrites.spread(hierarchical.all_gather(place, lengths), 3) for place in places]
    check(schedules, [joined(lengths)] * 5)
    assert len(set(map(len, schedules))) == 1, "slices are sized by the number of lanes"


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("barrier", [barriers.flat, barriers.star, barriers.dissemination])
def test_nobody_passes_a_barrier_before_everyone_has_reached_it(barrier, size):
    """Each message carries all whom its sender has heard of."""
    lanes = [deque(*barrier(place)) for place in layouts(size)]
    heard, links = [{rank} for rank in range(size)], defaultdict(deque)
    for _ in range(4 * size):
        for rank, lane in enumerate(lanes):
            if lane and lane[0].targets:
                for peer in lane.popleft().targets:
                    links[rank, peer.rank].append(set(heard[rank]))
            elif lane and links[lane[0].sources[0].rank, rank]:
                heard[rank] |= links[lane.popleft().sources[0].rank, rank].popleft()
    assert not any(lanes) and not any(links.values()) and heard == [set(range(size))] * size


def receive_before_sending(lane):
    lane[0], lane[1] = lane[1], lane[0]


def send_twice_before_receiving(lane):
    lane[:0] = [Step(3, (Input(),), (Peer(lane[0].targets[0].rank),))]


def fold_the_wrong_chunk(lane):
    lane[1] = replace(lane[1], sources=(lane[1].sources[0], lane[0].sources[0]))


def leave_out_an_input(lane):
    lane[1] = replace(lane[1], sources=lane[1].sources[:1])


def forget_to_finish(lane):
    lane[3] = replace(lane[3], finishes=False)


def drop_the_last_chunk(lane):
    lane[-1] = replace(lane[-1], targets=())


@pytest.mark.parametrize(
    ("plant", "flaw"),
    [
        (receive_before_sending, "wait for ever"),
        (send_twice_before_receiving, "wait for ever"),
        (fold_the_wrong_chunk, "is folded with"),
        (leave_out_an_input, "finished too soon"),
        (forget_to_finish, "rounds a partial result"),
        (drop_the_last_chunk, "not the collective's"),
    ],
)
def test_the_checker_finds_a_planted_flaw(plant, flaw):
    schedules = [ring.all_reduce(place, 12) for place in layouts(4)]
    for (lane,) in schedules:
        plant(lane)
    with pytest.raises(Flaw, match=flaw):
        check(schedules, [reduced(4, 12)] * 4)


@pytest.mark.parametrize("size", range(3, 8))
def test_each_holder_sends_one_stripe_of_the_state_and_every_joiner_gets_all(size):
    for holders in range(2, min(size, 5)):
        sources, receivers, length = range(holders), range(holders, size), 2 * holders
        schedules = [direct.stripes(each, length, sources, receivers) for each in layouts(size)]
        whole = {(0, i): Term(0, i, frozenset([i // 2])) for i in range(length)}
        check(schedules, [{}] * holders + [whole] * len(receivers), length * len(receivers))
