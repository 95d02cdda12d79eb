"""The topology as a checked, immutable value."""

import math
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike, NDArray

from ringfold_protos.errors import TopologyError
from ringfold_protos.limits import MAX_MESH_POSITIONS
from ringfold_protos.topology import files, jax_devices, slices
from ringfold_protos.v1.topology_pb2 import TopologyProto

Integers = NDArray[np.int32]


class Topology:
    """A mesh of devices, and the task (host) that holds each.

    `mesh_shape` is (x, y, z, core), or (x, y, core) in older files. `device_coordinates` is
    indexed [task][device][axis]. Topologies with equal values are equal, whatever their bytes.
    """

    def __init__(self, mesh_shape: ArrayLike, device_coordinates: ArrayLike) -> None:
        self._mesh_shape = _checked_mesh_shape(mesh_shape)
        self._coordinates = _checked_coordinates(device_coordinates, self._mesh_shape)
        self._serialized: bytes | None = None

    @classmethod
    def parse(cls, data: bytes | str) -> "Topology":
        """Reads the bytes of a TopologyProto, which `serialized()` gives back as they were.

        A string may have any of the text forms that `load` reads.
        """
        if isinstance(data, str):
            data = files.serialized_in(data)
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TopologyError(f"a topology is bytes or a string, not {type(data).__name__}")
        if not data:
            raise TopologyError("the serialized topology is empty")
        try:
            proto = TopologyProto.FromString(bytes(data))
        except DecodeError:
            if files.is_text(bytes(data)):
                raise TopologyError(
                    "the bytes cannot be decoded as a TopologyProto: pass text as a string"
                ) from None
            raise TopologyError(
                "the bytes cannot be decoded as a TopologyProto: they are cut off or something else"
            ) from None
        mesh_shape = _checked_mesh_shape(list(proto.mesh_shape))
        shape = (proto.num_tasks, proto.num_tpu_devices_per_task, len(mesh_shape))
        _check_counts(*shape[:2])
        if len(proto.device_coordinates) != math.prod(shape):
            raise TopologyError(
                f"device_coordinates has {len(proto.device_coordinates)} numbers, but "
                f"{shape[0]} tasks of {shape[1]} devices on {shape[2]} axes need {math.prod(shape)}"
            )
        topology = cls(mesh_shape, np.array(proto.device_coordinates).reshape(shape))
        topology._serialized = bytes(data)
        return topology

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Topology":
        """Reads a file, whose form is told from its content. A leading `~` is expanded.

        It holds a TopologyProto as binary, text, JSON, base64, hex or escaped bytes, or the list
        that `jax.devices()` prints.
        """
        try:
            return cls.parse(files.read_serialized(path))
        except TopologyError as error:
            raise TopologyError(f"{os.fspath(path)}: {error}") from None

    @classmethod
    def from_slice(cls, name: str) -> "Topology":
        """The usual layout of a Cloud TPU slice, such as "v4-128" or "v5p-2x2x4"."""
        return cls(*slices.layout(name))

    @classmethod
    def from_jax(cls, devices: Sequence[Any] | None = None) -> "Topology":
        """That of `jax.devices()`, with a task for each JAX process.

        Devices without coordinates, such as CPUs, get a line of tasks with a core for each.
        """
        return cls(*jax_devices.layout(devices))

    def serialized(self) -> bytes:
        """The TopologyProto, as TensorFlow would write it."""
        if self._serialized is None:
            self._serialized = TopologyProto(
                mesh_shape=self._mesh_shape.tolist(),
                num_tasks=self.num_tasks,
                num_tpu_devices_per_task=self.devices_per_task,
                device_coordinates=self._coordinates.ravel().tolist(),
            ).SerializeToString()
        return self._serialized

    @property
    def mesh_shape(self) -> Integers:
        return self._mesh_shape

    @property
    def device_coordinates(self) -> Integers:
        return self._coordinates

    @property
    def num_tasks(self) -> int:
        return int(self._coordinates.shape[0])

    @property
    def devices_per_task(self) -> int:
        return int(self._coordinates.shape[1])

    @property
    def missing_devices(self) -> Integers:
        """The coordinates of the mesh positions that hold no device, in row-major order."""
        return np.argwhere(self._device_ids < 0).astype(np.int32)

    def locate(self, coordinates: Sequence[int]) -> tuple[int, int]:
        """The (task, ordinal) of the device at `coordinates`."""
        position = _integers(coordinates, "coordinates")
        inside = position.shape == self._mesh_shape.shape and bool(
            ((position >= 0) & (position < self._mesh_shape)).all()
        )
        if not inside or self._device_ids[tuple(position)] < 0:
            raise TopologyError(f"there is no device at {position.tolist()}")
        return divmod(int(self._device_ids[tuple(position)]), self.devices_per_task)

    @cached_property
    def _device_ids(self) -> Integers:
        ids = np.full(self._mesh_shape, -1, np.int32)
        positions = self._coordinates.reshape(-1, len(self._mesh_shape))
        ids[tuple(positions.T)] = np.arange(len(positions))
        return ids

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Topology):
            return NotImplemented
        return np.array_equal(self._mesh_shape, other._mesh_shape) and np.array_equal(
            self._coordinates, other._coordinates
        )

    def __hash__(self) -> int:
        return hash((self._mesh_shape.tobytes(), self._coordinates.tobytes()))

    def __repr__(self) -> str:
        mesh = "x".join(map(str, self._mesh_shape))
        return f"<Topology {mesh}: {self.num_tasks} tasks of {self.devices_per_task} devices>"


def _integers(values: ArrayLike, what: str) -> Integers:
    try:
        array = np.asarray(values)
    except ValueError:
        raise TopologyError(f"{what} is ragged: its rows differ in length") from None
    if array.dtype.kind not in "iuf":
        raise TopologyError(f"{what} must hold 32-bit integers, not {array.dtype} values")
    if (fractional := array != np.round(array)).any():
        raise TopologyError(f"{what} holds the fractional value {array[fractional][0]}")
    if (huge := np.abs(array.astype(np.float64)) >= 2**31).any():
        raise TopologyError(f"{what} holds {array[huge][0]}, which is outside any mesh")
    integers = array.astype(np.int32)
    integers.flags.writeable = False
    return integers


def _checked_mesh_shape(values: ArrayLike) -> Integers:
    shape = _integers(values, "mesh_shape")
    if shape.shape not in ((3,), (4,)):
        raise TopologyError(
            f"mesh_shape must have rank 4 (x, y, z, core) or 3 (x, y, core), not {shape.size}"
        )
    if (shape < 1).any():
        raise TopologyError(f"every axis of mesh_shape must be positive: {shape.tolist()}")
    if math.prod(shape.tolist()) > MAX_MESH_POSITIONS:
        raise TopologyError(
            f"mesh_shape {shape.tolist()} has over the limit of {MAX_MESH_POSITIONS} positions"
        )
    return shape


def _check_counts(num_tasks: int, devices_per_task: int) -> None:
    if num_tasks < 1:
        raise TopologyError(f"the topology has no tasks: num_tasks is {num_tasks}")
    if devices_per_task < 1:
        raise TopologyError(
            f"the topology has no devices: num_tpu_devices_per_task is {devices_per_task}"
        )


def _checked_coordinates(values: ArrayLike, mesh_shape: Integers) -> Integers:
    coordinates = _integers(values, "device_coordinates")
    if coordinates.size == 0:
        _check_counts(*(*coordinates.shape, 0)[:2])
    if coordinates.ndim != 3 or coordinates.shape[2] != len(mesh_shape):
        raise TopologyError(
            f"device_coordinates must have the shape [tasks, devices, {len(mesh_shape)}] to match "
            f"the rank of mesh_shape, not {list(coordinates.shape)}"
        )

    def refuse_any(faulty: ArrayLike, fault: str) -> None:
        if np.any(faulty):
            task, ordinal = np.argwhere(faulty)[0]
            place = coordinates[task, ordinal].tolist()
            raise TopologyError(f"coordinate {place} of task {task}, device {ordinal} {fault}")

    refuse_any((coordinates < 0).any(axis=2), "is negative")
    refuse_any((coordinates >= mesh_shape).any(axis=2), f"is outside mesh {mesh_shape.tolist()}")
    positions = np.ravel_multi_index(tuple(np.moveaxis(coordinates, 2, 0)), mesh_shape.tolist())
    refuse_any(np.bincount(positions.ravel())[positions] > 1, "is used twice")
    return coordinates
