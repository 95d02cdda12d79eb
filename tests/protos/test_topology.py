from types import SimpleNamespace

import numpy as np
import pytest

from ringfold import Topology, TopologyError
from tests.support import tensorflow_cases

CASES = {case["name"]: case for case in tensorflow_cases("topologies")}
SOUND = [name for name, case in CASES.items() if case["kind"] != "malformed"]
REFUSALS = {
    "empty-bytes": "empty",
    "garbage": "cannot be decoded",
    "truncated-mid-field": "cut off",
    "truncated-after-mesh-shape": "no tasks",
    "truncated-before-coordinates": "has 0 numbers",
    "no-mesh-shape": "rank",
    "rank5": "rank",
    "zero-dimension": "positive",
    "negative-dimension": "positive",
    "negative-num-tasks": "no tasks",
    "negative-devices-per-task": "no devices",
    "too-few-coordinates": "has 7 numbers",
    "too-many-coordinates": "has 9 numbers",
    "negative-coordinate": "negative",
    "coordinate-outside-mesh": "outside",
    "zero-tasks": "no tasks",
    "zero-devices-per-task": "no devices",
    "duplicate-coordinates": "used twice",
    "num-tasks-wrong-wire-type": "no tasks",
}


def bytes_of(name):
    return bytes.fromhex(CASES[name]["serialized_hex"])


@pytest.mark.parametrize("name", SOUND)
def test_parsing_gives_the_values_and_keeps_the_bytes(name):
    case, topology = CASES[name], Topology.parse(bytes_of(name))
    assert topology.mesh_shape.tolist() == case["mesh_shape"]
    assert topology.device_coordinates.tolist() == case["device_coordinates"]
    assert topology.num_tasks == case["num_tasks"]
    assert topology.devices_per_task == case["num_tpu_devices_per_task"]
    assert topology.missing_devices.tolist() == (case["missing_devices"] or [])
    assert topology.serialized() == bytes_of(name)


@pytest.mark.parametrize("name", SOUND)
def test_built_from_arrays_it_has_tensorflows_bytes(name):
    case = CASES[name]
    built = Topology(case["mesh_shape"], case["device_coordinates"])
    assert len({built, Topology.parse(bytes_of(name)), Topology.parse(built.serialized())}) == 1
    if case["kind"] != "noncanonical" and "tpu_hardware_feature" not in case:
        assert built.serialized() == bytes_of(name)


@pytest.mark.parametrize("name", sorted(CASES.keys() - SOUND))
def test_malformed_bytes_are_refused_by_name(name):
    with pytest.raises(TopologyError, match=REFUSALS[name]):
        Topology.parse(bytes_of(name))


@pytest.mark.parametrize(
    ("mesh_shape", "coordinates", "cause"),
    [
        ([1, 1, 2], [[[0, 0, 0.5]]], "fractional"),
        ([1, 1, 2], [[[0, 0, np.nan]]], "fractional"),
        ([1, 1, 2], [[[0, 0, 2**32]]], "outside"),
        ([1, 1, 2], [[[0, 0, 0, 0]]], "rank"),
        ([1, 1, 2], [[[0, 0, 0]], []], "ragged"),
        ([1, 1, 2], [[["0", "0", "0"]]], "integers"),
        ([1, 1, 2], [], "no tasks"),
        ([1, 1, 2], [[]], "no devices"),
        ([2**30] * 4, [[[0, 0, 0, 0]]], "limit"),
    ],
)
def test_malformed_arrays_are_refused_by_name(mesh_shape, coordinates, cause):
    with pytest.raises(ValueError, match=cause):
        Topology(mesh_shape, coordinates)


@pytest.mark.parametrize("name", ["v2-8/v3-8", "v3-32", "v4-8", "v4-128", "v5e-16"])
def test_named_slices_have_the_known_layouts(name):
    for alias in name.split("/"):
        assert Topology.from_slice(alias).serialized() == bytes_of(name)


@pytest.mark.parametrize(
    ("name", "mesh_shape", "tasks"),
    [
        ("v2-512", [16, 16, 1, 2], 64),
        ("v4-32", [2, 2, 4, 1], 4),
        ("v4-512", [4, 8, 8, 1], 64),
        ("v5p-1536", [8, 8, 12, 1], 192),
        ("v5e-1", [1, 1, 1, 1], 1),
        ("v5litepod-8", [2, 4, 1, 1], 1),
        ("V6E-256", [16, 16, 1, 1], 64),
        ("tpu7x-2", [1, 1, 1, 2], 1),
        ("tpu7x-8", [2, 2, 1, 2], 1),
        ("tpu7x-128", [4, 4, 4, 2], 16),
        ("tpu7x-18432", [16, 24, 24, 2], 2304),
        ("tpu7-512", [4, 8, 8, 2], 64),
        ("v4-4x4x16", [4, 4, 16, 1], 64),
    ],
)
def test_slices_fill_their_mesh(name, mesh_shape, tasks):
    topology = Topology.from_slice(name)
    assert (topology.mesh_shape.tolist(), topology.num_tasks) == (mesh_shape, tasks)
    assert len(topology.missing_devices) == 0


@pytest.mark.parametrize(
    "names",
    [
        ("v5p-32", "v5p-2x2x4", "v5p:2x2x4", "TPU v5p-32", "tpu-v5p-2\u00d72\u00d74"),
        ("v5e-16", "v5e-4x4", "v5litepod-4x4", "v5e:4x4x1", "tpuv5e:4x4"),
        ("v6e-8", "v6e-2x4"),
        ("v3-32", "v3-4x4"),
        ("tpu7x-128", "tpu7x-4x4x4", "TPU7x:4x4x4", "v7x-128"),
    ],
)
def test_a_slice_is_the_same_by_size_and_by_shape(names):
    assert len(set(map(Topology.from_slice, names))) == 1


@pytest.mark.parametrize(
    "name",
    [
        *("v4-12", "v4-0", "v4-999936", "v9-8", "v5-8", "v5e-512", "tpu7x-18560", "tpu", ""),
        *("v4-2x2", "v4-3x4x4", "v4-0x4x4", "v4-4x4x4x4", "v4-16x16x20", "v5e-4x4x4", "v5e-3x3"),
        pytest.param("v4-" + "9" * 5000, id="endless"),
    ],
)
def test_unknown_slices_are_refused(name):
    with pytest.raises(TopologyError, match="slice"):
        Topology.from_slice(name)


def test_coordinates_lead_back_to_task_and_ordinal():
    topology = Topology.from_slice("v3-32")
    for task, ordinal in np.ndindex(4, 8):
        assert topology.locate(topology.device_coordinates[task, ordinal]) == (task, ordinal)
    for nowhere in ([1, 1, 0, 0], [-1, 0, 0, 0], [2, 0, 0, 0], [0, 0]):
        with pytest.raises(TopologyError, match="no device"):
            Topology.parse(bytes_of("v4-8-missing-chip")).locate(nowhere)


def test_it_cannot_be_changed_through_its_arrays():
    coordinates = np.zeros((1, 1, 3), np.int32)
    topology = Topology([1, 1, 2], coordinates)
    coordinates[0, 0, 2] = 1
    assert topology.device_coordinates.tolist() == [[[0, 0, 0]]]
    with pytest.raises(ValueError, match="read-only"):
        topology.mesh_shape[0] = 2


def test_a_binary_file_loads(tmp_path):
    (tmp_path / "slice").write_bytes(bytes_of("v4-128"))
    assert Topology.load(tmp_path / "slice").serialized() == bytes_of("v4-128")
    with pytest.raises(TopologyError, match=r"absent.*No such file"):
        Topology.load(tmp_path / "absent")


def test_jax_devices_give_their_coordinates_where_they_have_any():
    def chip(process, x):
        place = {"coords": [x, 2 + process, 0], "core_on_chip": 0}
        return SimpleNamespace(id=2 * process + x, process_index=process, platform="tpu", **place)

    topology = Topology.from_jax([chip(1, 1), chip(0, 0), chip(1, 0), chip(0, 1)])
    places = [[[0, 0, 0, 0], [1, 0, 0, 0]], [[0, 1, 0, 0], [1, 1, 0, 0]]]
    assert topology == Topology([2, 2, 1, 1], places)
    with pytest.raises(TopologyError, match="as many devices"):
        Topology.from_jax([chip(0, 0), chip(0, 1), chip(1, 0)])


def test_cpu_devices_become_the_cores_of_one_task(cluster):
    worker = cluster.worker(env={"XLA_FLAGS": "--xla_force_host_platform_device_count=3"})
    assert worker.run(lambda _: Topology.from_jax().mesh_shape.tolist()) == [1, 1, 1, 3]
