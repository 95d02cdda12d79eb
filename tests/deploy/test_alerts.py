"""The alert rules and the metrics, as Prometheus' own tool judges them."""

import re
import shutil
import subprocess
import urllib.request

import pytest

from tests.support import ROOT
from tests.support.cluster import in_namespace, wait_until
from tests.support.commands import needs_hosts, run
from tests.support.hosts import SWITCH_ADDRESS, Hosts

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


@pytest.mark.parametrize(
    ("verb", "file"),
    [("check", "deploy/prometheus/alerts.yaml"), ("test", "tests/deploy/alerts.test.yaml")],
)
def test_the_rules_are_valid_and_fire_when_they_should(verb, file):
    finished = run("promtool", verb, "rules", ROOT / file)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_the_metrics_follow_the_conventions(cluster):
    coordinator = cluster.own_coordinator("--http", "127.0.0.1:0")
    cluster.team(1).run(lambda group: group.close())
    cluster.team(2).run(lambda group: group.barrier())
    status, metrics = coordinator.get("/metrics")
    finished = run("promtool", "check", "metrics", input=metrics)
    assert (status, finished.returncode) == (200, 0), finished.stdout + finished.stderr


@pytest.mark.manual
@needs_hosts
def test_prometheus_scrapes_another_host_as_the_manual_sets_it_up(cluster, tmp_path):
    def has_scraped(_):
        try:
            with urllib.request.urlopen(
                "http://127.0.0.1:9090/api/v1/query?query=ringfold_jobs"
            ) as reply:
                return b'"value"' in reply.read()
        except OSError:
            return False

    settings = re.search(
        r"```yaml\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL
    )[1]
    settings = settings.replace("/etc/prometheus", str(tmp_path)).replace(
        "coordinator.example", SWITCH_ADDRESS
    )
    (tmp_path / "prometheus.yml").write_text("global: {scrape_interval: 1s}\n" + settings)
    (token := tmp_path / "ringfold-token").write_text("secret\n")
    with Hosts(1) as hosts:
        coordinator = hosts.start_coordinator(
            cluster, "--token-file", token, "--http", "0.0.0.0:7480"
        )
        for file in (
            ROOT / "deploy/prometheus/alerts.yaml",
            coordinator.state_dir / "self-signed.crt",
        ):
            shutil.copy(file, tmp_path)
        command = "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        with subprocess.Popen([*in_namespace(hosts.names[0]), *command], cwd=tmp_path) as server:
            try:
                client = cluster.worker({"no_proxy": "*"}, hosts.names[0])
                wait_until(lambda: client.run(has_scraped))
            finally:
                server.kill()
