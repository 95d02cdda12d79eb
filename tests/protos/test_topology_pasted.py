"""Topologies as people paste them: escaped bytes, and the list that `jax.devices()` prints."""

import contextlib
import json
import pprint
import textwrap

import numpy as np
import pytest
from google.protobuf.text_encoding import CEscape
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfold import Topology, TopologyError
from ringfold_protos.topology.files import MAX_FILE_BYTES, Form, written
from tests.support.commands import ringfold

# Its coordinates take 32 bytes, and that length is written as a space.
SLICE = Topology.from_slice("v3-8")
BYTES = SLICE.serialized()
POD = Topology.from_slice("v4-32")

REPR = "TpuDevice(id={0}, process_index={1}, coords=({2},{3},{4}), core_on_chip={5})"
STR = "TPU_{0}(process={1},({2},{3},{4},{5}))"
MULTISLICE = f"MegaScalePjRtDevice(wrapped={REPR}, slice_id=0)"


def mlir(data):
    def spelled(byte):
        return chr(byte) if 32 <= byte < 127 and byte != ord('"') else f"\\{byte:02X}"

    return '"' + "".join(map(spelled, data.replace(b"\\", b"\\\\"))) + '"'


def pbtxt(data):
    return f'"{CEscape(data, as_utf8=False)}"'


def op(data):
    return (
        '%1 = "tf_device.cluster_func"(%0) {input_sharding_configuration = ["\\08\\01\\1A\\01\\01"]'
        f", topology = {mlir(data)}, use_tpu = true}} : (tensor<f32>) -> tensor<f32>\n"
    )


def node(data):
    return (
        '# The graph\'s metadata.\nnode {\n  name: "mesh_shape"\n  op: "TPUReplicateMetadata"\n'
        '  attr {\n    key: "_XlaSharding"\n    value {\n      s: "\\010\\001"\n    }\n  }\n'
        f'  attr {{\n    key: "topology"\n    value {{\n      s: {pbtxt(data)}\n    }}\n  }}\n}}\n'
    )


def devices(topology, spelling=REPR):
    return [
        spelling.format(task * topology.devices_per_task + ordinal, task, *place)
        for task, places in enumerate(topology.device_coordinates.tolist())
        for ordinal, place in enumerate(places)
    ]


def printed(entries):
    return f"[{', '.join(entries)}]"


def wrapped(text, width):
    return "\n".join(text[start : start + width] for start in range(0, len(text), width))


DEVICES = devices(SLICE)
PASTES = {
    "MLIR": mlir(BYTES),
    "MLIR without quotes": mlir(BYTES)[1:-1] + "\n",
    "MLIR attributes": f"{{num_replicas = 8 : i64, topology = {mlir(BYTES)}}}",
    "MLIR module": f"module {{\n{op(b'')}{op(BYTES)}{op(BYTES)}}}\n",
    "pbtxt": pbtxt(BYTES),
    "pbtxt value": f"s: {pbtxt(BYTES)}",
    "pbtxt graph": node(BYTES),
    "repr": repr(BYTES),
    "repr without quotes": repr(BYTES)[2:-1],
    "repr at a prompt": f">>> topology.serialized()\n{BYTES!r}\n>>> ",
    "repr in pieces": pprint.pformat(BYTES, width=40),
    "repr in a call": f"Topology(serialized={BYTES!r})",
    "repr in a dict": repr({"sharding": b"\x08\x01", "topology": BYTES}),
    "repr with a continuation": f"{repr(BYTES)[:8]}\\\n{repr(BYTES)[8:]}",
    "tensor": f"tf.Tensor({BYTES!r}, shape=(), dtype=string)",
    "wrapped at its space": textwrap.fill(mlir(BYTES), 20, break_long_words=False),
    "wrapped and indented": textwrap.indent(wrapped(mlir(BYTES), 50), "    "),
    "from a web page": f"topology = \u201c{mlir(BYTES)[1:-1]}\u201d".replace(" ", "\xa0"),
    "devices": printed(DEVICES),
    "devices in a notebook": "Out[2]: [" + ",\n ".join(DEVICES) + "]\n\nIn [3]: ",
    "devices in colour": f"\x1b[0;31mOut[2]: \x1b[0m{printed(DEVICES)}",
    "devices in a log": f"I0102 train.py:7] devices: {printed(DEVICES)} (8 in all)",
    "devices of a mesh": f"array([{printed(DEVICES[4:])},\n{printed(DEVICES[:4])}], dtype=object)",
    "devices of old JAX": printed(DEVICES).replace("process_index", "host_id"),
    "devices of one slice": printed(devices(SLICE, MULTISLICE)),
    "devices by line": "[" + "\n".join(devices(SLICE, STR)) + "]",
    "devices as strings": json.dumps(devices(SLICE, STR)),
}


@pytest.mark.parametrize("form", PASTES)
def test_a_paste_reads_the_same_however_it_was_saved(tmp_path, form):
    assert Topology.parse(PASTES[form]).serialized() == BYTES
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / "paste").write_bytes(PASTES[form].replace("\n", newline).encode(encoding))
            assert Topology.load(tmp_path / "paste") == SLICE


@pytest.mark.parametrize("text", [op(BYTES), pbtxt(BYTES), repr(BYTES), printed(DEVICES)])
def test_a_terminal_may_wrap_it_anywhere(text):
    for width in range(1, 130):
        assert Topology.parse(wrapped(text, width)) == SLICE


def test_no_line_break_hides_a_second_topology():
    for width in range(1, 200):
        with pytest.raises(TopologyError, match="several different"):
            Topology.parse(wrapped(op(BYTES) + op(POD.serialized()), width))


@pytest.mark.parametrize("escape", [mlir, pbtxt, repr, op, node])
@given(st.permutations(range(256)))
@settings(max_examples=10)
def test_every_byte_survives_beside_any_other(escape, cores):
    data = Topology([1, 1, 256], [[[0, 0, core] for core in cores]]).serialized()
    data += b"\x7a\x80\x02" + bytes(cores) + b"\x7a\x06\\0A\\08"  # These are unknown fields.
    assert Topology.parse(escape(data)).serialized() == data


@pytest.mark.parametrize("name", ["v2-32", "v4-32", "v5e-1", "v5p-128", "v6e-16", "tpu7x-16"])
@pytest.mark.parametrize("spelling", [REPR, STR, MULTISLICE], ids=["repr", "str", "multislice"])
def test_the_devices_of_each_generation_give_its_slice_in_any_order(name, spelling):
    topology = Topology.from_slice(name)
    entries = np.random.default_rng(0).permutation(devices(topology, spelling))
    assert Topology.parse(printed(entries)) == topology


def test_hosts_keep_the_numbers_that_they_were_printed_with():
    topology = Topology(POD.mesh_shape, POD.device_coordinates[[2, 0, 3, 1]])
    assert Topology.parse(printed(devices(topology))) == topology


LIST = devices(POD)
SECOND_SLICE = devices(POD, MULTISLICE.replace("slice_id=0", "slice_id=1"))
REFUSALS = [
    (mlir(BYTES)[:-1], "no closing quote"),
    (mlir(BYTES[:-4]), "cut off"),
    (mlir(BYTES).replace(" ", ""), "lost or gained a space"),
    (mlir(BYTES).replace("\\18", "\\1G"), r"damaged at \\1G"),
    (repr(BYTES).replace("\\x18", "\\q"), r"damaged at \\q"),
    (pbtxt(BYTES).replace("\\030", "\\430"), r"damaged at \\430"),
    (repr(BYTES).replace(" ", "é"), "damaged at é"),
    (json.dumps(mlir(BYTES)[1:-1]), "escaped twice"),
    (op(BYTES) + op(POD.serialized()), "several different topologies"),
    (f"{BYTES!r}, {POD.serialized()!r}", "several different topologies"),
    (op(b""), "attribute is empty"),
    (node(b""), "attribute is empty"),
    (BYTES.decode(), "control characters"),
    (repr(BYTES).encode(), "pass text as a string"),
    ("v4-8", "name of a slice"),
    (printed(LIST[:8])[:-1], "cut off at its start or end"),
    (printed(LIST)[1:], "cut off at its start or end"),
    (printed([*LIST[:8], "..."]), "cut off at its start or end"),
    ("\n".join(LIST[:8]) + "\nTpuD", "without brackets"),
    ("\n".join(LIST[:8]), "nothing shows that no device is cut off"),
    (f"{printed(LIST[:4])}\n{LIST[4]}", "cut off at the start or end"),
    (printed([*LIST[:4], "...", *LIST[12:]]), r"'\.\.\.' stands between"),
    (printed(LIST).replace("(1,1,3)", "(1,1)"), "damaged: 'TpuDevice.id=15"),
    (printed(LIST[4:8]), "process 0 is missing"),
    (printed(LIST[:4] + LIST[8:]), "process 1 is missing"),
    (printed(LIST[:2] + LIST[4:6]), "device 2 is missing"),
    (printed(LIST[:3]), "positions of their mesh empty"),
    (printed(LIST[:4]).replace(",0)", ",2)"), "positions of their mesh empty"),
    (printed(LIST[:7]), "as many devices"),
    (printed(LIST).replace("(1,1,3)", "(1,1,2)"), "used twice"),
    (printed(LIST) + printed(LIST[:4]), "listed twice"),
    (printed(devices(POD, MULTISLICE) + SECOND_SLICE), "several TPU slices"),
    ("[CudaDevice(id=0), CudaDevice(id=1)]", "do not print their process"),
    ("[CpuDevice(id=0)]", "do not print their process"),
]


@pytest.mark.parametrize(("text", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_what_is_wrong_is_named(text, cause):
    with pytest.raises(TopologyError, match=cause):
        Topology.parse(text)


def test_text_over_the_limit_is_refused():
    with pytest.raises(TopologyError, match="over the limit"):
        Topology.parse("0" * (MAX_FILE_BYTES + 1))


@pytest.mark.parametrize(
    "text", [op(POD.serialized()), node(POD.serialized()), repr(POD.serialized()), printed(LIST)]
)
def test_a_paste_that_lacks_its_start_or_end_never_gives_another_topology(text):
    for cut in range(len(text)):
        for part in (text[:cut], text[cut:]):
            with contextlib.suppress(TopologyError):
                assert Topology.parse(part) == POD


@settings(max_examples=500)
@given(
    st.sampled_from(list(PASTES.values())),
    st.integers(0, 400),
    st.integers(0, 8),
    st.text("\\\"'[](), \n0189Ax", max_size=4),
)
def test_a_damaged_paste_gives_a_valid_topology_or_a_topology_error(text, at, cut, junk):
    with contextlib.suppress(TopologyError):
        topology = Topology.parse(text[:at] + junk + text[at + cut :])
        assert Topology(topology.mesh_shape, topology.device_coordinates) == topology


@pytest.mark.parametrize("quoted", [printed(DEVICES), repr(BYTES)])
def test_a_comment_is_never_read_in_place_of_the_fields(quoted):
    text = f"# Was {quoted}\n{written(POD.serialized(), Form.TEXT).decode()}"
    document = json.dumps({"was": quoted} | json.loads(written(POD.serialized(), Form.JSON)))
    for whole in (text, document):
        assert Topology.parse(whole) == POD
        with pytest.raises(TopologyError):
            Topology.parse(whole[:-5])


def test_a_tilde_is_the_home_folder_for_reading_and_writing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "dump.mlir").write_text(op(BYTES))
    assert Topology.load("~/dump.mlir") == SLICE
    assert ringfold("topology", "convert", "~/dump.mlir", "--output=~/slice.pb").returncode == 0
    assert (tmp_path / "slice.pb").read_bytes() == BYTES
