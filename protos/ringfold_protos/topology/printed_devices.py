"""A topology from the text that Python prints for `jax.devices()`.

The text states no count of devices, so a part of a list can look like a smaller slice. The
brackets, the ids, the processes and the mesh are therefore all checked for gaps.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass

from ringfold_protos.errors import TopologyError
from ringfold_protos.text import clipped
from ringfold_protos.topology import jax_devices
from ringfold_protos.v1.topology_pb2 import TopologyProto

_N = "([0-9]{1,9})"
_CHIP = f"{_N},{_N},{_N}"
# Each spelling gives the id, the process, x, y, z, the core and perhaps the slice. They are matched
# with all white space removed, since a terminal wraps lines anywhere.
_SPELLINGS = (
    # This is repr(device). Old releases of JAX say host_id.
    rf"TpuDevice\(id={_N},(?:process_index|host_id)={_N},coords=[(\[]{_CHIP}[)\]],"
    rf"core_on_chip={_N}(?:,slice_index={_N})?\)",
    # This is str(device).
    rf"TPU_{_N}\((?:process|host)={_N},\({_CHIP},{_N}\)\)",
)
_SLICE_WRAPPER = "MegaScalePjRtDevice(wrapped="
_DEVICE = re.compile(
    rf"(?P<wrapper>{re.escape(_SLICE_WRAPPER)})?(?:{'|'.join(_SPELLINGS)})"
    rf"(?(wrapper),slice_id={_N}\))"
)
_TPU_MARK = re.compile(r"TpuDevice\(|TPU_[0-9]{1,9}\(|core_on_chip=|slice_id=")
# Pathways and the other platforms print devices too, but not the process that holds each.
_OTHER_MARK = re.compile(r"(?:Device|cuda|rocm|gpu)\(id=|,TPU_DEVICE,")
_PUNCTUATION = "[],'\""
_WHOLE_LIST = "paste all of jax.devices(), not a part of it or jax.local_devices()"


@dataclass(frozen=True)
class _Device:
    id: int
    process_index: int
    coords: tuple[int, int, int]
    core_on_chip: int
    slice_index: int


def is_in(text: str) -> bool:
    compact = "".join(text.split())
    return bool(_TPU_MARK.search(compact) or _OTHER_MARK.search(compact))


def read(text: str) -> TopologyProto:
    devices = _listed("".join(text.split()))
    for (_, twice), count in Counter((d.slice_index, d.id) for d in devices).most_common(1):
        if count > 1:
            raise TopologyError(f"device {twice} is listed twice: paste one list of devices")
    mesh_shape, coordinates = jax_devices.layout(devices)
    _check_whole(devices, mesh_shape)
    return TopologyProto(
        mesh_shape=mesh_shape,
        num_tasks=len(coordinates),
        num_tpu_devices_per_task=len(coordinates[0]),
        device_coordinates=[number for task in coordinates for place in task for number in place],
    )


def _listed(text: str) -> list[_Device]:
    if not _TPU_MARK.search(text):
        raise TopologyError(
            "these devices do not print their process and their place in a TPU slice: call "
            "Topology.from_jax() on them, or give the job no topology"
        )
    devices, gaps, position = [], [], 0
    for match in _DEVICE.finditer(text):
        id, process, x, y, z, core, *slices = (int(n) for n in match.groups()[1:] if n)
        devices.append(_Device(id, process, (x, y, z), core, max(slices, default=0)))
        gaps.append(text[position : match.start()])
        position = match.end()
    _check_gaps([*gaps, text[position:]])
    return devices


def _check_gaps(gaps: list[str]) -> None:
    """A prompt or a log line may stand around the list, but only punctuation inside it."""
    for gap in gaps:
        if mark := _TPU_MARK.search(gap):
            raise TopologyError(f"a device is cut off or damaged: {gap[mark.start() :][:80]!r}")
    before, *between, after = gaps
    for gap in between:
        if stray := gap.strip(_PUNCTUATION):
            raise TopologyError(f"{clipped(stray, 40)!r} stands between two devices: {_WHOLE_LIST}")
    opening = before[len(before.rstrip("['\"")) :]
    closing = after[: len(after) - len(after.lstrip("],'\""))]
    frame = "".join([opening, *between, closing])
    if frame.count("[") != frame.count("]"):
        raise TopologyError(f"the list of devices is cut off at its start or end: {_WHOLE_LIST}")
    if "[" not in opening or "]" not in closing:
        raise TopologyError(
            "without brackets round them, nothing shows that no device is cut off at the start or "
            "end: paste what print(jax.devices()) writes"
        )


def _check_whole(devices: list[_Device], mesh_shape: list[int]) -> None:
    processes, ids = {d.process_index for d in devices}, {d.id for d in devices}
    for what, present, first in (("process", processes, 0), ("device", ids, min(ids))):
        if absent := set(range(first, first + len(present))) - present:
            raise TopologyError(f"{what} {min(absent)} is missing: {_WHOLE_LIST}")
    has_origin = any(d.coords == (0, 0, 0) and d.core_on_chip == 0 for d in devices)
    if len(devices) < math.prod(mesh_shape) or not has_origin:
        raise TopologyError(f"the devices leave positions of their mesh empty: {_WHOLE_LIST}")
