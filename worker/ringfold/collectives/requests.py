"""A request is what the user asked for. It compiles to a collective, which says how to do that.

Neither does any I/O. A collective names its arrays by their place in one row: the call's input
leaves, and then its output leaves.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from ringfold.collectives.pieces import Rows
from ringfold.collectives.signatures import Signature
from ringfold.fold.folds import Fold
from ringfold.lowering.transfers import Transfer, Wiring
from ringfold.values.dtypes import Spec
from ringfold.values.tree import Tree
from ringfold_protos.protocol.messages import Cause


@dataclass(frozen=True)
class RankAndSize:
    rank: int
    size: int

    def checked_rank(self, role: str, rank: Any) -> int:
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"{role} must be an integer, not {type(rank).__name__}")
        if not 0 <= rank < self.size:
            raise ValueError(f"{role} must be a rank from 0 to {self.size - 1}, not {rank}")
        return int(rank)


@dataclass(frozen=True)
class Round:
    """One program of a collective that has several. It has run when the generator goes on."""

    transfers: Callable[[], list[Transfer]]
    arrays: list[Any]
    key: Hashable = None
    """Rounds of one collective that have the same key, other than None, share their program."""
    is_last: bool = False
    """Whether the closing barrier may follow at once, in the same program."""


@dataclass(frozen=True)
class Pause:
    """Stands between rounds while the host is busy, so that the worker goes on answering events.

    A worker that could not report after a fault would be evicted as late.
    """

    seconds: float = 0.0


class Allocate(Protocol):
    def __call__(self, results: Sequence[Spec] | None, rows: Rows | None = None) -> list[Any]:
        """Finds memory for these results, and returns the call's row of arrays.

        `rows` are those that each rank is about to send, where they vary.
        """


class AttemptAborted(Exception):
    """This attempt at the call cannot go on. `suspects` are the places in the plan of the members
    that could not be reached."""

    def __init__(self, cause: Cause, suspects: Sequence[int] = (), problem: str = "") -> None:
        self.cause = cause
        self.suspects = suspects
        self.problem = problem


@dataclass(frozen=True)
class SmallCall:
    """A collective's form without a closing barrier, as `small` describes it."""

    sharing: Sequence[Transfer] = ()
    """They leave the same kept bytes on every worker. A barrier has none."""
    delivery: Sequence[Transfer] = ()
    """They make this worker's result from those bytes, and use no link."""


@dataclass(frozen=True)
class Collective:
    """A request, compiled for one value's shapes and one rank. It has `transfers` or `rounds`."""

    signature: Signature
    results: Sequence[Spec] | None = None
    """None where this rank gets no result."""
    transfers: Callable[[Wiring], list[Transfer]] = lambda wiring: []
    rounds: Callable[[Wiring, Allocate], Iterator[Round]] | None = None
    reads_input: bool = True
    returns_input: bool = False
    """Whether its result is its input unchanged, so that `out=x` needs no copy."""
    rows_vary: bool = False
    """Whether the length of each result's axis 0 is known only once the call runs."""
    plain_bytes: int = 0
    """The bytes that are sent straight from the caller's arrays. All ranks count the same."""
    reduced_bytes: int = 0
    """Those of an all-reduce, however they travel."""
    replicated_folds: Callable[[Wiring], list[Fold]] = lambda wiring: []
    """Those that every worker would run on every element, if all had the same machine code."""
    is_in_place: bool = False
    """Whether its output may be its input."""
    small: Callable[[Wiring], SmallCall | None] = lambda wiring: None
    """It takes the place of `transfers`. Either all ranks have one, or none has."""


@dataclass(frozen=True)
class Request:
    """The fields of a subclass are its collective's options, as the user passed them."""

    word: ClassVar[str]
    by_rank: ClassVar[bool] = True
    """Whether the meaning of the call depends on who has which rank."""
    takes_any_members: ClassVar[bool] = False
    """Whether it runs among whoever is left, whatever `on_loss` and `min_workers` say."""
    is_sync: ClassVar[bool] = False
    copies_values: ClassVar[bool] = False
    """Whether each result is one worker's whole value, and so means what that value meant."""

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        """Raises `TypeError` or `ValueError`, naming the leaf, if the call cannot be made."""
        return Collective(Signature.of(self.word))

    def for_leaves(self, indices: Sequence[int]) -> "Request":
        """The same request, for a tree of only these leaves."""
        return self


@dataclass(frozen=True)
class Barrier(Request):
    word = "barrier"
    by_rank = False

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        return Collective(Signature.of(self.word), small=lambda wiring: SmallCall())


@dataclass(frozen=True)
class Attach(Request):
    """A run's first call, which proves its links."""

    word = "attach"
    by_rank = False


@dataclass(frozen=True)
class SplitVote(Request):
    """Says that this worker's part of a `split` has succeeded so far."""

    word = "split"
    by_rank = False


@dataclass(frozen=True)
class Refused(Request):
    """Takes the number of a call that raised at once, so that workers who made it hear of that."""

    word = "refused"
    by_rank = False


@dataclass(frozen=True)
class OutOfDate(Request):
    """Stands for a call by rank that was made for members who have since changed."""

    word = "out of date"


@dataclass(frozen=True)
class Message(Request):
    """A `send` or a `recv`. Its two ends have the same signature."""

    word = "message"
    copies_values = True
    sends: bool

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        signature = Signature.of(self.word, tree.describe())
        return Collective(signature, None if self.sends else tree.specs, reads_input=self.sends)
