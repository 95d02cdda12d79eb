"""Status, doctor, metrics, the page and traces, on troubled jobs that have hostile names."""

import base64
import json
import os
import re
import shutil
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ringfold import AttachError, Elastic, MismatchError, Rings, Topology
from tests.faults.calls import assert_all, await_state
from tests.support import ROOT
from tests.support.cluster import wait_until
from tests.support.commands import ringfold

TOKEN = "secret"
HOSTILE = '<img src=x onerror="document.title=1">[red]\x1b[2J\n'
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")

OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@pytest.fixture(scope="module")
def coordinator(lasting_cluster):
    return lasting_cluster.own_coordinator("--http", "127.0.0.1:0", env={"RINGFOLD_TOKEN": TOKEN})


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


@pytest.fixture(scope="module")
def lagging(lasting_cluster, coordinator):
    def train(group):
        with Elastic(0, group=group) as elastic:
            for _ in elastic.shares(10**6, 3):
                time.sleep(0.3 if group.rank == 1 else 0.01)
                elastic.mean(1.0)

    names = ["w0", HOSTILE, "w2"]
    team = lasting_cluster.team(3, lambda rank: {"name": names[rank]}, min_workers=1).start(train)
    wait_until(lambda: coordinator.jobs(team.job)[0].straggler)
    return team


@pytest.fixture(scope="module")
def failed(lasting_cluster, coordinator):
    team = lasting_cluster.team(2, lambda rank: {"name": ["w0", HOSTILE][rank]})
    team.pop().kill()
    team.attempt(lambda group: group.barrier())
    wait_until(lambda: not coordinator.jobs(team.job))
    return coordinator.history(team.job)[0]


def states(job):
    return [worker.state for worker in job.workers]


def command(coordinator, *arguments):
    return ringfold(*arguments, "--coordinator", coordinator.address, env={"RINGFOLD_TOKEN": TOKEN})


def samples(coordinator, job):
    families = text_string_to_metric_families(coordinator.get("/metrics")[1])
    of_job = (s for f in families for s in f.samples if s.labels.get("job_name") == job)
    return {(s.name, s.labels.get("worker") or s.labels.get("outcome")): s.value for s in of_job}


def test_status_names_the_call_and_who_is_missing(coordinator, stuck):
    first, *rest = command(coordinator, "status", "--job", stuck.job).stdout.splitlines()
    assert "call 2 (barrier 'step') has waited" in first and first.endswith(f"for {SHOWN}")
    assert "epoch 2: w3 died" in rest[-1] and "\x1b" not in "".join(rest) + coordinator.log
    (job,) = json.loads(command(coordinator, "status", "--json", "--job", stuck.job).stdout)["jobs"]
    found = [(worker["rank"], worker["state"]) for worker in job["workers"]]
    assert found == [(0, "waiting"), (1, "waiting"), (2, "late"), (None, "gone")]


@pytest.mark.slow
def test_doctor_checks_the_install_the_coordinator_and_the_links(coordinator, stuck):
    finished = command(coordinator, "doctor")
    assert finished.returncode == 0 and re.search(r"reached (\d) of \1 workers", finished.stdout)
    assert re.search("ok +kernels +direct", finished.stdout)
    assert re.search("ok +encryption +links between hosts are encrypted", finished.stdout)
    finished = ringfold(
        "doctor", "--coordinator", coordinator.address, env={"RINGFOLD_ENCRYPT": "0"}
    )
    assert re.search("note +encryption .*in the clear", finished.stdout)
    assert finished.returncode == 1 and "Set RINGFOLD_TOKEN" in finished.stdout


def test_status_names_the_straggler_and_by_how_much(coordinator, lagging):
    text = command(coordinator, "status", "--job", lagging.job).stdout
    assert re.search(rf"straggler: the others wait for {re.escape(SHOWN)} at .* ms a step", text)
    assert samples(coordinator, lagging.job)["ringfold_straggler_seconds", SHOWN] > 0
    assert samples(coordinator, lagging.job)["ringfold_steps_total", "w0"] > 0


def test_a_browser_gives_the_token_as_a_password(coordinator):
    def status(password):
        credentials = base64.b64encode(f"any:{password}".encode()).decode()
        return coordinator.get("/", authorization=f"Basic {credentials}")[0]

    assert (status(TOKEN), status("no")) == (200, 401)


def test_metrics(coordinator, stuck, failed):
    found = samples(coordinator, stuck.job)
    assert (found["ringfold_epoch", None], found["ringfold_evictions_total", None]) == (2, 1)
    assert found["ringfold_stalled_seconds", None] >= 1
    assert 'ringfold_links{encryption="on one host"' in coordinator.get("/metrics")[1]
    wait_until(lambda: samples(coordinator, stuck.job)["ringfold_calls_total", SHOWN] == 1)
    wait_until(lambda: samples(coordinator, stuck.job)["ringfold_sent_bytes_total", "w0"] > 0)
    wait_until(
        lambda: samples(coordinator, stuck.job)["ringfold_waiting_seconds_total", "w0"] > 0.5
    )
    ends = {("ringfold_run_end_timestamp_seconds", "failed"): failed.ended_at}
    assert samples(coordinator, failed.job) == ends


def test_the_alert_rules_use_only_metrics_and_labels_that_exist(
    coordinator, stuck, lagging, failed
):
    rules = (ROOT / "deploy/prometheus/alerts.yaml").read_text()
    metrics = coordinator.get("/metrics")[1]
    for name in re.findall(r"ringfold_\w+", rules):
        assert f"# TYPE {name} " in metrics
    for label in set(re.findall(r"\$labels\.(\w+)", rules)) - {"file"}:
        assert f'{label}="' in metrics


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_is_live_self_contained_and_keeps_names_as_text(
    lasting_cluster, coordinator, stuck, lagging, failed
):
    from playwright.sync_api import expect, sync_playwright

    url = coordinator.url
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(url)

        section = page.locator("section", has=page.locator("h2 .stuck"), has_text="barrier 'step'")
        expect(section.locator("tr", has=page.locator(".late"))).to_contain_text(SHOWN)
        expect(section.locator("li").first).to_contain_text(re.compile(r"\d:\d\d .*w3 died"))
        assert [section.locator(each).count() for each in (".device", ".ring path")] == [4, 3]
        straggler = page.locator("p", has=page.locator(".straggler"), has_text="a step")
        expect(straggler).to_contain_text(f"the others wait for {SHOWN}", timeout=30_000)
        past = page.locator("#history tr", has=page.locator(".failed"))
        expect(past).to_contain_text(f"{SHOWN} died, so the run has ended")

        newcomer = lasting_cluster.team(1, job="newcomer")
        expect(page.locator("h2", has_text="newcomer")).to_be_visible()
        newcomer.run(lambda group: group.close())
        expect(page.locator("#history tr", has_text="newcomer")).to_contain_text("finished")
        assert page.locator("img").count() == 0
        assert (page.title(), errors, set(requests)) == ("Ringfold", [], {url})


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_fits_a_phone_and_says_why_it_is_stale(cluster, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    (token := tmp_path / "token").write_text("old")
    coordinator = cluster.own_coordinator("--token-file", token, "--http", "127.0.0.1:0")
    coordinator.token = "old"
    live = cluster.team(2, job="still-running")
    for number in range(5):
        cluster.team(1, job=f"fine-tuning-{number}").run(lambda group: group.close())
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(
            http_credentials={"username": "any", "password": "old"},
            viewport={"width": 390, "height": 600},
        )
        page.goto(f"http://{coordinator.site}/")
        expect(page.locator("#history tbody tr")).to_have_count(5)
        run = coordinator.jobs(live.job)[0].run_id[:8]
        expect(page.locator("h2", has_text=live.job)).to_contain_text(
            f"run {run}, links on one host"
        )
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.locator("#history td").first.bounding_box()["height"] < 30  # It is one line.

        page.locator("#history td").last.scroll_into_view_if_needed()
        token.write_text("new")
        notice = page.locator("#connection")
        expect(notice).to_contain_text(re.compile(r"token was refused.* \d+ s old"), timeout=30_000)
        assert page.evaluate("scrollY") > 0
        expect(notice).to_be_in_viewport()
        coordinator.kill()
        expect(notice).to_contain_text("does not answer", timeout=30_000)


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
