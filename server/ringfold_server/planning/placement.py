"""Gives each worker its task and devices."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ringfold_protos.limits import MAX_RING_ENTRIES, MAX_WORKERS
from ringfold_protos.protocol.messages import Hello, JobSettings
from ringfold_protos.protocol.plan import FOUNDER, Member
from ringfold_protos.text import printable
from ringfold_protos.topology import Topology
from ringfold_server.planning.tour import task_order


class Refusal(Exception):
    """Why a worker cannot enter a job. The text goes to its user."""


@functools.lru_cache(maxsize=16)
def given_topology(settings: JobSettings) -> Topology | None:
    return Topology.parse(settings.topology) if settings.topology else None


class Placement:
    """The devices that are taken. Without a topology, there is room for any claim within limits."""

    def __init__(self, settings: JobSettings, members: Iterable[Member] = ()) -> None:
        self._settings = settings
        self._topology = topology = given_topology(settings)
        self._tasks = task_order(topology) if topology else range(MAX_WORKERS)
        self._width = topology.devices_per_task if topology else MAX_WORKERS
        self._holders: dict[int, dict[int, str]] = {}
        self._tasks_of_host: dict[str, dict[int, None]] = defaultdict(dict)
        # Nothing is ever given back, so a search for what is free starts where the last one ended.
        self._first_free_task = 0
        self._first_free_device: dict[int, int] = defaultdict(int)
        self._extent = (1, max(settings.subchunks, len(settings.device_order)))
        for member in members:
            self._take(member)

    def place(self, hello: Hello, joined_at: int = FOUNDER) -> Member:
        """Takes what the worker claims, and chooses the rest by its host."""
        self._check_range(hello)
        task = self._choose_task(hello) if hello.task is None else hello.task
        holders = self._holders.get(task, {})
        devices = hello.devices or self._free_device(task)
        if not devices:
            raise Refusal(f"all {self._width} devices of task {task} are taken")
        for device in devices:
            if device in holders:
                holder = printable(holders[device])
                raise Refusal(f"device {device} of task {task} is already held by {holder}")
        member = Member(
            hello.id,
            hello.name,
            hello.host,
            hello.address,
            task,
            devices,
            hello.shares_memory,
            joined_at,
            hello.replica,
            hello.index,
        )
        self._take(member)
        return member

    def _check_range(self, hello: Hello) -> None:
        if hello.task is not None and not 0 <= hello.task < len(self._tasks):
            raise Refusal(f"task {hello.task} is not among the tasks 0 to {len(self._tasks) - 1}")
        if len(set(hello.devices)) < len(hello.devices):
            raise Refusal(f"devices {list(hello.devices)} names a device twice")
        for device in hello.devices:
            if not 0 <= device < self._width:
                raise Refusal(f"device {device} is not among a task's 0 to {self._width - 1}")

    def _choose_task(self, hello: Hello) -> int:
        def has_room(task: int) -> bool:
            holders = self._holders.get(task, {})
            return len(holders) < self._width and holders.keys().isdisjoint(hello.devices)

        own = self._tasks_of_host[hello.host]
        if own and hello.devices and not self._topology:
            # A derived task is a host, so a clash there is the user's to hear of.
            return next(iter(own))
        candidates = itertools.chain(
            filter(has_room, own), self._free_task(), filter(has_room, self._tasks)
        )
        task = next(candidates, None)
        if task is None:
            wanted = f"devices {list(hello.devices)}" if hello.devices else "a device"
            raise Refusal(f"no task of the topology has {wanted} free")
        return task

    def _free_task(self) -> Sequence[int]:
        """The first, if there is one."""
        tasks, first = self._tasks, self._first_free_task
        while first < len(tasks) and tasks[first] in self._holders:
            first = self._first_free_task = first + 1
        return tasks[first : first + 1]

    def _free_device(self, task: int) -> tuple[int, ...]:
        """The first, if there is one."""
        first, holders = self._first_free_device[task], self._holders.get(task, {})
        while first in holders:
            first = self._first_free_device[task] = first + 1
        return (first,) if first < self._width else ()

    def _take(self, member: Member) -> None:
        tasks = max(self._extent[0], member.task + 1)
        width = max(self._extent[1], max(member.devices) + 1)
        if tasks * width * self._settings.subchunks > MAX_RING_ENTRIES:
            raise Refusal(f"the ring tables would pass their limit of {MAX_RING_ENTRIES} entries")
        self._extent = (tasks, width)
        self._holders.setdefault(member.task, {}).update(dict.fromkeys(member.devices, member.name))
        self._tasks_of_host[member.host][member.task] = None
