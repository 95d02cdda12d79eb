"""A token vouches for the coordinator, and a user who gives none has one all the same."""

import os
import socket
import ssl
import stat
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

from ringfold import AttachError, Network, RingfoldError, attach
from ringfold.control.client import fetch_status
from ringfold.process import user_files
from ringfold_protos.address import Addresses
from ringfold_protos.protocol import rpc, trust
from tests.faults.calls import assert_all, roll_call
from tests.support import impostors
from tests.support.cluster import wait_until
from tests.support.impostors import impostor

TOKEN = "the token of these tests"
OTHER_UID = 61234
INTRODUCE = rpc.method("Introduce")


@pytest.fixture(scope="module")
def real(lasting_cluster):
    return lasting_cluster.own_coordinator("--http", "127.0.0.1:0", env={"RINGFOLD_TOKEN": TOKEN})


def assert_heard_nothing(heard):
    assert {method for method, *_ in heard} <= {INTRODUCE}
    assert "authorization" not in str(heard) and TOKEN not in str(heard)
    assert not any(trust.digest(TOKEN) in request for *_, request in heard)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("echoes the proof", "does not vouch"),
        ("answers junk", "does not vouch"),
        ("has a certificate from an authority", "does not vouch"),
        ("asks the real one", "does not vouch"),
        ("asks the real one about its certificate", "the token is wrong"),
        ("claims to be open", "nothing vouches for it"),
        ("speaks clear text", "nothing is sent in clear text"),
    ],
)
@pytest.mark.parametrize("encrypt", [None, False])
def test_an_impostor_is_sent_nothing(cluster, real, kind, cause, encrypt):
    pem = (real.state_dir / "self-signed.crt").read_text()
    fingerprint = trust.fingerprint(ssl.PEM_cert_to_DER_cert(pem))
    options = {
        "echoes the proof": {},
        "answers junk": {"introduce": lambda _: b"\xff"},
        "has a certificate from an authority": {"name": "127.0.0.1"},
        "asks the real one": {"introduce": impostors.pass_on_to(real.address)},
        "asks the real one about its certificate": {
            "introduce": impostors.pass_on_to(real.address, certificate=fingerprint)
        },
        "claims to be open": {"introduce": impostors.claim_to_be_open},
        "speaks clear text": {"name": None},
    }[kind]
    network = Network(token=TOKEN, encrypt=encrypt)
    with impostor(**options) as (address, heard):
        worker = cluster.worker().start_attach(address, workers=1, network=network)
        assert_all([worker.outcome()], AttachError, cause)
        with pytest.raises(RingfoldError, match=cause):
            fetch_status(Addresses.parse(address), network)
    assert_heard_nothing(heard)
    assert heard or "name" in options


def test_nobody_can_prove_a_token_that_is_missing(monkeypatch, tmp_path):
    def prove_the_empty_token(request):
        asked = impostors.Introduction.FromString(request)
        proof = trust.proof(trust.digest(""), "coordinator", asked.fingerprint, asked.nonce)
        return impostors.Introduction(proof=proof).SerializeToString()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with (
        impostor(prove_the_empty_token) as (address, _),
        pytest.raises(RingfoldError, match="vouch"),
    ):
        fetch_status(Addresses.parse(address), Network())


def test_an_authority_gets_a_given_token_to_a_server_but_never_the_users_own(real, tmp_path):
    authority, file = trustme.CA(), tmp_path / "authority"
    authority.cert_pem.write_to_path(file)
    user_files.own_token_file()
    with impostor(lambda _: b"", "127.0.0.1", authority=authority) as (address, heard):
        for token in (None, TOKEN):
            fetch_status(Addresses.parse(address), Network(token=token, tls_ca=file))
    assert [metadata.get("authorization") for _, metadata, _ in heard] == [None, f"Bearer {TOKEN}"]


def test_strangers_cannot_fill_the_log_with_failed_handshakes(real):
    address, before = Addresses.parse(real.address)[0], real.log
    for _ in range(5):
        with socket.create_connection((address.host, address.port), 30) as stranger:
            stranger.sendall(b"\x16\x03\x01\x00\x04\x01\xff\xff\xff")
            while stranger.recv(100):
                pass
    assert real.log == before


def test_a_job_outlasts_an_impostor_and_trusts_a_new_certificate(cluster):
    coordinator = cluster.own_coordinator(env={"RINGFOLD_TOKEN": TOKEN})
    team = cluster.team(3, min_workers=1)
    first = (coordinator.state_dir / "self-signed.crt").read_bytes()
    coordinator.kill()
    with impostor(listen=coordinator.address) as (_, heard):
        wait_until(lambda: len(heard) >= 6)
        assert team.run(roll_call) == [7] * 3
    assert_heard_nothing(heard)
    (coordinator.state_dir / "self-signed.key").write_text("damaged")
    coordinator.start()
    second = (coordinator.state_dir / "self-signed.crt").read_bytes()
    team.pop().kill()
    assert team.run(roll_call) == [3, 3] and second != first
    coordinator.kill()
    coordinator.start()
    assert (coordinator.state_dir / "self-signed.crt").read_bytes() == second
    assert stat.S_IMODE((coordinator.state_dir / "self-signed.key").stat().st_mode) == 0o600


def test_the_printed_address_shows_the_page_and_allows_nothing_else(real):
    path = real.url.removeprefix(f"http://{real.site}")
    key = path.removeprefix("/?key=")
    assert TOKEN not in real.url and len(key) == 32
    statuses = [real.get(each, "")[0] for each in (path, f"/metrics?key={key}", f"{path}0", "/")]
    assert statuses == [200, 200, 401, 401]
    with pytest.raises(RingfoldError, match="the token is wrong"):
        fetch_status(Addresses.parse(real.address), Network(token=key))


def test_the_pages_port_is_named_as_no_coordinator(real):
    with pytest.raises(RingfoldError, match="is no Ringfold coordinator"):
        fetch_status(Addresses.parse(real.site), Network(token=TOKEN))


def test_insecure_asks_for_no_token_and_only_a_worker_that_opts_out_accepts_that(cluster, tmp_path):
    coordinator = cluster.own_coordinator("--insecure")
    stranger = {"XDG_STATE_HOME": str(tmp_path)}
    assert_all([cluster.attach(stranger, workers=1).outcome()], AttachError, "RINGFOLD_ENCRYPT=0")
    assert cluster.team(2, env=stranger | {"RINGFOLD_ENCRYPT": "0"}).run(roll_call) == [3, 3]
    assert cluster.team(2).run(roll_call) == [3, 3]  # It still proves its user's own token.
    with grpc.insecure_channel(coordinator.address) as channel:
        assert channel.unary_unary(rpc.method("GetStatus"))(b"", 30)
    assert "anyone who reaches it" in coordinator.log


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_user_of_the_host_can_neither_join_nor_stop_a_job(cluster):
    def intrude(_, address, job):
        os.setuid(OTHER_UID)
        with grpc.insecure_channel(address) as channel:
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(rpc.method("StopJob"))(b"", 30)
            assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED
        return attach(address, job=job, min_workers=1)

    team, other = cluster.team(1, min_workers=1), cluster.team(1)[0]  # It has all its modules.
    outcome = other.start(intrude, cluster.coordinator.address, team.job).outcome()
    assert_all([outcome], AttachError, "the token is missing")
    assert [worker.name for worker in cluster.coordinator.jobs(team.job)[0].workers] == ["w0"]


def test_a_users_own_token_is_made_once_and_kept_private(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert user_files.own_token() is None
    with ThreadPoolExecutor(8) as threads:
        tokens = set(threads.map(lambda _: user_files.own_token_file().read_text(), range(8)))
    (file,) = (tmp_path / "ringfold").iterdir()
    assert tokens == {f"{user_files.own_token()}\n"} and len(file.read_text()) > 40
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]

    file.chmod(0o644)
    assert user_files.own_token()  # Its folder still hides it.
    file.parent.chmod(0o755)
    with pytest.raises(AttachError, match="is open to other users"):
        user_files.own_token()
    file.chmod(0o600)
    file.parent.chmod(0o775)
    with pytest.raises(AttachError, match="is open to other users"):
        user_files.own_token_file()
    monkeypatch.setattr(os, "geteuid", lambda: OTHER_UID)
    with pytest.raises(AttachError, match="belongs to another user"):
        user_files.own_token_file()


def test_a_user_with_no_home_to_write_in_has_a_folder_too(monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", "/nonexistent")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write anywhere.
    assert str(user_files.private_folder()) == f"/tmp/ringfold-{os.geteuid()}"
