import base64
import contextlib
import json
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfold import Topology, TopologyError
from ringfold_protos.topology.files import MAX_FILE_BYTES, Form, written
from tests.support.commands import ringfold

SLICE = Topology.from_slice("v4-32")
BYTES = SLICE.serialized()
SHAPE, NESTED = SLICE.mesh_shape.tolist(), SLICE.device_coordinates.tolist()
FLAT = SLICE.device_coordinates.ravel().tolist()

TEXTS = {
    **{form.value: written(BYTES, form).decode() for form in Form if form is not Form.BINARY},
    "a number a line": "# Ours\n"
    + "".join(f"mesh_shape: {n}\n" for n in SHAPE)
    + "num_tasks: 4\nnum_tpu_devices_per_task: 4\n"
    + "".join(f"device_coordinates: {n}\n" for n in FLAT),
    "nested JSON": json.dumps({"mesh_shape": SHAPE, "device_coordinates": NESTED}, indent=1),
    "camel-case JSON": json.dumps(
        {"meshShape": SHAPE, "numTasks": 4, "numTpuDevicesPerTask": 4, "deviceCoordinates": FLAT}
    ),
    "wrapped base64": base64.encodebytes(BYTES).decode(),
    "spaced hex": BYTES.hex(" ").upper(),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("topologies") / "no-extension"

    def load(content):
        file.write_bytes(content)
        return Topology.load(file)

    return load


@pytest.mark.parametrize("form", TEXTS)
def test_each_form_loads_however_it_was_saved(load, form):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        for newline in ("\n", "\r\n"):
            assert load(TEXTS[form].replace("\n", newline).encode(encoding)) == SLICE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "empty"),
        (BYTES[:-3], "cut off"),
        (BYTES.hex()[:-1].encode(), "odd number"),
        (b'{"mesh_shape": [1, 1, 1],}', "line 1, column"),
        (b'{"mesh_shape": [1, 1, 1]}', "no list named device_coordinates"),
        (b'{"mesh_shape": [1, 1, 2], "device_coordinates": [[[0, 0, 0.5]]]}', "0.5"),
        (b"mesh_shape: 1\nnum_task: 2", "line 2"),
        (b"Dear reader, ...", "it starts with 'Dear"),
        (b"[" * 100_000, "nested too deeply"),
        (bytes(MAX_FILE_BYTES + 1), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(load, content, cause):
    with pytest.raises(TopologyError, match=cause):
        load(content)


@settings(max_examples=1000)
@given(
    st.sampled_from([BYTES, *(text.encode() for text in TEXTS.values())]),
    st.integers(0, 300),
    st.integers(0, 8),
    st.binary(max_size=4)
    | st.sampled_from([b"-", b"9" * 30, b"[", b"null", b"1e999", b"true", b'"']),
)
def test_a_damaged_file_gives_a_valid_topology_or_a_topology_error(load, content, at, cut, junk):
    with contextlib.suppress(TopologyError):
        topology = load(content[:at] + junk + content[at + cut :])
        assert Topology(topology.mesh_shape, topology.device_coordinates) == topology


def test_convert_goes_by_extension_and_back(tmp_path):
    assert ringfold("topology", "convert", "v4-32", "-o", tmp_path / "a.json").returncode == 0
    assert json.loads((tmp_path / "a.json").read_text())["num_tasks"] == 4
    assert ringfold("topology", "convert", tmp_path / "a.json", "--to=hex").stdout == TEXTS["hex"]


def test_plot_draws_every_device_and_every_hop():
    svg = ElementTree.fromstring(ringfold("topology", "plot", "v4-32", "--subchunks=2").stdout)
    assert len(svg.findall("*[@class='device held']")) == 16
    assert [len(ring) for ring in svg.findall("*[@class='ring']")] == [16, 16]
