"""What a loop that runs on a group tells the group's own threads, and takes over from them."""

import contextlib
from collections.abc import Callable, Iterator

from ringfold.process import supervision
from ringfold_protos.protocol.messages import Training


class Tenancy:
    """The loop's thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        self.steps = 0
        """How many the loop has finished, for the heartbeats."""
        self.minds_min_workers = False
        """Whether the loop pauses below `min_workers` by itself, so that calls need not fail."""
        self.report: Callable[[], Training | None] = lambda: None
        self._on_drain: Callable[[], None] | None = None

    @property
    def is_held(self) -> bool:
        return self._on_drain is not None

    @contextlib.contextmanager
    def held(self, on_drain: Callable[[], None], *, minds_min_workers: bool) -> Iterator[None]:
        earlier = self._on_drain, self.minds_min_workers, self.report
        self._on_drain, self.minds_min_workers = on_drain, minds_min_workers
        try:
            yield
        finally:
            self._on_drain, self.minds_min_workers, self.report = earlier

    def drain(self) -> None:
        """An operator has asked this worker to leave."""
        (self._on_drain or supervision.give_notice)()
