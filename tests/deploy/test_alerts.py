"""The alert rules and the metrics, as Prometheus' own tool judges them."""

import shutil

import pytest

from tests.support import ROOT
from tests.support.commands import run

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
