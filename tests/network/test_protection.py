"""Checksums and TLS on the links between hosts."""

import itertools
import os
import random
import signal
import zlib

import numpy as np
import pytest
import trustme

from ringfold import AttachError, Network, WorkerLostError, _native
from tests.faults.calls import assert_all, roll_call
from tests.support.cluster import Cluster
from tests.support.commands import needs_hosts
from tests.support.hosts import SWITCH_ADDRESS
from tests.support.wan import Wan, shows_in_the_clear, with_a_bit_flipped

LARGE_PACKET_BYTES = 4000


@pytest.fixture(scope="module")
def two_hosts():
    with Wan(2) as wan, Cluster() as cluster:
        wan.start_coordinator(cluster, "--dead-after", 2)
        yield wan, cluster.coordinator


@pytest.fixture
def wan(two_hosts, cluster):
    wan, cluster.coordinator = two_hosts
    yield wan
    wan.tap = None


def across(cluster, wan, size=2, **options):
    return cluster.team(size, lambda rank: {"namespace": wan.names[rank % 2]}, **options)


def at_large_packet(wan, number, action):
    """Has `action` handle that packet of those with data. Returns a list that then holds it."""
    numbers, met = itertools.count(), []

    def tap(source, target, packet):
        if len(packet) < LARGE_PACKET_BYTES or next(numbers) != number:
            return packet
        met.append(packet)
        return action(packet)

    wan.tap = tap
    return met


def bitwise_crc32c(data, crc=0):
    crc ^= 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def test_every_way_of_computing_crc32c_agrees_with_its_definition():
    assert bitwise_crc32c(b"123456789") == 0xE3069283
    data = random.Random(0).randbytes(40_000)
    for length in (*range(70), 255, 256, 257, 511, 1023, 3071, 3072, 4097, 24_577, 39_990):
        part, start = data[length % 9 :][:length], zlib.crc32(data[:length])
        assert set(_native.crc32c_by_each_method(part, start)) == {bitwise_crc32c(part, start)}


@needs_hosts
@pytest.mark.parametrize("encrypt", [False, True])
def test_a_flipped_bit_makes_a_hierarchical_call_run_again(cluster, wan, encrypt):
    team = across(cluster, wan, 4, network=Network(encrypt=encrypt))
    for epoch, number in enumerate((0, 37, 250), start=2):
        met = at_large_packet(wan, number, lambda packet: with_a_bit_flipped(packet, -1000))
        assert team.run(lambda group: (roll_call(group), group.epoch)) == [(15, epoch)] * 4
        assert met
    assert any("arrived corrupt" in line for worker in team for line in worker.log())


@needs_hosts
@pytest.mark.parametrize("encrypt", [False, True])
def test_a_flipped_bit_in_a_message_is_an_error_and_never_a_wrong_value(cluster, wan, encrypt):
    team, x = across(cluster, wan, network=Network(encrypt=encrypt)), np.ones(100_000)
    at_large_packet(wan, 3, lambda packet: with_a_bit_flipped(packet, -1000))
    _, received = team.attempt(lambda group: group.recv(x, 0) if group.rank else group.send(x, 1))
    assert_all([received], WorkerLostError, "w0")
    assert team.run(roll_call) == [3, 3]


@needs_hosts
@pytest.mark.parametrize("victim", [1, 2])
def test_a_kill_in_the_middle_of_an_encrypted_hierarchical_call(cluster, wan, victim):
    team = across(cluster, wan, 4, min_workers=1, network=Network(encrypt=True))
    doomed = team[victim].process.pid
    met = at_large_packet(wan, 100, lambda packet: os.kill(doomed, signal.SIGKILL) or packet)
    team.start(roll_call, 2**20)
    del team[victim]
    assert team.results() == [15 - (1 << victim)] * 3 and met


@needs_hosts
@pytest.mark.slow
def test_a_cut_in_the_middle_of_an_encrypted_hierarchical_call(cluster, wan):
    def cut(_):
        wan.tap = lambda source, target, packet: None

    team = across(cluster, wan, 4, min_workers=1, network=Network(encrypt=True))
    at_large_packet(wan, 100, cut)
    outcomes = team.attempt(roll_call, 2**20)
    kept = [rank for rank, outcome in enumerate(outcomes) if not isinstance(outcome, Exception)]
    assert kept in ([0, 2], [1, 3]), outcomes
    assert {outcomes[rank] for rank in kept} == {sum(1 << rank for rank in kept)}


@needs_hosts
@pytest.mark.parametrize("encrypt", ["0", "1", ""])
def test_the_switch_sees_no_payload_of_an_encrypted_job(cluster, wan, encrypt):
    team = across(cluster, wan, env={"RINGFOLD_ENCRYPT": encrypt})
    assert shows_in_the_clear(wan, team) == (encrypt == "0")


@needs_hosts
def test_with_ones_own_certificate_links_are_encrypted_unless_that_is_turned_off(
    cluster, wan, tmp_path
):
    authority, files = trustme.CA(), [tmp_path / name for name in ("chain", "key", "ca")]
    issued = authority.issue_cert(SWITCH_ADDRESS)
    pems = issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem
    for pem, file in zip(pems, files, strict=True):
        pem.write_to_path(file)
    wan.start_coordinator(cluster, "--tls-cert", files[0], "--tls-key", files[1])
    for encrypt in (None, False):
        team = across(cluster, wan, network=Network(tls_ca=files[2], encrypt=encrypt))
        assert shows_in_the_clear(wan, team) == (encrypt is False)


def test_tls_within_a_host_carries_every_size(cluster):
    team = cluster.team(3, network=Network(transport="tcp", encrypt=True))
    assert team.run(lambda group: [roll_call(group, n) for n in (1, 2047, 2**21)]) == [[7] * 3] * 3


def test_workers_that_disagree_on_encryption_are_refused(cluster):
    options = {"job": cluster.new_job(), "min_workers": 1}
    cluster.team(1, network=Network(encrypt=True), **options)
    assert_all(
        [cluster.attach(workers=1, **options).outcome()], AttachError, "between hosts", "True"
    )
