"""A log of entries of any size in etcd, which only the leader can extend.

    leader            who leads, under its lease. The revision that made it is the term
    head              the number of the last whole entry
    log:ENTRY:PART    a part of an entry, which counts only once `head` has reached it

A lease alone stops no write: its holder can be frozen past its end. So each transaction requires
that `leader` is still of this term. It also requires `head` to be where it was, because a request
that timed out can still arrive after its repetition and after the next entry.

No key has a slash, so one store's prefix may lie within another's.
"""

import itertools

from ringfold_server.storage.etcd.keys import Created, Delete, Holds, Keys, Put
from ringfold_server.storage.store import Deposed, StoreError

LEADER, _HEAD = b"leader", b"head"
# By default, etcd takes 1.5 MiB in a request and 128 operations in a transaction. These have 3.
_PART_BYTES = 256 << 10


class Log:
    def __init__(self, keys: Keys, term: int) -> None:
        self._keys, self._term = keys, term
        self._head = 0
        self._first_revision = 0
        """That of the oldest entry."""

    def read(self) -> list[bytes]:
        """Call it once, before any other method."""
        head = self._keys.get(_HEAD)
        if head and not head.value.isdigit():
            raise StoreError(f"{self._keys.name} holds other keys: use another prefix")
        self._head = int(head.value) if head else 0
        pairs = self._keys.scan(_key(0), _key(self._head + 1))
        # An earlier leader may have left parts of the next entry. This also proves that no later
        # one has changed anything during the scan.
        self._transact([Delete(_key(self._head + 1), _key(self._head + 2))])
        self._first_revision = pairs[0].created if pairs else 0
        entries = {
            key: b"".join(part.value for part in parts)
            for key, parts in itertools.groupby(pairs, lambda pair: pair.key[: len(_key(0))])
        }
        numbers = range(self._head - max(len(entries), bool(head)) + 1, self._head + 1)
        if list(entries) != list(map(_key, numbers)):
            raise ValueError("an entry is missing")
        return list(entries.values())

    def append(self, entry: bytes, *, replaces_all: bool = False) -> None:
        number = self._head + 1
        *earlier, last = (
            Put(_key(number) + b"%06x" % part, entry[start : start + _PART_BYTES])
            for part, start in enumerate(range(0, len(entry), _PART_BYTES))
        )
        for put in earlier:
            self._transact([put])
        deletions = [Delete(_key(0), _key(number))] if replaces_all else []
        self._transact([last, Put(_HEAD, b"%d" % number), *deletions])
        self._head = number
        if replaces_all:
            self._compact(last.key)

    def _compact(self, newest_key: bytes) -> None:
        """It stays a snapshot behind, since compaction also affects etcd's other clients."""
        if self._first_revision:
            self._keys.compact(self._first_revision)
        newest = self._keys.get(newest_key)
        self._first_revision = newest.created if newest else 0

    def _transact(self, changes: list[Put | Delete]) -> None:
        if self._keys.transact(self._conditions(), changes):
            return
        head, leader = self._keys.get(_HEAD), self._keys.get(LEADER)
        if leader is None or leader.created != self._term:
            raise Deposed
        has_earlier_try_succeeded = head is not None and Put(_HEAD, head.value) in changes
        if not has_earlier_try_succeeded:
            raise StoreError(f"something other than a coordinator has changed {self._keys.name}")

    def _conditions(self) -> list[Created | Holds]:
        at_head = Holds(_HEAD, b"%d" % self._head) if self._head else Created(_HEAD, 0)
        return [Created(LEADER, self._term), at_head]


def _key(entry: int) -> bytes:
    return b"log:%016x:" % entry
