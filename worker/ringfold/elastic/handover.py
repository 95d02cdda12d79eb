"""A job's state with its progress, as it goes to a joiner and into a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ringfold.elastic.progress import Progress
from ringfold.values.dtypes import Array, Spec


@dataclass(frozen=True)
class Incoming:
    """Fill `arrays`, and then `load` makes them the state."""

    arrays: list[Array]
    load: Callable[[], None]


class Stateful(Protocol):
    """A framework's side of a job: a pytree, or torch's modules and optimizers."""

    lines: Sequence[str]
    """Describe the state as the script first gave it. Workers and checkpoints must match them."""
    specs: list[Spec]
    """Of the arrays that a joiner expects to receive and to average."""

    def is_ready(self) -> bool:
        """False while a device is still computing it."""

    def export(self) -> tuple[bytes, dict[str, Array]]:
        """A manifest, and the arrays by name."""

    def allocate(self, manifest: bytes) -> Incoming: ...

    def mark(self) -> None:
        """A step begins, and the job may have to go back here."""

    def rewind(self, *, may_be_updated: bool) -> bool:
        """Goes back to the mark, and returns whether the state is surely what it was there."""

    def settings_digest(self) -> int:
        """Of the learning rates and the like. Unless all workers have the same, they diverge."""

    def has_drifted(self) -> bool:
        """Whether this worker has changed something that should be the same on all."""

    def align(self) -> None:
        """Every worker calls it if any has drifted."""


class Handover:
    """It is the `State` of a `sync`. What it receives stays `pending` until `apply`.

    A script may change the state before a loop, or between two. A joiner and a resumed job run that
    code again on their way to the run's loop, so the state must come after it.
    """

    def __init__(self, stateful: Stateful) -> None:
        self.progress = Progress()
        self.pending: Progress | None = None
        self._stateful = stateful
        self._received: tuple[bytes, Incoming] | None = None

    def is_ready(self) -> bool:
        return self._stateful.is_ready()

    def export_by_name(self) -> tuple[bytes, dict[str, Array]]:
        manifest, arrays = self._stateful.export()
        return self.progress.encode() + b"\n" + manifest, arrays

    def export(self) -> tuple[bytes, list[Array]]:
        if self.pending is not None and self._received is not None:
            return self._received[0], self._received[1].arrays
        manifest, arrays = self.export_by_name()
        return manifest, list(arrays.values())

    def allocate(self, manifest: bytes) -> list[Array]:
        self.pending = None
        self._received = manifest, self._stateful.allocate(manifest.partition(b"\n")[2])
        return self._received[1].arrays

    def result(self, received: list[Array] | None) -> None:
        if received is not None and self._received is not None:
            self.pending = Progress.decode(self._received[0].partition(b"\n")[0])

    def preview(self) -> None:
        """Loads a copy, so that a resumed script sees its state at once. It stays pending."""
        assert self._received is not None
        manifest, received = self._received
        copy = self._stateful.allocate(manifest.partition(b"\n")[2])
        for target, source in zip(copy.arrays, received.arrays, strict=True):
            target[...] = source
        copy.load()

    def apply(self) -> None:
        assert self.pending is not None and self._received is not None
        self._received[1].load()
        self.progress, self.pending, self._received = self.pending, None, None


def unique(names: Sequence[str]) -> list[str]:
    """The arrays' names. Two paths can print alike, and then every name gets its number."""
    is_unique = len(set(names)) == len(names)
    return list(names) if is_unique else [f"{name} #{i}" for i, name in enumerate(names)]
