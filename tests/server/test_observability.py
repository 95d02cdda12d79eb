"""Status, doctor, metrics, the page and traces, on a job that is stuck and has hostile names."""

import base64
import http.client
import json
import os
import re
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ringfold import AttachError, MismatchError, Rings, Topology
from tests.faults.calls import assert_all, await_state
from tests.support.cluster import wait_until
from tests.support.commands import ringfold

TOKEN = "secret"
HOSTILE = '<img src=x onerror="document.title=1">[red]\x1b[2J\n'
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")


@pytest.fixture(scope="module")
def coordinator(lasting_cluster):
    return lasting_cluster.own_coordinator("--http", "127.0.0.1:0", env={"RINGFOLD_TOKEN": TOKEN})


@pytest.fixture(scope="module")
def site(coordinator):
    return coordinator.process.stdout.readline().split("/")[2]


@pytest.fixture(scope="module")
def stuck(lasting_cluster, coordinator):
    names, rings = ["w0", "w1", HOSTILE, "w3"], Rings(Topology.from_slice("v4-8"))
    options = {"min_workers": 1, "rings": rings, "timeout": 600}
    team = lasting_cluster.team(4, lambda rank: {"name": names[rank]}, **options)
    team.pop().kill()
    team.run(lambda group: group.all_reduce(1))
    team[:2].start(lambda group: group.barrier_async(name="step").result())
    wait_until(lambda: states(await_state(lasting_cluster, team, "stuck")).count("waiting") == 2)
    return team


def states(job):
    return [worker.state for worker in job.workers]


def command(coordinator, *arguments):
    return ringfold(*arguments, "--coordinator", coordinator.address, env={"RINGFOLD_TOKEN": TOKEN})


def get(site, path, authorization=f"Bearer {TOKEN}"):
    connection = http.client.HTTPConnection(site, timeout=10)
    connection.request("GET", path, headers={"Authorization": authorization})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_status_names_the_call_and_who_is_missing(coordinator, stuck):
    first, *rest = command(coordinator, "status").stdout.splitlines()
    assert "call 2 (barrier 'step') has waited" in first and first.endswith(f"for {SHOWN}")
    assert "epoch 2: w3 died" in rest[-1] and "\x1b" not in "".join(rest) + coordinator.log
    (job,) = json.loads(command(coordinator, "status", "--json", "--job", stuck.job).stdout)["jobs"]
    found = [(worker["rank"], worker["state"]) for worker in job["workers"]]
    assert found == [(0, "waiting"), (1, "waiting"), (2, "late"), (None, "gone")]


@pytest.mark.slow
def test_doctor_checks_the_install_the_coordinator_and_the_links(coordinator, stuck):
    finished = command(coordinator, "doctor")
    assert finished.returncode == 0 and "reached 3 of 3 workers" in finished.stdout
    assert re.search("ok +kernels +direct", finished.stdout)
    finished = ringfold("doctor", "--coordinator", coordinator.address)
    assert finished.returncode == 1 and "Set RINGFOLD_TOKEN" in finished.stdout


def test_the_token_guards_every_page_but_health(site):
    assert [get(site, path, "Bearer no")[0] for path in ("/", "/metrics", "/healthz")] == [
        401,
        401,
        200,
    ]
    assert get(site, "/", f"Basic {base64.b64encode(f'any:{TOKEN}'.encode()).decode()}")[0] == 200


def test_metrics(site, stuck):
    def samples():
        families = text_string_to_metric_families(get(site, "/metrics")[1])
        return {(s.name, s.labels.get("worker")): s.value for f in families for s in f.samples}

    found = samples()
    assert (found["ringfold_epoch", None], found["ringfold_evictions_total", None]) == (2, 1)
    wait_until(lambda: samples()["ringfold_calls_total", SHOWN] == 1)
    wait_until(lambda: samples()["ringfold_sent_bytes_total", "w0"] > 0)
    wait_until(lambda: samples()["ringfold_waiting_seconds_total", "w0"] > 0.5)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_is_live_self_contained_and_keeps_names_as_text(lasting_cluster, site, stuck):
    from playwright.sync_api import expect, sync_playwright

    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(http_credentials={"username": "any", "password": TOKEN})
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(f"http://{site}/")
        expect(page.locator("tr", has=page.locator(".late"))).to_contain_text(SHOWN)
        assert [page.locator(each).count() for each in (".device", ".ring path", "img")] == [
            4,
            3,
            0,
        ]
        lasting_cluster.team(1, job="newcomer")
        expect(page.locator("h2", has_text="newcomer")).to_be_visible()
        assert (page.title(), errors, set(requests)) == ("Ringfold", [], {f"http://{site}/"})


def test_a_trace_is_whole_even_after_a_kill(cluster, tmp_path):
    team = cluster.team(
        2, lambda rank: {"name": f"../w{rank}"}, env={"RINGFOLD_TRACE": str(tmp_path)}
    )
    team.run(lambda group: group.all_reduce_async(1.0, name='"loss"').result())
    assert_all(team.attempt(lambda g: g.barrier(name=str(g.rank))), MismatchError)
    team.run(lambda group: group.recv(0, 0) if group.rank else group.send(1, 1))
    team[0].kill()
    traces = [json.loads(file.read_text()) for file in sorted(tmp_path.iterdir())]
    calls = [event for event in traces[0] if event["ph"] == "X"]
    assert [e["name"] for e in calls] == [
        "attach",
        "all_reduce '\"loss\"'",
        "barrier '0'",
        "message",
    ]
    assert calls[1]["args"]["bytes"] == 8 and "disagree" in calls[2]["args"]["error"]
    assert len(traces) == 2 and calls[1]["ts"] + calls[1]["dur"] <= calls[2]["ts"]


def test_a_trace_folder_that_cannot_be_made_is_named(cluster):
    worker = cluster.attach(workers=1, env={"RINGFOLD_TRACE": f"{os.devnull}/traces"})
    assert_all([worker.outcome()], AttachError, "RINGFOLD_TRACE")
