"""The layouts of Cloud TPU slices, by name."""

import itertools
import re

from ringfold_protos.errors import TopologyError

Chips = tuple[int, int, int]

_NAME = re.compile(r"(v2|v3|v4|v5p|v5e|v5litepod|v6e)-([0-9]{1,6})")

# Chip grids by the number in the name, which counts cores up to v5p and chips on v5e and v6e.
_V2 = {8: (2, 2, 1), 32: (4, 4, 1), 128: (8, 8, 1), 256: (8, 16, 1), 512: (16, 16, 1)}
_V3 = _V2 | {64: (4, 8, 1), 1024: (16, 32, 1), 2048: (32, 32, 1)}
_LITE = {1: (1, 1, 1), 4: (2, 2, 1), 8: (2, 4, 1), 16: (4, 4, 1), 32: (4, 8, 1)}
_LITE |= {64: (8, 8, 1), 128: (8, 16, 1), 256: (16, 16, 1)}
_FLAT = {"v2": _V2, "v3": _V3, "v5e": _LITE, "v5litepod": _LITE, "v6e": _LITE}
_UNDER_A_CUBE = {8: (2, 2, 1), 16: (2, 2, 2), 32: (2, 2, 4), 64: (2, 4, 4)}
_CUBE_CORES = 128
_POD_CORES = {"v4": 8192, "v5p": 17920}


def is_slice_name(text: str) -> bool:
    return re.fullmatch(r"v[0-9]+[a-z]*-[0-9]+", text.strip().lower()) is not None


def layout(name: str) -> tuple[list[int], list[list[list[int]]]]:
    """A slice's mesh shape and device coordinates. Hosts and chips are numbered x first."""
    match = _NAME.fullmatch(name.strip().lower())
    if match is None:
        raise TopologyError(
            f"unknown TPU slice {name!r}: give v2, v3, v4, v5e, v5p or v6e and a size, as in v4-8"
        )
    generation, size = match[1], int(match[2])
    chips = _chips(generation, size)
    # From v4 on, a chip's two cores act as one device.
    cores = 2 if generation in ("v2", "v3") else 1
    host = chips if chips in ((1, 1, 1), (2, 4, 1)) else (2, 2, 1)
    coordinates = [
        [[x + i, y + j, z, core] for i, j, _ in _raster(host, (1, 1, 1)) for core in range(cores)]
        for x, y, z in _raster(chips, host)
    ]
    return [*chips, cores], coordinates


def _chips(generation: str, size: int) -> Chips:
    known = _FLAT.get(generation, _UNDER_A_CUBE)
    if size in known:
        return known[size]
    sizes = ", ".join(map(str, sorted(known)))
    if generation in _POD_CORES:
        if size % _CUBE_CORES == 0 and 0 < size <= _POD_CORES[generation]:
            return _most_cubic(size // _CUBE_CORES)
        sizes += f" and multiples of {_CUBE_CORES} up to {_POD_CORES[generation]}"
    raise TopologyError(f"there is no TPU slice {generation}-{size}: its sizes are {sizes}")


def _most_cubic(cubes: int) -> Chips:
    """Stacks cubes of 4x4x4 chips as evenly as their number allows."""
    factors = [factor for factor in range(1, cubes + 1) if cubes % factor == 0]
    stacks = itertools.combinations_with_replacement(factors, 3)
    x, y, z = min((s for s in stacks if s[0] * s[1] * s[2] == cubes), key=sum)
    return 4 * x, 4 * y, 4 * z


def _raster(extent: Chips, step: Chips) -> list[Chips]:
    xs, ys, zs = (range(0, stop, stride) for stop, stride in zip(extent, step, strict=True))
    return [(x, y, z) for z in zs for y in ys for x in xs]
