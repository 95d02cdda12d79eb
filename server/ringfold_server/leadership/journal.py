"""Keeps back what a leader would say until the store has all that it wrote before."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from ringfold_server.runs.steps import Write

T = TypeVar("T")


class Journal(Generic[T]):
    """Steps that come during one write share the next."""

    def __init__(self) -> None:
        self.is_writing = False
        self.unwritten: list[Write] = []
        self._free: list[T] = []
        self._after_this_write: list[T] = []
        self._after_next_write: list[T] = []

    @property
    def is_settled(self) -> bool:
        return not (self.is_writing or self.unwritten)

    def add(self, writes: Iterable[Write], words: Iterable[T]) -> None:
        self.unwritten += writes
        if self.unwritten:
            self._after_next_write += words
        elif self.is_writing:
            self._after_this_write += words
        else:
            self._free += words

    def begin_write(self) -> list[Write]:
        writes, self.unwritten, self.is_writing = self.unwritten, [], True
        self._after_this_write, self._after_next_write = self._after_next_write, []
        return writes

    def end_write(self) -> None:
        self._free += self._after_this_write
        self._after_this_write, self.is_writing = [], False

    def release(self) -> list[T]:
        """What may now be said, in order."""
        words, self._free = self._free, []
        return words
