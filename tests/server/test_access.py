"""Tokens, TLS, limits and malformed requests. A running job is disturbed by none of them."""

import dataclasses
import socket
import ssl

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfold import AttachError, Network
from ringfold.process.settings import resolve_network
from ringfold_protos import limits
from ringfold_protos.address import Address
from ringfold_protos.protocol import messages, rpc, wire
from ringfold_server.jobs.coordinator import Coordinator, Policy
from ringfold_server.jobs.events import Opened
from ringfold_server.runs.steps import Send
from tests.faults.calls import assert_all, roll_call
from tests.support.cluster import wait_until

TOKEN = "open sesame"
HELLO = messages.Hello("fuzzed", 1, "w", "host", "127.0.0.1:1", messages.JobSettings(2), 5.0)


@pytest.fixture(scope="module")
def guarded(lasting_cluster):
    return lasting_cluster.own_coordinator(env={"RINGFOLD_TOKEN": TOKEN})


@pytest.fixture(scope="module")
def job(lasting_cluster, guarded):
    return lasting_cluster.team(2)


@pytest.fixture(scope="module")
def channel(guarded):
    with grpc.insecure_channel(guarded.address) as channel:
        yield channel


def assert_undisturbed(job, coordinator):
    assert job.run(lambda group: (group.all_reduce(1), group.epoch)) == [(2, 1)] * 2
    assert coordinator.plan(job.job).epoch == 1
    assert "Traceback" not in coordinator.log and TOKEN not in coordinator.log


def converse(channel, method, requests, token=TOKEN):
    """The replies, or the status that ended them."""
    try:
        return list(channel.stream_stream(method)(iter(requests), 5, rpc.authorization(token)))
    except grpc.RpcError as error:
        return error.code()


@pytest.mark.parametrize(("token", "fault"), [("", "missing"), ("open", "wrong")])
def test_the_token_guards_everything_but_health(
    lasting_cluster, guarded, job, channel, token, fault
):
    worker = lasting_cluster.attach(env={"RINGFOLD_TOKEN": token}, job=job.job, workers=2)
    assert_all([worker.outcome()], AttachError, f"the token is {fault}")
    methods = [*map(rpc.method, ("GetPlan", "WatchPlan", "GetStatus", "Attach"))]
    for method in [*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
        assert converse(channel, method, [b""], token) is grpc.StatusCode.UNAUTHENTICATED
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    assert_undisturbed(job, guarded)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_token_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding):
    (tmp_path / "token").write_bytes("secret\r\n".encode(encoding))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RINGFOLD_TOKEN_FILE", "~/token")
    monkeypatch.setenv("RINGFOLD_TRANSPORT", "TCP")
    assert resolve_network(None) == Network("tcp", token="secret")


def test_a_users_certificate_is_checked_by_its_authority_and_the_token_still_vouches(
    cluster, tmp_path
):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    pems = [certificate.cert_chain_pems[0], certificate.private_key_pem, authority.cert_pem]
    chain, key, right, wrong = files = [tmp_path / name for name in "abcd"]
    for pem, file in zip([*pems, trustme.CA().cert_pem], files, strict=True):
        pem.write_to_path(file)
    cluster.own_coordinator("--tls-cert", chain, "--tls-key", key)
    team = cluster.team(2, network=Network(tls_ca=right))
    worker = cluster.attach(workers=1, network=Network(tls_ca=wrong))
    assert_all([worker.outcome()], AttachError, "TLS", "RINGFOLD_TLS_CA")
    assert cluster.team(2).run(roll_call) == [3, 3]
    assert team.run(lambda group: (roll_call(group), group.epoch)) == [(3, 1)] * 2


def test_a_certificate_is_renewed_without_a_restart(cluster, tmp_path):
    def install(authority):
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(chain)
        certificate.private_key_pem.write_to_path(key)

    def trusted_by(authority):
        """Whether a handshake succeeds at each of the two ports."""
        context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        context.set_alpn_protocols(["h2", "http/1.1"])
        for address in map(Address.parse, (coordinator.address, coordinator.site)):
            try:
                plain = socket.create_connection((address.host, address.port), 10)
                with context.wrap_socket(plain, server_hostname=address.host):
                    yield True
            except ssl.SSLCertVerificationError:
                yield False

    chain, key, both = tmp_path / "chain", tmp_path / "key", tmp_path / "both"
    old, new = trustme.CA(), trustme.CA()
    both.write_bytes(old.cert_pem.bytes() + new.cert_pem.bytes())
    install(old)
    options = "--tls-cert=~/chain", "--tls-key=~/key", "--http", "127.0.0.1:0"
    coordinator = cluster.own_coordinator(*options, env={"HOME": str(tmp_path)})
    settings = {"network": Network(tls_ca="~/both"), "env": {"HOME": str(tmp_path)}}
    team = cluster.team(3, min_workers=1, **settings)

    new.issue_cert("127.0.0.1").cert_chain_pems[0].write_to_path(chain)
    wait_until(lambda: "its own key. Its last good version stays in force" in coordinator.log)
    assert [*trusted_by(old), *trusted_by(new)] == [True, True, False, False]
    install(new)
    wait_until(lambda: all(trusted_by(new)))
    assert not any(trusted_by(old))
    team.pop().kill()
    assert team.run(roll_call) == [3, 3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"protocol": 99}, "speaks protocol 99"),
        ({"job": "j" * 257}, "job's name must be from 1 to 256"),
        ({"name": "n" * 257}, "worker's name must be from 1 to 256"),
        ({"settings": messages.JobSettings(8193)}, "workers must be from 1 to 8192"),
        ({"settings": messages.JobSettings(1, topology=b"junk")}, "TopologyProto"),
    ],
)
def test_what_is_past_a_limit_is_refused_by_name(channel, change, cause):
    hello = wire.encode_from_worker(dataclasses.replace(HELLO, **change))
    (reply,) = converse(channel, rpc.method("Attach"), [hello])
    assert cause in wire.decode_from_coordinator(reply).failure.message


def test_an_oversized_message_is_refused(channel):
    status = converse(channel, rpc.method("GetPlan"), [bytes(limits.MAX_MESSAGE_BYTES + 1)])
    assert status is grpc.StatusCode.RESOURCE_EXHAUSTED


def test_jobs_are_limited():
    coordinator = Coordinator(Policy(), [], bytes, 0)
    for number in range(limits.MAX_JOBS + 1):
        hello = dataclasses.replace(HELLO, job=str(number), id=number)
        (action,) = coordinator.step(Opened(hello), 0).messages
    assert isinstance(action, Send) and "limit of 1024 jobs" in action.message.failure.message


@settings(max_examples=100)
@given(
    st.sampled_from(["GetPlan", "GetStatus", "GetHistory", "EvictWorker", "Attach", "Introduce"]),
    st.binary(max_size=40),
)
def test_junk_gets_an_answer_or_a_status(guarded, job, channel, method, junk):
    found = converse(channel, rpc.method(method), [junk])
    refusals = (
        grpc.StatusCode.INVALID_ARGUMENT,
        grpc.StatusCode.NOT_FOUND,
        grpc.StatusCode.FAILED_PRECONDITION,
    )
    assert isinstance(found, list) or found in refusals
    assert_undisturbed(job, guarded)


int32s = st.sampled_from([-(2**31), -1, 0, 1, 2, 3, 2**20, 2**31 - 1])
counts = st.sampled_from([0, 1, 1, 1, 2, 64, 2**32 - 1])
ordinals = st.lists(int32s, max_size=3).map(tuple)
hellos = st.builds(
    dataclasses.replace,
    st.just(HELLO),
    id=st.integers(1, 4),
    settings=st.builds(messages.JobSettings, counts, st.none() | counts, subchunks=counts)
    | st.builds(messages.JobSettings, st.just(1), st.just(1), device_order=ordinals),
    rank=st.none() | int32s,
    task=st.none() | int32s,
    devices=st.just(()) | ordinals,
)
follow_ups = st.one_of(
    st.builds(messages.Report, counts, held=int32s, entered=int32s, unreachable=st.tuples(counts)),
    st.builds(messages.Progress, int32s, stalled_seconds=st.floats()),
    st.builds(messages.Join, st.binary(max_size=20)),
    st.builds(messages.Leave, int32s, st.text()),
    hellos,
)


@settings(max_examples=300)
@given(hellos, st.lists(follow_ups, max_size=4))
def test_a_stream_of_senseless_messages_harms_nobody_else(guarded, job, channel, hello, rest):
    found = converse(channel, rpc.method("Attach"), map(wire.encode_from_worker, [hello, *rest]))
    assert isinstance(found, list) or found is grpc.StatusCode.INVALID_ARGUMENT
    assert_undisturbed(job, guarded)
