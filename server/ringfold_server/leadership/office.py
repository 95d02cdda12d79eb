"""The right to write the store, as the shell sees it."""

from typing import NamedTuple, Protocol

from ringfold_server.storage.store import Store


class Standing(NamedTuple):
    term: int
    """0 unless it leads, as far as it knows."""
    leader: str = ""
    """The address of the one that does, if they were elected."""
    store: str = ""
    """Equal for coordinators that share one."""
    doubt: str = ""
    """Why it cannot be sure of these. Another may lead by now."""
    lease: int = 0

    @property
    def tenure(self) -> tuple[int, int]:
        """A term's number alone can come again, once etcd has lost its data."""
        return self.term, self.lease


class Office(Protocol):
    @property
    def standing(self) -> Standing:
        """Raises `StoreError` if it could never lead."""

    def store_of(self, term: int) -> Store:
        """The caller closes it."""

    def resign(self) -> None:
        """For good."""


class Sole:
    """A coordinator with a store of its own leads for as long as it lives."""

    def __init__(self, store: Store, identity: str) -> None:
        self.standing, self._store = Standing(1, store=identity), store

    def store_of(self, term: int) -> Store:
        return self._store

    def resign(self) -> None:
        """Nobody is waiting."""
