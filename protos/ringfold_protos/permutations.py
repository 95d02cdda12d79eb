"""TensorFlow's ring permutations."""

import operator
from collections.abc import Sequence


def ring_permutations(
    num_tasks: int, num_subchunks: int, device_order: Sequence[int]
) -> tuple[list[list[int]], list[list[int]]]:
    """Returns `(pred, rank)`: one row for each subchunk's ring, indexed by device id.

    `rank[s][d]` is the position of device `d` on ring `s`, and `pred[s][d]` the device before
    it. Each ring rotates `device_order` further, so that each leaves a task by another device.
    """
    if operator.index(num_tasks) < 0:
        raise ValueError(f"num_tasks must not be negative, but is {num_tasks}")
    num_devices = num_tasks * len(device_order)
    if num_devices == 0:
        return [], []
    rings = ring_orders(range(num_tasks), num_subchunks, device_order)
    tables = [ring_tables(ring, num_devices) for ring in rings]
    return [pred for pred, _ in tables], [rank for _, rank in tables]


def ring_orders(
    task_order: Sequence[int], num_subchunks: int, device_order: Sequence[int]
) -> list[list[int]]:
    """The device ids of each ring by position, visiting the tasks in `task_order`."""
    order = checked_device_order(device_order)
    width = len(order)
    if not 1 <= operator.index(num_subchunks) <= width:
        raise ValueError(
            f"the number of subchunks must be from 1 to the {width} devices of a task, "
            f"but is {num_subchunks}"
        )
    shifts = [subchunk * (width // num_subchunks) for subchunk in range(num_subchunks)]
    rotations = [order[shift:] + order[:shift] for shift in shifts]
    return [[task * width + d for task in task_order for d in ordinals] for ordinals in rotations]


def ring_tables(ring: Sequence[int], num_devices: int) -> tuple[list[int], list[int]]:
    """One ring's `pred` and `rank` rows, with -1 for devices that are not on it."""
    pred, rank = [-1] * num_devices, [-1] * num_devices
    for position, device in enumerate(ring):
        pred[device], rank[device] = ring[position - 1], position
    return pred, rank


def checked_device_order(device_order: Sequence[int]) -> list[int]:
    order = [operator.index(ordinal) for ordinal in device_order]
    if sorted(order) != list(range(len(order))):
        raise ValueError(f"device_order must be a permutation of 0..{len(order) - 1}: {order}")
    return order
