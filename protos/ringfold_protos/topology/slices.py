"""The layouts of Cloud TPU slices, by name."""

import itertools
import math
import re
from dataclasses import dataclass

from ringfold_protos.errors import TopologyError
from ringfold_protos.text import clipped

Chips = tuple[int, int, int]

# Cloud TPU writes v5p-32 and tpu7x-32, XPK v5p-2x2x4, JAX v5p:2x2x4, and Pathways tpuv6e:4x4.
_NAME = re.compile(r"(?:tpu[- ]?v?|v)([0-9]+[a-z]*)[-:]([0-9]+(?:x[0-9]+)*)")
_LONGEST_NAME = 40
_CUBE_EDGE = 4
_CUBE_CHIPS = _CUBE_EDGE**3


@dataclass(frozen=True)
class _Generation:
    shapes: tuple[Chips, ...]
    """The grids of chips that it offers, apart from those made of whole cubes."""
    cores_per_chip: int
    """The number in a slice's name counts these."""
    devices_per_chip: int
    most_cubes: int = 0

    def size_of(self, chips: Chips) -> int:
        return math.prod(chips) * self.cores_per_chip


_ONE_CHIP = (1, 1, 1)
_V2 = ((2, 2, 1), (4, 4, 1), (8, 8, 1), (8, 16, 1), (16, 16, 1))
_V3 = (*_V2, (4, 8, 1), (16, 32, 1), (32, 32, 1))
_LITE = (*_V2, _ONE_CHIP, (2, 4, 1), (4, 8, 1))
_UNDER_A_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))
_GENERATIONS = {
    "2": _Generation(_V2, cores_per_chip=2, devices_per_chip=2),
    "3": _Generation(_V3, cores_per_chip=2, devices_per_chip=2),
    # On v4 and v5p, a chip's two cores act as one device.
    "4": _Generation(_UNDER_A_CUBE, cores_per_chip=2, devices_per_chip=1, most_cubes=64),
    "5p": _Generation(_UNDER_A_CUBE, cores_per_chip=2, devices_per_chip=1, most_cubes=140),
    "5e": _Generation(_LITE, cores_per_chip=1, devices_per_chip=1),
    "6e": _Generation(_LITE, cores_per_chip=1, devices_per_chip=1),
    "7": _Generation(
        (_ONE_CHIP, *_UNDER_A_CUBE), cores_per_chip=2, devices_per_chip=2, most_cubes=4
    ),
    "7x": _Generation(
        (_ONE_CHIP, *_UNDER_A_CUBE), cores_per_chip=2, devices_per_chip=2, most_cubes=144
    ),
}
_GENERATIONS["5litepod"] = _GENERATIONS["5e"]


def is_slice_name(text: str) -> bool:
    """Whether `text` is written like one. The slice need not exist."""
    return _match(text) is not None


def layout(name: str) -> tuple[list[int], list[list[list[int]]]]:
    """A slice's mesh shape and device coordinates. Hosts and chips are numbered x first."""
    match = _match(name)
    if match is None or match[1] not in _GENERATIONS:
        raise TopologyError(
            f"unknown TPU slice {clipped(name, _LONGEST_NAME)!r}: give v2, v3, v4, v5e, v5p, v6e, "
            "tpu7 or tpu7x, and a size or a shape, as in v5p-32 or v5p-2x2x4"
        )
    generation, numbers = _GENERATIONS[match[1]], [int(n) for n in match[2].split("x")]
    if len(numbers) == 1:
        chips = _chips_of_size(generation, numbers[0], match[0])
    else:
        chips = _chips_of_shape(generation, numbers, match[0])
    cores = generation.devices_per_chip
    host = chips if chips in (_ONE_CHIP, (2, 4, 1)) else (2, 2, 1)
    coordinates = [
        [[x + i, y + j, z, core] for i, j, _ in _raster(host, _ONE_CHIP) for core in range(cores)]
        for x, y, z in _raster(chips, host)
    ]
    return [*chips, cores], coordinates


def _match(text: str) -> re.Match[str] | None:
    name = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x")
    return _NAME.fullmatch(name) if len(name) <= _LONGEST_NAME else None


def _chips_of_size(generation: _Generation, size: int, name: str) -> Chips:
    known = {generation.size_of(chips): chips for chips in generation.shapes}
    if size in known:
        return known[size]
    cube_size = _CUBE_CHIPS * generation.cores_per_chip
    if size % cube_size == 0 and 0 < size // cube_size <= generation.most_cubes:
        return _most_cubic(size // cube_size)
    sizes = ", ".join(map(str, sorted(known)))
    if generation.most_cubes:
        sizes += f" and multiples of {cube_size} up to {generation.most_cubes * cube_size}"
    raise TopologyError(f"there is no TPU slice {name}: its sizes are {sizes}")


def _chips_of_shape(generation: _Generation, axes: list[int], name: str) -> Chips:
    rank = 3 if generation.most_cubes else 2
    if len(axes) in (rank, 3):
        x, y, z = [*axes, 1][:3]
        is_of_cubes = all(axis % _CUBE_EDGE == 0 for axis in (x, y, z))
        cubes = x * y * z // _CUBE_CHIPS if is_of_cubes else 0
        if (x, y, z) in generation.shapes or 0 < cubes <= generation.most_cubes:
            return x, y, z
    shapes = ", ".join("x".join(map(str, chips[:rank])) for chips in sorted(generation.shapes))
    if generation.most_cubes:
        most = generation.most_cubes * _CUBE_CHIPS
        shapes += f" and any of up to {most} chips whose three axes are multiples of {_CUBE_EDGE}"
    raise TopologyError(f"there is no TPU slice {name}: its shapes are {shapes}")


def _most_cubic(cubes: int) -> Chips:
    """Stacks cubes of 4x4x4 chips as evenly as their number allows."""
    factors = [factor for factor in range(1, cubes + 1) if cubes % factor == 0]
    stacks = itertools.combinations_with_replacement(factors, 3)
    x, y, z = min((s for s in stacks if s[0] * s[1] * s[2] == cubes), key=sum)
    return _CUBE_EDGE * x, _CUBE_EDGE * y, _CUBE_EDGE * z


def _raster(extent: Chips, step: Chips) -> list[Chips]:
    xs, ys, zs = (range(0, stop, stride) for stop, stride in zip(extent, step, strict=True))
    return [(x, y, z) for z in zs for y in ys for x in xs]
