"""How a run's founders come to one state: the newest checkpoint's, or else rank 0's."""

import logging
import math
from collections.abc import Callable

from ringfold.elastic.checkpoint_files import Damaged
from ringfold.elastic.checkpoints import Checkpoints, Key
from ringfold.elastic.exchange import Exchange
from ringfold.elastic.handover import Handover

logger = logging.getLogger("ringfold")

_NO_KEY = Key(-1, 0)


class Founding:
    """Every founder takes the same path through this, since each turn depends only on a poll."""

    def __init__(
        self, exchange: Exchange, handover: Handover, checkpoints: Checkpoints | None, index: int
    ) -> None:
        self._exchange = exchange
        self._handover = handover
        self._checkpoints = checkpoints
        self._index = index
        self._keys: list[Key] = []
        self._problem: Exception | None = None
        self._has_met_damage = False
        try:
            self._keys = checkpoints.keys() if checkpoints else []
        except (OSError, ValueError) as error:
            self._problem = error

    def run(self, sync: Callable[[bool], None]) -> None:
        """`sync` is told whether this worker has the state to give."""
        while True:
            key, holder = self._newest_whole()
            if key == _NO_KEY:
                sync(False)
                return
            has_read = holder == self._exchange.rank and self._read(key)
            if not self._exchange.poll("read", [has_read])[0].any(axis=0).all():
                continue
            sync(has_read)
            # The holder may have been lost before it could send anything.
            if self._exchange.poll("resumed", [self._pending_step == key.step])[0].all():
                if has_read and self._checkpoints:
                    logger.warning("resuming from %s", self._checkpoints.path(key))
                return
            self._handover.pending = None

    @property
    def _pending_step(self) -> int | None:
        pending = self._handover.pending
        return pending.step if pending and pending.terms else None

    def _newest_whole(self) -> tuple[Key, int]:
        """The newest of which some founder has each shard, and the first rank that has this one."""
        bound: tuple[float, float] = (math.inf, 0)
        while True:
            offer = max((key for key in self._keys if key <= bound), default=_NO_KEY)
            row = [*offer, self._problem is not None, self._has_met_damage]
            table = self._exchange.poll("checkpoints", row)[0].astype(int)
            if table[..., 2].any():
                raise self._problem or ValueError(
                    "another founder cannot use its checkpoints: its own error says why"
                )
            offers = [[Key(*each[:2]) for each in shard] for shard in table.swapaxes(0, 1).tolist()]
            bound = key = min(map(max, offers))
            if key == _NO_KEY and table[..., 3].any():
                raise ValueError(
                    "every checkpoint is damaged, as the log says. To start afresh, move them away"
                )
            if key == _NO_KEY:
                return key, 0
            if all(max(shard) == key for shard in offers):
                return key, offers[self._index].index(key)

    def _read(self, key: Key) -> bool:
        assert self._checkpoints is not None
        try:
            self._handover.result(self._checkpoints.read(key, self._handover.allocate))
        except Damaged as damage:
            logger.error("the checkpoint %s is damaged: %s", self._checkpoints.path(key), damage)
            self._keys.remove(key)
            self._has_met_damage = True
        except ValueError as error:
            self._problem = error
        else:
            return True
        return False
