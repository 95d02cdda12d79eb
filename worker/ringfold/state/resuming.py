"""How a run's founders come to one state: the newest checkpoint's, or else rank 0's."""

import logging
from typing import NamedTuple

from ringfold.api.communicator import Communicator, everyone
from ringfold.state.checkpoints import Checkpoints
from ringfold.state.folder import Key
from ringfold.state.handover import Handover
from ringfold.state.registry import Registry

logger = logging.getLogger("ringfold")

_NO_KEY = Key(-1, 0, 0, 0)
_AFRESH = "To start afresh, move the checkpoints away"


class _Offer(NamedTuple):
    step: int
    stage: int
    balance: int
    run: int
    has_problem: bool
    has_met_damage: bool = False
    has_finished_files: bool = False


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
        self._has_lost_reader = False
        try:
            self._keys = checkpoints.keys() if checkpoints else []
        except (OSError, ValueError) as error:
            self._problem = error

    def run(self) -> Key | None:
        """Loads the state, and returns the checkpoint's key if it came from one."""
        communicator = self._communicator
        while True:
            key, holder = self._newest_whole()
            # If an unfinished checkpoint fails, the job may yet start from the script's own state.
            is_finished = self._checkpoints is None or self._checkpoints.is_finished(key)
            handover = Handover(self._registry, in_place=is_finished)
            if key == _NO_KEY:
                handover.run(communicator, has_state=False)
                handover.load()
                return None
            has_read = holder == communicator.id and self._read(key, handover)
            if self._has_every_shard("read", has_read):
                handover.run(communicator, has_state=has_read)
                # If the reader was lost first, what has come is another founder's initial state.
                if self._is_true_of_all("resumed", holder in communicator.members):
                    if has_read and self._checkpoints:
                        logger.warning("resuming from %s", self._checkpoints.url_of(key))
                    handover.load()
                    return key
            self._has_lost_reader |= holder not in communicator.members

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
            table = communicator.gather("checkpoints", self._offer(max(keys, default=_NO_KEY)))
            if any(offer.has_problem for offer in everyone(table)):
                raise self._problem or ValueError(
                    "another founder cannot use its checkpoints: its own error says why"
                )
            by_shard = zip(*table.values(), strict=True)
            offers = [[Key(*offer[:4]) for offer in shard] for shard in by_shard]
            newest = min(map(max, offers))
            if all(max(shard) == newest for shard in offers):
                if newest == _NO_KEY:
                    self._check_can_start_afresh(list(everyone(table)))
                return newest, communicator.members[offers[index].index(newest)]
            if keys and max(keys) > newest and self._checkpoints:
                name = self._checkpoints.url_of(max(keys))
                logger.warning("the checkpoint %s is skipped: it lacks a shard", name)
            keys = self._keys = [key for key in keys if key <= newest]

    def _offer(self, key: Key) -> _Offer:
        findings = self._checkpoints.findings if self._checkpoints else ()
        return _Offer(*key, bool(self._problem), *findings)

    def _check_can_start_afresh(self, offers: list[_Offer]) -> None:
        """Only a job whose first checkpoint was cut short may, though it has files."""
        if any(offer.has_met_damage for offer in offers):
            raise ValueError(
                f"every checkpoint is damaged. Restore the files that the log names. {_AFRESH}"
            )
        if self._has_lost_reader:
            raise ValueError("the only founder that had a checkpoint was lost. Start the job again")
        if any(offer.has_finished_files for offer in offers):
            raise ValueError(
                "no checkpoint has all its shards where they are needed. Each worker needs its "
                f"own, or all of them if a replica's size has changed. {_AFRESH}"
            )

    def _read(self, key: Key, handover: Handover) -> bool:
        assert self._checkpoints is not None
        try:
            if self._checkpoints.read(key, handover):
                return True
            self._keys.remove(key)
        except (OSError, ValueError) as error:
            self._problem = error
        return False
