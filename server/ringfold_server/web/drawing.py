"""Draws a mesh and the rings on it, as SVG.

Each z layer is a panel, with x to the right and y downwards. A chip's cores stand together, and
a task whose devices form a block gets a tile behind them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from ringfold_protos.topology import Topology
from ringfold_server.web.markup import tag

_RADIUS = 13
_CORE_PITCH = 58
_CHIP_GAP = 14
_PANEL_GAP = 40
_MARGIN = 52
_TILE_PADDING = 24
# Colours that people with the common colour deficiencies can tell apart.
_RING_COLOURS = ("#0072b2", "#cc79a7", "#009e73", "#e69f00", "#56b4e9", "#d55e00")
_INK, _FAINT, _TILE = "#1c2430", "#a9b2bf", "#eef1f5"


@dataclass(frozen=True)
class Mark:
    """How a device in use is shown."""

    label: str
    tooltip: str
    kind: str = "held"
    """Its CSS class, by which a page may colour it."""


def draw(topology: Topology, rings: Sequence[Sequence[int]], marks: Mapping[int, Mark]) -> Element:
    """Each ring lists device ids in order, and `marks` has a device id for its key."""
    layout = _Layout(topology.mesh_shape.tolist())
    coordinates = topology.device_coordinates.reshape(-1, len(topology.mesh_shape))
    # As complex numbers, which turn an arrow's geometry into arithmetic.
    points = layout.locate(coordinates).tolist()
    width, height = layout.size
    return tag(
        "svg",
        tag("rect", width=width, height=height, fill="white"),
        *layout.captions(),
        tag("g", *_tiles(topology, points), fill=_TILE),
        tag("g", *map(_gap, layout.locate(topology.missing_devices).tolist()), fill=_FAINT),
        *(_ring(index, [points[device] for device in ring]) for index, ring in enumerate(rings)),
        *(_device(point, marks.get(device)) for device, point in enumerate(points)),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        height=height,
        font_family="sans-serif",
        font_size=11,
        text_anchor="middle",
    )


class _Layout:
    def __init__(self, mesh_shape: list[int]) -> None:
        xs, ys, *zs, cores = mesh_shape
        self._layers = math.prod(zs)
        self._cores_across = math.ceil(math.sqrt(cores))
        cores_down = math.ceil(cores / self._cores_across)
        self._chip = [count * _CORE_PITCH + _CHIP_GAP for count in (self._cores_across, cores_down)]
        self._panel = [xs * self._chip[0] + _PANEL_GAP, ys * self._chip[1] + _PANEL_GAP]
        squarest = math.sqrt(self._layers * self._panel[1] / self._panel[0])
        self._panels_across = min(self._layers, math.ceil(squarest))
        panels_down = math.ceil(self._layers / self._panels_across)
        border = 2 * _MARGIN - _PANEL_GAP - _CHIP_GAP - _CORE_PITCH
        self.size = (
            self._panels_across * self._panel[0] + border,
            panels_down * self._panel[1] + border,
        )

    def locate(self, coordinates: NDArray[np.int32]) -> NDArray[np.complex128]:
        x, y, core = coordinates[:, 0], coordinates[:, 1], coordinates[:, -1]
        z = coordinates[:, 2] if coordinates.shape[1] == 4 else 0
        row, column = np.divmod(core, self._cores_across)
        # Rows of cores run back and forth, so that consecutive ones are neighbours.
        column = np.where(row % 2, self._cores_across - 1 - column, column)
        panel_row, panel_column = np.divmod(z, self._panels_across)
        across = panel_column * self._panel[0] + x * self._chip[0] + column * _CORE_PITCH
        down = panel_row * self._panel[1] + y * self._chip[1] + row * _CORE_PITCH
        return np.asarray(_MARGIN + across + 1j * (_MARGIN + down))

    def captions(self) -> Iterator[Element]:
        if self._layers > 1:
            corners = np.array([[0, 0, z, 0] for z in range(self._layers)], np.int32)
            for z, corner in enumerate(self.locate(corners).tolist()):
                yield tag("text", f"z = {z}", x=corner.real, y=corner.imag - 31, fill=_INK)


def _tiles(topology: Topology, points: list[complex]) -> Iterator[Element]:
    count = topology.devices_per_task
    for task, coordinates in enumerate(topology.device_coordinates):
        extents = np.ptp(coordinates, axis=0) + 1
        if math.prod(extents.tolist()) != count or math.prod(extents[2:-1].tolist()) > 1:
            continue
        own = np.array(points[task * count : (task + 1) * count])
        yield tag(
            "rect",
            tag("title", f"task {task}"),
            x=own.real.min() - _TILE_PADDING,
            y=own.imag.min() - _TILE_PADDING,
            width=np.ptp(own.real) + 2 * _TILE_PADDING,
            height=np.ptp(own.imag) + 2 * _TILE_PADDING,
            rx=10,
        )


def _gap(point: complex) -> Element:
    return tag("circle", cx=point.real, cy=point.imag, r=2, class_="empty")


def _device(point: complex, mark: Mark | None) -> Element:
    circle = tag("circle", cx=point.real, cy=point.imag, r=_RADIUS)
    if mark is None:
        return tag("g", circle, fill="white", stroke=_FAINT, class_="device")
    label = tag("text", mark.label, x=point.real, y=point.imag + 4, fill="white")
    return tag(
        "g", tag("title", mark.tooltip), circle, label, fill=_INK, class_=f"device {mark.kind}"
    )


def _ring(index: int, points: list[complex]) -> Element:
    hops = zip(points, points[1:] + points[:1], strict=True)
    return tag(
        "g",
        *(_arrow(start, end, index) for start, end in hops if start != end),
        fill="none",
        stroke=_RING_COLOURS[index % len(_RING_COLOURS)],
        stroke_width=1.8,
        stroke_linecap="round",
        stroke_linejoin="round",
        class_="ring",
    )


def _arrow(start: complex, end: complex, ring: int) -> Element:
    """It bows to its left, clear of the devices in between, of other rings and of the way back."""
    length = abs(end - start)
    bow = min(8 + 0.45 * max(length - 100, 0), 80) + 9 * (ring % len(_RING_COLOURS))
    control = (start + end) / 2 - 1j * bow * (end - start) / length
    leaving, arriving = ((control - point) / abs(control - point) for point in (start, end))
    tail, tip = start + (_RADIUS + 2) * leaving, end + (_RADIUS + 3) * arriving
    barbs = tip + arriving * (6 + 3.5j), tip + arriving * (6 - 3.5j)
    a, b, c, left, right = (f"{p.real:.1f} {p.imag:.1f}" for p in (tail, control, tip, *barbs))
    return tag("path", d=f"M{a}Q{b} {c}M{left}L{c}L{right}")
