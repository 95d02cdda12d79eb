"""What a switch sees of a job that has only a token, and what the coordinator serves to whom."""

import http.client
import ssl

import grpc
import numpy as np
import pytest
import trustme

from ringfold import AttachError, Network
from ringfold_protos.address import Address
from ringfold_protos.protocol import rpc, trust
from tests.faults.calls import assert_all
from tests.support.cluster import Cluster
from tests.support.commands import needs_hosts, ringfold
from tests.support.wan import SECRET, Wan, record, shows_in_the_clear

TOKEN = "3f9a61c2-the-token-of-these-tests"
pytestmark = needs_hosts


@pytest.fixture(scope="module")
def hosts():
    """The coordinator has a host of its own, and listens on all its addresses."""
    with Wan(3) as wan, Cluster() as cluster:
        where = {"listen": "0.0.0.0:7470", "namespace": wan.names[2]}
        cluster.own_coordinator("--http", "0.0.0.0:7480", env={"RINGFOLD_TOKEN": TOKEN}, **where)
        cluster.coordinator.address = f"{wan.addresses[2]}:7470"
        yield wan, cluster.coordinator


@pytest.fixture
def wan(hosts, cluster):
    wan, cluster.coordinator = hosts
    yield wan
    wan.tap = None


def fetch(_, host, path, certificate=None):
    connection = http.client.HTTPConnection(host, 7480, timeout=30)
    if certificate:
        connection.connect()
        context = ssl.create_default_context(cafile=certificate)
        connection.sock = context.wrap_socket(connection.sock, server_hostname=trust.SERVER_NAME)
    connection.request("GET", path, headers={"Authorization": f"Bearer {TOKEN}"})
    return connection.getresponse().status


def ask_in_clear_text(_, host):
    with grpc.insecure_channel(str(Address(host, 7470))) as channel:
        try:
            return bool(
                channel.unary_unary(rpc.method("GetStatus"))(b"", 30, rpc.authorization(TOKEN))
            )
        except grpc.RpcError:
            return False


def test_no_packet_shows_the_token_a_secret_a_name_or_an_array(cluster, wan):
    def work(group):
        x = np.frombuffer(SECRET * 4096, np.uint8)
        group.split(0).broadcast(x)
        group.recv(x, 0) if group.rank else group.send(x, 1)
        return group._attachment.engine.snapshot.credentials.secret

    packets, job = record(wan), "a-private-name"
    team = cluster.team(2, lambda rank: {"namespace": wan.names[rank]}, job=job)
    (secret,) = set(team.run(work))
    certificate = cluster.coordinator.state_dir / "self-signed.crt"
    assert team[0].run(fetch, wan.addresses[2], "/", certificate) == 200
    options = {"env": {"RINGFOLD_TOKEN": TOKEN}, "namespace": wan.names[0]}
    history = ringfold("history", "--coordinator", cluster.coordinator.address, **options)
    assert f"job {job}" in history.stdout and "running, links encrypted" in history.stdout

    wrong = cluster.attach({"RINGFOLD_TOKEN": TOKEN + "?"}, wan.names[0], workers=1)
    assert_all([wrong.outcome()], AttachError, "the token is wrong")
    seen = b"".join(packets)
    assert len(seen) > 2 * len(SECRET) * 4096 and trust.SERVER_NAME.encode() in seen
    private = TOKEN.encode(), trust.digest(TOKEN), secret, job.encode(), SECRET
    assert [each for each in private if each in seen] == []


def test_clear_text_is_served_on_loopback_alone(cluster, wan):
    local, remote = (cluster.worker(namespace=wan.names[host]) for host in (2, 0))
    for host in ("127.0.0.1", "::1"):
        assert local.run(ask_in_clear_text, host)
    assert not remote.run(ask_in_clear_text, wan.addresses[2])
    assert local.run(fetch, "127.0.0.1", "/metrics") == 200
    paths = "/", "/metrics", "/healthz"
    assert [remote.run(fetch, wan.addresses[2], path) for path in paths] == [403, 403, 200]
    assert cluster.coordinator.url.startswith("https://127.0.0.1:7480/?key=")
    options = {"workers": 1, "job": cluster.new_job(), "network": Network(token=TOKEN)}
    local.start_attach("127.0.0.1", **options).result()


def test_ones_own_certificate_is_served_on_every_address_of_a_wildcard(cluster, wan, tmp_path):
    authority, hosts = trustme.CA(), {1: "127.0.0.1", 0: wan.addresses[1]}
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert(*hosts.values()).private_key_and_cert_chain_pem.write_to_path(
        both := tmp_path / "both"
    )
    where = {"listen": "0.0.0.0:7470", "namespace": wan.names[1], "env": {"RINGFOLD_TOKEN": TOKEN}}
    cluster.own_coordinator("--tls-cert", both, "--tls-key", both, **where)
    for host, address in hosts.items():
        options = {
            "job": cluster.new_job(),
            "network": Network(token=TOKEN, tls_ca=tmp_path / "ca"),
        }
        worker = cluster.worker(namespace=wan.names[host])
        worker.start_attach(address, workers=1, **options).result()


def test_insecure_serves_clear_text_to_other_hosts(cluster, wan):
    where = {"listen": "0.0.0.0:7470", "namespace": wan.names[1], "env": {"RINGFOLD_TOKEN": TOKEN}}
    coordinator = cluster.own_coordinator("--insecure", "--http", "0.0.0.0:7480", **where)
    coordinator.address = f"{wan.addresses[1]}:7470"
    remote = cluster.worker(namespace=wan.names[0])
    assert remote.run(ask_in_clear_text, wan.addresses[1])
    assert remote.run(fetch, wan.addresses[1], "/metrics") == 200
    team = cluster.team(2, lambda rank: {"namespace": wan.names[rank]})
    assert not shows_in_the_clear(wan, team)  # Only the workers themselves can opt out.


def test_a_link_within_a_host_is_encrypted_if_it_goes_by_way_of_a_nat(cluster, wan):
    inside, outside = wan.addresses[:2]
    wan.forward_ports(1, to=inside)
    network = Network(transport="tcp", advertise=outside)
    team = cluster.team(2, namespace=wan.names[0], network=network)
    assert not shows_in_the_clear(wan, team)
    wan.mend(1)
