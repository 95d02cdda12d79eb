import importlib.metadata
import json
import socket

import pytest

from ringfold import Topology
from ringfold_protos.protocol.messages import PROTOCOL
from tests.support import slow
from tests.support.commands import assert_one_line_refusal, ringfold


def test_topology_show_gives_the_mesh_and_the_tour(tmp_path):
    topology = Topology.from_slice("v5e-16")
    (tmp_path / "slice.pb").write_bytes(topology.serialized())
    shown = json.loads(ringfold("topology", "show", tmp_path / "slice.pb", "--json").stdout)
    assert shown["mesh_shape"] == [4, 4, 1, 1]
    assert shown["device_coordinates"] == topology.device_coordinates.tolist()
    assert shown["task_order"] in ([0, 1, 3, 2], [0, 2, 3, 1])
    assert "4 x 4 x 1 x 1" in ringfold("topology", "show", "v5e-16").stdout


@pytest.mark.parametrize("collective", ["all_reduce", *map(slow, ("reduce_scatter", "all_to_all"))])
def test_bench_checks_and_times_each_size(collective):
    options = ["--collective", collective, "--min-bytes", "3K", "--max-bytes", "48K", "--json"]
    rows = json.loads(ringfold("bench", "-n", 3, *options).stdout)
    assert [(row["size"], row["wrong"]) for row in rows] == [(3072, 0), (12288, 0), (49152, 0)]
    for row in rows:
        assert row["algbw_gbps"] == pytest.approx(row["size"] / row["time_us"] / 1000)
        factor = 4 / 3 if collective == "all_reduce" else 2 / 3
        assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * factor)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "command"),
        ("launch", "launch"),
        ("coordinator --lisen x", "--lisen"),
        ("coordinator --listen host:port", "not an address"),
        ("coordinator --dead-after nan", "seconds"),
        ("coordinator --topology v4-7", "no TPU slice v4-7"),
        ("coordinator --listen 127.0.0.1:0 --state-dir /dev/null/state", "cannot write"),
        ("topology show absent.pb", "No such file"),
        ("topology show /", "directory"),
        ("topology show /dev/zero", "limit"),
        ("run -n 0 true", "-n"),
        ("run -n 2", "SCRIPT_OR_COMMAND"),
        ("run -n 2 absent.py", "no script"),
        ("run -n 2 no-such-command", "no-such-command"),
        ("run -n 2 --min-workers 3 true", "--min-workers"),
        ("run -n 2 --coordinator [::1 true", "not an address"),
        ("bench", "no coordinator"),
        ("bench -n 2 --max-bytes lots", "not a size"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause):
    assert_one_line_refusal(ringfold(*arguments.split()), cause)


def test_a_port_that_is_taken_or_unanswered_gets_one_line(cluster, tmp_path):
    taken = ringfold(
        "coordinator", "--listen", cluster.coordinator.address, "--state-dir", tmp_path
    )
    assert_one_line_refusal(taken, "already in use")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        env = {"RINGFOLD_COORDINATOR": address, "RINGFOLD_TIMEOUT": "0.1"}
        assert_one_line_refusal(ringfold("run", "-n", 2, "true", env=env), address)


def test_version():
    expected = f"ringfold {importlib.metadata.version('ringfold')} (protocol {PROTOCOL})\n"
    assert ringfold("--version").stdout == expected
