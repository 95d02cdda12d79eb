"""What the store and the election ask of etcd. The simulation has a model of it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Pair(NamedTuple):
    key: bytes
    value: bytes
    created: int
    """The revision."""
    lease: int


class Created(NamedTuple):
    """A condition. A key that does not exist has the revision 0."""

    key: bytes
    revision: int


class Holds(NamedTuple):
    """A condition, which a key that does not exist never meets."""

    key: bytes
    value: bytes


class Put(NamedTuple):
    key: bytes
    value: bytes
    lease: int = 0


class Delete(NamedTuple):
    start: bytes
    end: bytes


class Unavailable(Exception):
    """No member of etcd has said that it carried out the request. One may yet do so."""

    def __init__(self, cause: str, *, is_refusal: bool = False) -> None:
        super().__init__(cause)
        self.is_refusal = is_refusal
        """Whether the credentials are at fault."""


class Keys(Protocol):
    """Reads are linearizable, and all keys are relative to the store's prefix."""

    name: str
    problem: str
    """Why the last request has failed or is still being tried."""

    def get(self, key: bytes) -> Pair | None: ...

    def scan(self, start: bytes, end: bytes) -> Sequence[Pair]: ...

    def transact(
        self, conditions: Sequence[Created | Holds], changes: Sequence[Put | Delete]
    ) -> bool:
        """Returns whether all the conditions held. A request that is tried again may not."""

    def compact(self, revision: int) -> None: ...

    def grant(self, seconds: int) -> int: ...

    def renew(self, lease: int) -> bool:
        """Returns False if it has expired."""

    def revoke(self, lease: int) -> None: ...

    def close(self) -> None:
        """Any thread may call it. A request that is under way then raises `Unavailable`."""
