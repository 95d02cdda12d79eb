"""How a run's founders come to one state: the newest checkpoint's, or else rank 0's."""

import logging
from typing import NamedTuple

from ringfold.api.communicator import Communicator, everyone
from ringfold.state.checkpoint_files import Damaged
from ringfold.state.checkpoints import Checkpoints, Key
from ringfold.state.handover import Handover
from ringfold.state.registry import Registry

logger = logging.getLogger("ringfold")

_NO_KEY = Key(-1, 0, 0)


class _Offer(NamedTuple):
    step: int
    item: int
    run: int
    has_problem: bool
    has_met_damage: bool


class _Answer(NamedTuple):
    is_yes: bool


class Founding:
    """Every founder takes the same path through this, since each turn depends only on a gather."""

    def __init__(
        self, communicator: Communicator, registry: Registry, checkpoints: Checkpoints | None
    ) -> None:
        self._communicator = communicator
        self._registry = registry
        self._checkpoints = checkpoints
        self._keys: list[Key] = []
        self._problem: Exception | None = None
        self._has_met_damage = False
        try:
            self._keys = checkpoints.keys() if checkpoints else []
        except (OSError, ValueError) as error:
            self._problem = error

    def run(self) -> Key | None:
        """Loads the state, and returns the checkpoint's key if it came from one."""
        communicator = self._communicator
        while True:
            (key, holder), handover = self._newest_whole(), Handover(self._registry)
            if key == _NO_KEY:
                handover.run(communicator, has_state=False)
                handover.load()
                return None
            has_read = holder == communicator.id and self._read(key, handover)
            if not self._has_every_shard("read", has_read):
                continue
            handover.run(communicator, has_state=has_read)
            # The reader may have been lost before it could send anything.
            if self._is_true_of_all("resumed", handover.received is not None):
                if has_read and self._checkpoints:
                    logger.warning("resuming from %s", self._checkpoints.path(key))
                handover.load()
                return key

    def _has_every_shard(self, name: str, has_own: bool) -> bool:
        answers = self._communicator.gather(name, _Answer(has_own)).values()
        return all(any(a.is_yes for a in shard) for shard in zip(*answers, strict=True))

    def _is_true_of_all(self, name: str, is_true: bool) -> bool:
        return all(a.is_yes for a in everyone(self._communicator.gather(name, _Answer(is_true))))

    def _newest_whole(self) -> tuple[Key, int]:
        """The newest of which some founder has each shard, and the first that has this one."""
        communicator, keys = self._communicator, self._keys
        index = communicator.replica.index if communicator.replica else 0
        while True:
            own = _Offer(*max(keys, default=_NO_KEY), bool(self._problem), self._has_met_damage)
            table = communicator.gather("checkpoints", own)
            if any(offer.has_problem for offer in everyone(table)):
                raise self._problem or ValueError(
                    "another founder cannot use its checkpoints: its own error says why"
                )
            by_shard = zip(*table.values(), strict=True)
            offers = [[Key(*offer[:3]) for offer in shard] for shard in by_shard]
            newest = min(map(max, offers))
            if newest == _NO_KEY and any(offer.has_met_damage for offer in everyone(table)):
                raise ValueError(
                    "every checkpoint is damaged, as the log says. To start afresh, move them away"
                )
            if newest == _NO_KEY:
                return newest, 0
            if all(max(shard) == newest for shard in offers):
                return newest, communicator.members[offers[index].index(newest)]
            keys = [key for key in keys if key <= newest]

    def _read(self, key: Key, handover: Handover) -> bool:
        assert self._checkpoints is not None
        try:
            handover.result(self._checkpoints.read(key, handover.allocate))
        except Damaged as damage:
            logger.error("the checkpoint %s is damaged: %s", self._checkpoints.path(key), damage)
            self._keys.remove(key)
            self._has_met_damage = True
        except ValueError as error:
            self._problem = error
        else:
            return True
        return False
