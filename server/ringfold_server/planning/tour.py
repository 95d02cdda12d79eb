"""Orders a topology's tasks so that each is a mesh neighbour of the next."""

import functools
import itertools
import math
import random
from collections.abc import Sequence

import numpy as np

from ringfold_protos.topology import Topology

Cell = tuple[int, ...]

# Bounds the search on irregular meshes, in list entries touched. It takes about 0.3 s.
_SEARCH_EFFORT = 10_000_000


@functools.lru_cache(maxsize=16)
def task_order(topology: Topology) -> tuple[int, ...]:
    """Every task once, from task 0: a closed tour if one is found, else the nearest to one."""
    neighbours = _neighbours(topology)

    def jumps(order: Sequence[int]) -> int:
        return sum(order[i - 1] not in neighbours[task] for i, task in enumerate(order))

    order = _grid_order(topology)
    if len(order) > 2 and jumps(order):
        order = min(order, _search(order, neighbours), key=jumps)
    start = order.index(0)
    return tuple(order[start:] + order[:start])


def _neighbours(topology: Topology) -> list[set[int]]:
    """For each task, the tasks that hold a device one step from one of its own."""
    coordinates = topology.device_coordinates
    owner = np.full(topology.mesh_shape, -1)
    owner[tuple(np.moveaxis(coordinates, 2, 0))] = np.arange(topology.num_tasks)[:, None]
    neighbours: list[set[int]] = [set() for _ in range(topology.num_tasks)]
    for axis in range(owner.ndim):
        along = np.moveaxis(owner, axis, 0)
        near, far = along[:-1], along[1:]
        borders = (near != far) & (near >= 0) & (far >= 0)
        for a, b in zip(near[borders].tolist(), far[borders].tolist(), strict=True):
            neighbours[a].add(b)
            neighbours[b].add(a)
    return neighbours


def _grid_order(topology: Topology) -> list[int]:
    """Treats each task as a cell at its lowest corner, and walks the grid of those cells."""
    corners = topology.device_coordinates.min(axis=1)
    columns = [np.unique(column, return_inverse=True)[1].tolist() for column in corners.T]
    cells = list(zip(*columns, strict=True))
    step_of = {cell: step for step, cell in enumerate(_walk([max(c) + 1 for c in columns]))}
    return sorted(range(len(cells)), key=lambda task: step_of[cells[task]])


def _walk(extents: Sequence[int]) -> list[Cell]:
    """A closed tour of a grid with an even cell count and two axes above 1, else a snake."""
    even = next((axis for axis, extent in enumerate(extents) if extent % 2 == 0), None)
    if even is None or extents[even] == math.prod(extents):
        return _snake(extents)
    # A snake through the other axes is one row. An even number of rows is swept back and forth,
    # sparing each row's first cell for the way home.
    first, *row = _snake([*extents[:even], *extents[even + 1 :]])
    rows = range(extents[even])
    sweep = [(i, cell) for i in rows for cell in (row[::-1] if i % 2 else row)]
    home = [(i, first) for i in reversed(rows)]
    return [(*cell[:even], i, *cell[even:]) for i, cell in sweep + home]


def _snake(extents: Sequence[int]) -> list[Cell]:
    path: list[Cell] = [()]
    for extent in extents:
        path = [(*cell, i) for i in range(extent) for cell in (path[::-1] if i % 2 else path)]
    return path


def _search(fallback: list[int], neighbours: list[set[int]]) -> list[int]:
    """Grows a path, rotating it when its end is stuck (Pósa). Unreached tasks follow at the end."""
    chance = random.Random(0)
    path, unvisited = fallback[:1], set(fallback[1:])
    for _ in range(min(_SEARCH_EFFORT // len(fallback), 200 * len(fallback))):
        around = neighbours[path[-1]]
        if onward := sorted(around & unvisited):
            path.append(min(onward, key=lambda task: len(neighbours[task] & unvisited)))
            unvisited.remove(path[-1])
        elif not around or (not unvisited and path[0] in around):
            break
        elif chance.random() < 0.1:
            path.reverse()
        else:
            pivot = path.index(chance.choice(sorted(around))) + 1
            path[pivot:] = reversed(path[pivot:])
    return list(itertools.chain(path, (task for task in fallback if task in unvisited)))
