"""The calls that make up a step of `Elastic`. Each runs among whoever is left."""

from dataclasses import dataclass, replace

from ringfold.collectives import tables
from ringfold.collectives.movements import broadcast_schedule
from ringfold.collectives.pieces import whole
from ringfold.collectives.reductions import AllReduce
from ringfold.collectives.requests import Collective, RankAndSize, Request
from ringfold.collectives.signatures import Signature
from ringfold.lowering.transfers import Transfer, Wiring, among_siblings, size_of
from ringfold.values.tree import Tree


@dataclass(frozen=True)
class StepReduce(AllReduce):
    word = "Elastic"
    takes_any_members = True


@dataclass(frozen=True)
class SiblingsReduce(StepReduce):
    """Among the workers of this one's replica."""

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        reduction = super().compile(tree, place)
        return replace(
            reduction,
            transfers=lambda wiring: among_siblings(reduction.transfers(wiring.within_replica)),
            plain_bytes=0,
            replicated_folds=lambda wiring: [],
        )


@dataclass(frozen=True)
class FromFirst(Request):
    """A broadcast from whoever has rank 0 when it runs."""

    word = "Elastic"
    by_rank = False
    takes_any_members = True
    copies_values = True

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        specs, leaves = tree.specs, range(len(tree.specs))
        given, result = whole(specs, leaves), whole(specs, leaves, len(specs))

        def transfers(wiring: Wiring) -> list[Transfer]:
            return [Transfer(broadcast_schedule(wiring, size_of(given), 0), [given], [result])]

        return Collective(Signature.of(self.word, tree.describe(), root=0), specs, transfers)


@dataclass(frozen=True)
class Poll(Request):
    """Gathers a row from every worker of the run. Its rounds are those of `tables.gather_rows`."""

    word = "Elastic"
    by_rank = False
    takes_any_members = True

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        tables.compile_kernels()
        return Collective(Signature.of(self.word), reads_input=False)
