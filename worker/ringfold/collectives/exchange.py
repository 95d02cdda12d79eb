"""The requests behind a `Communicator`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ringfold.collectives import tables
from ringfold.collectives.movements import broadcast_schedule
from ringfold.collectives.pieces import whole
from ringfold.collectives.reductions import AllReduce
from ringfold.collectives.requests import Collective, RankAndSize, Request
from ringfold.collectives.signatures import Signature
from ringfold.lowering.transfers import Transfer, Wiring, among_siblings, size_of
from ringfold.values.tree import Tree


class Parts(NamedTuple):
    """The value of an `Exchange`. Each part is a pytree."""

    mean: Any = None
    union: Any = None
    """Flags, which are joined by OR."""
    copied: Any = None
    """Every worker gets the root's."""
    table: Any = None
    """As in `tables`, it is zero outside this worker's row."""
    siblings_table: Any = None
    """Only its shape matters. With replicas, its result is the table of the whole run."""


@dataclass(frozen=True)
class Exchange(Request):
    """Several collectives in one call, which thus have one outcome and one closing barrier."""

    word = "Elastic"
    by_rank = False
    takes_any_members = True

    compress: str | None = None
    root: int = 0
    """If workers are lost meanwhile, it is whoever has that rank by then, or else the last."""
    record: str | None = None
    """Says what the table's rows hold."""

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        assert tree.structure is not None
        specs, parts = tree.specs, tree.structure.treedef.children()
        ends = itertools.accumulate((part.num_leaves for part in parts), initial=0)
        leaves = Parts(*itertools.starmap(range, itertools.pairwise(ends)))
        mean = AllReduce("mean", compress=self.compress).of_leaves(tree, leaves.mean)
        union = AllReduce("or").of_leaves(tree, leaves.union)
        records = table_transfers(tree, leaves.table, leaves.siblings_table)

        def transfers(wiring: Wiring) -> list[Transfer]:
            found = [*mean.transfers(wiring), *union.transfers(wiring)]
            if leaves.copied:
                given, result = (whole(specs, leaves.copied, first) for first in (0, len(specs)))
                root = min(self.root, wiring.layout.size - 1)
                schedule = broadcast_schedule(wiring, size_of(given), root)
                found.append(Transfer(schedule, [given], [result]))
            return found + records(wiring)

        root = self.root if leaves.copied else None
        options = {"compress": self.compress, "root": root, "record": self.record}
        signature = Signature.of(self.word, tree.describe(), **options)
        return replace(mean, signature=signature, transfers=transfers)


def table_transfers(
    tree: Tree, table: range, siblings_table: range
) -> Callable[[Wiring], list[Transfer]]:
    """For the leaves of a call that are as the last two of `Parts`."""
    first, second = (AllReduce("or").of_leaves(tree, each) for each in (table, siblings_table))
    first_result = [whole(tree.specs, table, len(tree.specs))]

    def transfers(wiring: Wiring) -> list[Transfer]:
        siblings = among_siblings(second.transfers(wiring.within_replica))
        return [*first.transfers(wiring), *(replace(t, inputs=first_result) for t in siblings)]

    return transfers


@dataclass(frozen=True)
class StrictExchange(Exchange):
    """After a loss, it follows `on_loss` and `min_workers` as `all_reduce` does."""

    word = "all_reduce"
    takes_any_members = False


@dataclass(frozen=True)
class SiblingsMean(AllReduce):
    """Among the workers of this one's replica."""

    word = "Elastic"
    takes_any_members = True

    op: str = "mean"

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        reduction = super().compile(tree, place)
        return Collective(
            reduction.signature,
            reduction.results,
            lambda wiring: among_siblings(reduction.transfers(wiring.within_replica)),
        )


@dataclass(frozen=True)
class Table(Request):
    """Gathers something from every worker of the run. Its rounds are among those of `tables`."""

    word = "Elastic"
    by_rank = False
    takes_any_members = True

    record: str | None = None

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        tables.compile_kernels()
        return Collective(Signature.of(self.word, record=self.record), reads_input=False)
