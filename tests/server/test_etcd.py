"""The store in a real etcd: its fence, its limits, its credentials, and copies into it."""

import base64
import contextlib
import json
import random
import sqlite3
from dataclasses import replace

import pytest
import trustme

from ringfold_protos.protocol.messages import JobSettings, Verdict
from ringfold_protos.protocol.plan import Plan
from ringfold_server.leadership.election import Election
from ringfold_server.runs.steps import Forget, NoteChange, Save
from ringfold_server.storage.etcd import store as etcd_store
from ringfold_server.storage.etcd.client import Client
from ringfold_server.storage.etcd.keys import Delete, Put
from ringfold_server.storage.etcd.settings import EtcdSettings
from ringfold_server.storage.etcd.store import EtcdStore
from ringfold_server.storage.sqlite import FILE_NAME, SqliteStore
from ringfold_server.storage.store import Deposed, StoreError
from ringfold_server.verdicts.records import RunRecord
from tests.support import ROOT
from tests.support.cluster import wait_until
from tests.support.commands import assert_one_line_refusal, ringfold
from tests.support.etcd import Coordinators, Etcd, needs_etcd

pytestmark = needs_etcd


def record(run_id, epoch=1, nbytes=0):
    plan = Plan("job", run_id, epoch, 1, random.Random(epoch).randbytes(nbytes), (), ())
    return RunRecord(JobSettings(1), plan, Verdict(epoch - 1, 0, None, secret=b"secret"), 1.0)


@contextlib.contextmanager
def leading(url):
    keys = Client(EtcdSettings.parse(url, {}), is_patient=False)
    election = Election(keys, "a test")
    election.take_part()
    assert election.term
    with contextlib.closing(EtcdStore(keys, election.term)) as store:
        store.election, store.keys = election, keys
        try:
            yield store
        finally:
            election.resign()


def contents(store):
    return store.load(), store.read_history(lambda job: True)


def test_a_leader_whose_lease_has_ended_can_write_nothing(etcd):
    def assert_is_fenced():
        before = old.keys.scan(b"", b"z")
        for writes in [Save(record("run", 2))], [Save(record("run", 2, 2**20))], [Forget("run")]:
            with pytest.raises(Deposed):
                old.commit(writes, 0)
        assert old.keys.scan(b"", b"z") == before

    with leading(url := etcd.new_store()) as old:
        old.load()
        old.commit([Save(record("run"))], 0)
        old.election.resign()
        assert_is_fenced()
        with leading(url) as new:
            assert new.load() == [record("run")]
            assert_is_fenced()


def test_a_batch_may_pass_etcds_limits_on_bytes_and_on_operations(etcd):
    records = [record("large", nbytes=4 << 20), *(record(f"run {n}") for n in range(1000))]
    with leading(url := etcd.new_store()) as store:
        store.load()
        store.commit([*map(Save, records), NoteChange("job", "large", 1, 1, "started")], 5)
        history = store.read_history(lambda job: True)
    with leading(url) as store:
        assert contents(store) == (records, history) and history.runs[0].started_at == 5


def test_a_write_that_is_cut_short_leaves_no_trace(etcd, monkeypatch):
    def transact(*arguments):
        if next(left) == 0:
            raise KeyboardInterrupt
        return real(*arguments)

    with leading(url := etcd.new_store()) as store:
        store.load()
        real, left = store.keys.transact, iter(range(3, -1, -1))
        monkeypatch.setattr(store.keys, "transact", transact)
        with pytest.raises(KeyboardInterrupt):
            store.commit([Save(record("large", nbytes=2**20))], 0)
    with leading(url) as store:
        assert store.load() == []
        store.commit([Save(record("small"))], 0)
    with leading(url) as store:
        assert store.load() == [record("small")]


def test_the_log_and_etcds_history_stay_short(etcd, monkeypatch):
    monkeypatch.setattr(etcd_store, "_MOST_BATCHES", 10)
    with leading(url := etcd.new_store()) as store:
        store.load()
        revision = json.loads(etcd.ctl("get", "-w=json", "x").stdout)["header"]["revision"]
        for epoch in range(1, 50):
            store.election.take_part()
            store.commit([Save(record("run", epoch))], 0)
        assert len(store.keys.scan(b"", b"z")) <= 13
    assert (
        "has been compacted" in etcd.ctl("get", f"--rev={revision + 20}", "x", check=False).stderr
    )
    with leading(url) as store:
        assert store.load() == [record("run", 49)]


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("harm", ["deleted", "changed"])
def test_a_store_that_has_been_tampered_with_is_refused(etcd, number, harm):
    with leading(url := etcd.new_store()) as store:
        store.load()
        for epoch in 1, 2:
            store.commit([Save(record("run", epoch))], 0)
        key, value, *_ = store.keys.scan(b"log:", b"log;")[number]
        change = Delete(key, key + b"0") if harm == "deleted" else Put(key, value[:-9] + bytes(9))
        store.keys.transact([], [change])
    with leading(url) as store, pytest.raises(StoreError, match="is damaged"):
        store.load()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_sqlite_store_of_any_version_is_copied_whole(etcd, tmp_path, version):
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        database.executescript((ROOT / f"tests/data/store_v{min(version, 2)}.sql").read_text())
    if version == 3:
        with contextlib.closing(SqliteStore(tmp_path)) as source:
            source.commit([Save(replace(record("large", nbytes=2**21), is_over=True))], 0)
    before = (tmp_path / FILE_NAME).read_bytes()
    command = "copy-store", "--state-dir", tmp_path, "--store", (url := etcd.new_store())
    assert ringfold(*command).stdout == f"copied the store in {tmp_path} to {url}\n"
    assert (tmp_path / FILE_NAME).read_bytes() == before
    with leading(url) as copy, contextlib.closing(SqliteStore(tmp_path)) as source:
        records, history = contents(copy)
        assert (records, history) == contents(source) and records and history.runs
    if version == 3:
        assert_one_line_refusal(ringfold(*command), "already holds runs")


def test_a_store_that_an_earlier_release_left_in_etcd_opens_whole(etcd):
    pairs = json.loads((ROOT / "tests/data/store_v3_in_etcd.json").read_text())
    with leading(etcd.new_store()) as store:
        store.keys.transact([], [Put(k.encode(), base64.b64decode(v)) for k, v in pairs.items()])
        records, history = contents(store)
    assert {each.plan.job: each.plan.epoch for each in records} == {"done": 2, "kept": 2, "job": 1}
    assert [(run.job, len(run.changes)) for run in history.runs][-1] == ("job", 1)
    assert [run.outcome for run in history.runs] == ["finished", "running", "lost"]


def test_a_job_goes_on_when_its_coordinator_moves_to_etcd(cluster, etcd):
    coordinator, url = cluster.own_coordinator(), etcd.new_store()
    address = coordinator.address
    coordinator.address += ",127.0.0.1:1"  # Workers with several addresses know the store's name.
    team = cluster.team(2, min_workers=1)
    command = "copy-store", "--state-dir", coordinator.state_dir, "--store", url
    assert_one_line_refusal(ringfold(*command), "another coordinator is using")
    coordinator.kill()  # Its last writes are still in SQLite's log.
    assert ringfold(*command).returncode == 0
    moved = cluster.own_coordinator("--store", url, listen=address)
    team.pop().kill()
    assert team.run(lambda group: group.all_reduce(1)) == [1]
    assert [change.workers for change in moved.history()[0].changes] == [2, 1]
    assert_one_line_refusal(ringfold(*command), "stop its coordinators first")


def test_etcds_tls_and_users_work_and_a_login_may_expire(cluster, tmp_path):
    authority, files = trustme.CA(), {name: tmp_path / name for name in ("ca", "pem")}
    authority.cert_pem.write_to_path(files["ca"])
    issued = authority.issue_cert("127.0.0.1", common_name="nobody")
    issued.private_key_and_cert_chain_pem.write_to_path(files["pem"])
    options = "--cert-file", files["pem"], "--key-file", files["pem"], "--client-cert-auth"
    names = {"CACERT": "ca", "CERT": "pem", "KEY": "pem"}
    tls = {f"ETCDCTL_{name}": str(files[file]) for name, file in names.items()}
    with contextlib.closing(
        Etcd(*options, "--trusted-ca-file", files["ca"], variables=tls)
    ) as etcd:
        for line in (
            *("user add root:root", "user grant-role root root", "user add ringfold:pass:word"),
            *("role add ours", "role grant-permission ours --prefix readwrite /tests/"),
            *("user grant-role ringfold ours", "auth enable"),
        ):
            etcd.ctl(*line.split())
        user = {"ETCDCTL_USER": "ringfold", "ETCDCTL_PASSWORD": "pass:word"}
        pair = Coordinators.start(cluster, etcd, variables=user)
        team = cluster.team(2, min_workers=1)
        etcd.kill(0)  # It forgets who has logged in.
        etcd.start(0)
        team.pop().kill()
        assert team.run(lambda group: group.all_reduce(1)) == [1]
        assert not any("pass:word" in each.log for each in pair)

        url = etcd.new_store()
        for store, variables, cause in [
            (url, {"ETCDCTL_USER": "ringfold:wrong"}, "invalid user ID or password"),
            (url.replace("tests", "others"), user, "permission denied"),
        ]:
            command = "coordinator", "--listen", "127.0.0.1:0", "--quiet", "--store", store
            assert_one_line_refusal(ringfold(*command, env=tls | variables), cause)
        trustme.CA().cert_pem.write_to_path(tmp_path / "other")
        wary = tls | user | {"ETCDCTL_CACERT": str(tmp_path / "other")}
        stranger = cluster.own_coordinator("--store", url, env=wary)
        wait_until(lambda: "nothing can be settled" in stranger.log)
        assert "CERTIFICATE_VERIFY_FAILED" in stranger.log
        assert_one_line_refusal(ringfold("status", "--coordinator", stranger.address), "stands by")


@pytest.mark.parametrize(
    ("url", "variables", "cause"),
    [
        ("etcd://localhost:2379", {}, "PREFIX"),
        ("sqlite:///file", {}, "write etcd://"),
        ("etcd://localhost:port/a", {}, "its port must be"),
        ("etcd://user:hunter2@localhost/a", {}, "takes no user or password"),
        ("etcd://localhost,etcd.invalid/a", {}, "in clear text"),
        ("etcd://localhost/a", {"ETCDCTL_USER": "user"}, "set both"),
        ("etcd://localhost/a", {"ETCDCTL_CERT": __file__}, "go together"),
        ("etcd://localhost/a", {"ETCDCTL_CACERT": "/no/such"}, "No such file"),
        ("etcd://localhost/a", {"ETCDCTL_CACERT": __file__}, "no PEM file"),
    ],
)
def test_bad_settings_are_refused(url, variables, cause):
    with pytest.raises(StoreError, match=cause) as raised:
        EtcdSettings.parse(url, variables)
    assert "hunter2" not in str(raised.value)
