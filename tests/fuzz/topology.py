"""Topology files. Any content gives a valid topology or a TopologyError."""

import os
import sys
from pathlib import Path

from ringfold import Topology, TopologyError
from ringfold_protos.topology.files import Form, written
from tests.fuzz.atheris_main import run

FILE = Path(f"/proc/self/fd/{os.memfd_create('topology')}")
NESTED_JSON = b'{"mesh_shape": [2, 1, 1], "device_coordinates": [[[0, 0, 0]], [[1, 0, 0]]]}'
PASTES = [
    rb'{a = ["\08\01"], topology = "\0A\03\01\01\02\10\01\18\01\22\03\00\00\01"}',
    rb'attr { key: "topology" value { s: "\n\003\001\001\002\020\001\030\001\"\003\0\0\1" } }',
    rb"""(b'\n\x03\x01\x01\x02\x10\x01' b'\x18\x01"\x03\x00\x00\x01')""",
    b"[MegaScalePjRtDevice(wrapped=TpuDevice(id=0, process_index=0, coords=(0,0,0), "
    b"core_on_chip=0), slice_id=0)]",
    b"TPU_0(process=0,(0,0,0,0))\nTPU_1(process=1,(1,0,0,0))",
]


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
    seeds = [*forms, *PASTES, NESTED_JSON, NESTED_JSON.decode().encode("utf-16")]
    for index, content in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(content)


plant_seeds(Path(sys.argv[-1]))
run(fuzz, "ringfold_protos", "google.protobuf.text_format")
