"""Several workers on each host: what crosses between the hosts, and what a fault does."""

import numpy as np
import pytest

from ringfold import Network
from tests.faults.calls import roll_call
from tests.support.cluster import Cluster
from tests.support.commands import needs_hosts
from tests.support.wan import Wan

pytestmark = needs_hosts

HOST_OF_RANK = (0, 1, 0, 1, 1)
COUNT = 5 * 200_003
NBYTES = 4 * COUNT


@pytest.fixture(scope="module")
def wan():
    with Wan(2) as wan:
        yield wan


@pytest.fixture(scope="module")
def hosts_cluster(wan):
    with Cluster() as cluster:
        wan.start_coordinator(cluster)
        yield cluster


def five_workers(cluster, wan, **options):
    return cluster.team(5, lambda rank: {"namespace": wan.names[HOST_OF_RANK[rank]]}, **options)


@pytest.fixture(scope="module")
def team(hosts_cluster, wan):
    return five_workers(hosts_cluster, wan)


def whole_numbers(rank, count=COUNT):
    return (np.arange(count) % 251 * (rank + 1)).astype(np.float32)


def noise(rank):
    return np.random.default_rng(rank).standard_normal(COUNT, np.float32)


def all_reduce(group):
    return np.array_equal(group.all_reduce(whole_numbers(group.rank)), whole_numbers(14))


def reduce_scatter(group):
    expected = whole_numbers(14).reshape(5, -1)[group.rank]
    return np.array_equal(group.reduce_scatter(whole_numbers(group.rank)), expected)


def all_gather(group):
    rows = [whole_numbers(rank, COUNT // 5) for rank in range(5)]
    return np.array_equal(group.all_gather(rows[group.rank]), rows)


def broadcast(group):
    return np.array_equal(group.broadcast(whole_numbers(group.rank), root=3), whole_numbers(3))


@pytest.mark.parametrize(
    ("call", "arrays"),
    [
        (all_reduce, (1, 1)),
        (reduce_scatter, (0.6, 0.4)),
        (all_gather, (0.4, 0.6)),
        (broadcast, (0, 1)),
    ],
)
def test_no_byte_crosses_between_two_hosts_twice(wan, team, call, arrays):
    assert all(team.run(call))
    wan.carried.clear()
    assert all(team.run(call))
    crossed = [wan.carried[pair] / NBYTES for pair in ((0, 1), (1, 0))]
    assert crossed == pytest.approx(arrays, abs=0.1)


def test_a_named_algorithm_stays_what_it_is(wan, team):
    wan.carried.clear()
    team.run(lambda group: group.all_reduce(noise(group.rank), algorithm="ring")[0])
    assert wan.carried[0, 1] / NBYTES == pytest.approx(1.6, abs=0.1)


def test_only_what_leaves_a_host_is_compressed(wan, team):
    """A host's inputs cancel, which they would not do if any were rounded before its fold."""

    def cancelling(group):
        sign = (1, 1, -1, -2, 1)[group.rank]
        x = sign * (1000 + whole_numbers(0)) + (group.rank == 4)
        return set(group.all_reduce(x, compress="bf16")[: COUNT // 2 - 1].tolist()), x.nbytes

    wan.carried.clear()
    assert team.run(cancelling) == [({1.0}, NBYTES)] * 5
    assert wan.carried[0, 1] / NBYTES == pytest.approx(0.5, abs=0.05)


def test_the_bits_are_the_same_on_either_transport(hosts_cluster, wan, team):
    def bits(group):
        x = noise(group.rank)
        return hash(tuple(group.all_reduce(x)[::997].tolist())), group.reduce_scatter(x).tobytes()

    over_tcp = five_workers(hosts_cluster, wan, network=Network(transport="tcp"))
    results = team.run(bits)
    assert over_tcp.run(bits) == results and len({total for total, _ in results}) == 1


def test_a_run_goes_on_as_its_hosts_lose_workers(hosts_cluster, wan):
    team, total = five_workers(hosts_cluster, wan, min_workers=1), 31
    for victim in (4, 0, 1):
        assert set(team.run(roll_call)) == {total}
        doomed = next(
            w for w in team if w.run(lambda group: group.members[group.rank]) == f"w{victim}"
        )
        team.remove(doomed)
        team.start(roll_call)
        doomed.kill()
        total -= 1 << victim
        assert set(team.results()) == {total}
