"""A collective is all of a call but its numbers, so it is built once and cached."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ringfold.execution.executor import Executor
from ringfold.execution.lowering import Piece, Runnable, Site, Transfer, lower
from ringfold.values.dtypes import Array, Spec
from ringfold.values.out import Out
from ringfold.values.pool import allocate
from ringfold.values.tree import Tree
from ringfold_protos.limits import MAX_NAME_LENGTH
from ringfold_protos.messages import SIGNATURE_BYTES


@dataclass(frozen=True)
class Seat:
    """The caller's rank and the group's size, as the caller was last told."""

    rank: int
    size: int

    def checked_rank(self, role: str, rank: Any) -> int:
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"{role} must be an integer, not {type(rank).__name__}")
        if not 0 <= rank < self.size:
            raise ValueError(f"{role} must be a rank from 0 to {self.size - 1}, not {rank}")
        return int(rank)


class Collective:
    """The arrays of a call are numbered in one row: its input leaves, then its output leaves."""

    word: ClassVar[str]
    by_rank: ClassVar[bool] = True
    """Whether the meaning of the call depends on who has which rank."""
    is_sync: ClassVar[bool] = False

    tree: Tree
    results: list[Spec] | None = None
    """None where this rank gets no result."""
    reads_input = True
    rows_vary = False
    """Whether the length of each result's axis 0 is known only once the call runs."""

    def __init__(self, name: str | None, leaves: Iterable[str], **options: object) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if name is not None and len(name) > MAX_NAME_LENGTH:
            raise ValueError(f"name must have at most {MAX_NAME_LENGTH} characters")
        options["name"] = None if name is None else str(name)
        shown = ", ".join(f"{key}={value!r}" for key, value in options.items() if value is not None)
        self.label = f"{self.word} {name!r}" if name else self.word
        self.description = (f"{self.word}({shown})", *leaves)
        text = "\n".join(self.description).encode(errors="backslashreplace")
        self.signature = hashlib.blake2b(text, digest_size=SIGNATURE_BYTES).digest()
        self.padding: list[Array] = []
        """Arrays of its own, which are numbered after the call's."""
        self._lowered: tuple[Site, Runnable] | None = None

    def transfers(self, site: Site) -> list[Transfer]:
        return []

    def signed_bytes(self) -> int:
        """Those that are sent as they lie. The signature makes it the same on every rank."""
        return sum(spec.nbytes for spec in self.tree.specs) if hasattr(self, "tree") else 0

    def run(self, call: "Call", executor: Executor) -> None:
        """One attempt. The outputs are the call's before it can be held."""
        lowered = self._lowered
        if lowered is None or lowered[0] is not executor.site:
            site = executor.site
            lends_pages = self.signed_bytes() >= site.tuning.lends_pages_from
            lowered = self._lowered = (
                site,
                lower(site, self.transfers(site), lends_pages=lends_pages),
            )
        executor.run(lowered[1], call.arrays(self.results) + self.padding)


class Call:
    """One use of a collective."""

    __slots__ = ("collective", "inputs", "leaves", "out", "outputs", "told")

    def __init__(self, collective: Collective, leaves: list[Any], out: Any, told: int) -> None:
        self.collective = collective
        self.leaves = leaves
        self.told = told
        """The membership that its caller was last told of."""
        self.inputs: list[Any] = [None] * len(leaves)
        if leaves and collective.reads_input:
            self.inputs = collective.tree.to_host(leaves)
        self.outputs: list[Array] | None = None
        self.out = None
        if out is not None and collective.results is not None:
            self.out = Out(out, collective.tree, self.inputs)
            self.out.check(collective.results, any_rows=collective.rows_vary)

    def arrays(self, results: list[Spec] | None) -> list[Any]:
        """Finds memory for the results, and returns all the arrays that the pump works on."""
        if results is None:
            return self.inputs
        if self.out is None:
            self.outputs = list(map(allocate, results))
        else:
            views = [self.out.in_place(index, spec) for index, spec in enumerate(results)]
            pairs = zip(views, results, strict=True)
            self.outputs = [allocate(spec) if view is None else view for view, spec in pairs]
        return self.inputs + self.outputs

    def value(self) -> Any:
        """What the caller gets, once the call has committed."""
        if self.outputs is None:
            return None
        if self.out is not None:
            return self.out.fill(self.outputs)
        return self.collective.tree.from_host(self.outputs, self.leaves)


class Barrier(Collective):
    word = "barrier"
    by_rank = False

    def __init__(self, tree: Tree | None, seat: Seat | None, name: str | None) -> None:
        super().__init__(name, ())


class Refused(Collective):
    """Takes the number of a call that raised at once, so that workers who made it hear of that."""

    word = "refused"
    by_rank = False

    def __init__(self, word: str, error: Exception) -> None:
        super().__init__(None, ())
        self.description = (f"{word}, which raised {type(error).__name__}: {error}",)


class OutOfDate(Collective):
    """Stands for a call by rank whose caller has yet to be told that the members changed."""

    word = "out of date"

    def __init__(self, word: str) -> None:
        super().__init__(None, ())
        self.label = word


def whole(specs: Sequence[Spec], indices: Iterable[int], first: int = 0) -> Piece:
    """The leaves at `indices`, end to end. Leaf 0 is number `first` among the call's arrays."""
    return [(first + index, 0, specs[index].nbytes) for index in indices]


def by_rows(
    specs: Sequence[Spec], rows: Sequence[Sequence[int]], indices: Iterable[int], first: int = 0
) -> list[Piece]:
    """A piece for each rank j, made of the next `rows[j][leaf]` rows of each leaf."""
    offsets = dict.fromkeys(indices, 0)
    pieces: list[Piece] = []
    for counts in rows:
        lengths = {index: counts[index] * specs[index].row.nbytes for index in offsets}
        pieces.append([(first + index, offsets[index], lengths[index]) for index in offsets])
        offsets = {index: offset + lengths[index] for index, offset in offsets.items()}
    return pieces


def size_of(piece: Piece) -> int:
    return sum(length for _, _, length in piece)


def require_axis(tree: Tree, length: int | None = None, why: str = "") -> None:
    """Every leaf must have an axis 0, and one of `length` rows if that is given."""
    for path, spec in zip(tree.paths, tree.specs, strict=True):
        if not spec.shape:
            raise ValueError(f"{path}: a 0-d value has no axis 0")
        if length is not None and spec.shape[0] != length:
            raise ValueError(f"{path}: axis 0 has {spec.shape[0]} rows, but {why}")
