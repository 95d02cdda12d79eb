"""What the loop needs of a framework. The defaults suit one with no gradients of its own."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ringfold.api.communicator import Team
from ringfold.elastic.assignment import Division
from ringfold.elastic.seeds import Generators
from ringfold.state.buffers import Buffers
from ringfold.state.comparison import digest_of
from ringfold.state.packing import Leaf
from ringfold.state.position import Position
from ringfold.state.registry import Registry
from ringfold.values.dtypes import Array, Spec
from ringfold.values.parts import Part
from ringfold.values.pool import fault_in


class Passes(Protocol):
    """Whoever the backward passes of one micro-batch, or of one share, are for."""

    def begin_pass(self) -> float:
        """Returns the factor for its gradients."""

    def is_last(self) -> bool:
        """Whether the sums are averaged next, so that buckets may go during the pass."""

    def end_pass(self) -> None: ...


class Gradients:
    """Sums that a backward pass leaves in the model, as torch's does, and their way to a mean.

    The local sums stay intact until `take`, so they can be sent again among other members.
    """

    are_in_model = False
    is_accumulating = False
    """Whether there are sums that have yet to be averaged."""
    is_syncing = True
    """False under `no_sync`."""
    may_overflow = False
    """Whether some are float16, and so cannot hold much more than a mean."""

    def connect(self, team: Team) -> None:
        """Before anything else."""

    def begin_sums(self) -> None:
        """From here until `take`, only backward passes may change the gradients."""

    @contextlib.contextmanager
    def computing(self, passes: Passes) -> Iterator[None]:
        """Inside it, backward passes add to the sums."""
        yield

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside it, a backward pass stays this worker's own, and leaves no trace afterwards."""
        yield

    def send_buckets(self) -> None:
        """Sends all but the last, unless they have gone."""

    def last_bucket(self) -> tuple[Any, Any]:
        """Its gradients, and the flags that say which of all the gradients exist."""
        return None, None

    def are_final(self, flags: Any) -> bool:
        """False if some worker sent a bucket too soon."""
        return True

    def recall(self) -> None:
        """Drops the results of what has been sent."""

    def take(self, last_bucket: Any, flags: Any, scale: float) -> None:
        """The means, times `scale`, take the place of the sums."""

    def rescale(self, factors_for: Callable[[Sequence[int]], Array]) -> None:
        """Multiplies each gradient by the array that the function gives for its shape."""

    def abandon(self) -> None:
        """The loop has ended in the midst of a step."""


class Parameters(Protocol):
    """What local steps merge, by name. Arrays are this worker's shards, and indices give views."""

    nbytes: int
    """It is the same on every worker of a replica."""

    def trained(self) -> Iterable[str]:
        """Those that a step may change now."""

    def specs(self) -> Mapping[str, Spec]:
        """Of those that are `trained`."""

    def part(self, name: str) -> Part | None: ...

    def note_start(self) -> None:
        """They are the same on all workers, and a step is about to change them."""

    def read(self, indices: Mapping[str, tuple[Any, ...]]) -> Iterator[tuple[str, Array]]: ...

    def write(
        self, indices: Mapping[str, tuple[Any, ...]], values: Mapping[str, Array]
    ) -> None: ...

    def among(self, leaves: Sequence[Leaf]) -> Iterator[tuple[int, str]]:
        """The numbers and the names of those of a packed state's leaves that may be parameters."""


class Trainee:
    registry: Registry
    specs: list[Spec]
    """Of the arrays that a joiner expects to receive and to average."""
    default_seed: int
    division = Division()
    buffers = Buffers()
    generators = Generators()
    gradients = Gradients()

    def seed(self, seed: int) -> None:
        """Seeds the generators, and any that the model has of its own."""
        self.generators.seed(seed)

    @contextlib.contextmanager
    def keeping_generators(self) -> Iterator[None]:
        with self.generators.seeded(0):
            yield

    def train_apart(self, *, extrapolates: bool) -> Parameters:
        """For local steps, before anything else. It changes the placements of the state's items."""
        raise NotImplementedError

    def mean_among_parts(self, x: Any) -> Any:
        """Over the workers that divide a replica's work, by the framework's own means."""
        return x

    def adapted(self, position: Position) -> Position:
        """For one that has just been loaded."""
        return position

    def reserve_for_state(self) -> None:
        """A joiner does it before it enters, or the others would wait for its page faults."""
        fault_in(self.specs)

    def on_its_way(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, the script repeats code whose effects the state already has."""
        return contextlib.nullcontext()

    def read_only_parts(self) -> Mapping[str, Any]:
        """By name, the parts of the state that no micro-batch may change."""
        return {}

    def watch(self, where: str) -> Callable[[], None]:
        """The function raises if one of `read_only_parts` has changed since, and says `where`."""

        def digests() -> set[tuple[str, int]]:
            parts, pack = self.read_only_parts().items(), self.registry.codec.pack
            return {(name, digest_of(pack({name: part}))) for name, part in parts}

        def verify() -> None:
            if changed := digests() - before:
                raise RuntimeError(f"{min(changed)[0]} was changed {where}")

        before = digests()
        return verify

    def check_loop(self) -> None:
        """Raises if the script has changed something that a loop cannot follow."""

    def check_step(self) -> None:
        """As `check_loop`, but cheap."""

    def check_is_merged_state(self, *, is_updated: bool) -> None:
        """Raises if a local step's gradients or update are of a model that is never merged."""

    def settings_digest(self) -> int:
        """Of the learning rates and the like. Unless all workers have the same, they diverge."""
        return 0

    def hold_schedules(self) -> Callable[[], None]:
        """The function takes the learning rates and their schedulers back to where they are now."""
        return lambda: None

    def stopping_schedules(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, the last step's learning rates hold again, and no schedule moves on."""
        return contextlib.nullcontext()

    def mark(self) -> None:
        """A step begins, and the job may have to go back here."""

    def at_mark(self, *, may_be_updated: bool) -> contextlib.AbstractContextManager[bool]:
        """Yields whether, inside it, the state is surely what it was at the mark."""
        return contextlib.nullcontext(False)
