"""Topology files. Any content gives a valid topology or a TopologyError."""

import os
import sys
from pathlib import Path

from ringfold import Topology, TopologyError
from ringfold_protos.topology.files import Form, written
from tests.fuzz.atheris_main import run

FILE = Path(f"/proc/self/fd/{os.memfd_create('topology')}")
NESTED_JSON = b'{"mesh_shape": [2, 1, 1], "device_coordinates": [[[0, 0, 0]], [[1, 0, 0]]]}'


def fuzz(content):
    FILE.write_bytes(content)
    try:
        topology = Topology.load(FILE)
    except TopologyError:
        return
    assert Topology(topology.mesh_shape, topology.device_coordinates) == topology
    assert Topology.parse(topology.serialized()) == topology
    assert topology.locate(topology.device_coordinates[0][0]) == (0, 0)


def plant_seeds(corpus):
    forms = [written(Topology.from_slice("v4-8").serialized(), form) for form in Form]
    for index, content in enumerate([*forms, NESTED_JSON, NESTED_JSON.decode().encode("utf-16")]):
        (corpus / f"seed-{index}").write_bytes(content)


plant_seeds(Path(sys.argv[-1]))
run(fuzz, "ringfold_protos", "google.protobuf.text_format")
