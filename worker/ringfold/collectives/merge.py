"""The call that merges a fragment of the model, under local steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ringfold import _native
from ringfold.collectives.exchange import table_transfers
from ringfold.collectives.reductions import AllReduce, Bucket
from ringfold.collectives.requests import Collective, RankAndSize, Request
from ringfold.collectives.signatures import Signature
from ringfold.lowering.transfers import Transfer, Wiring, size_of
from ringfold.schedules import choice, rewrites
from ringfold.values.dtypes import Array, Spec
from ringfold.values.tree import Tree


class MergeParts(NamedTuple):
    total: Array
    """Flat floats, which are summed."""
    table: Array
    siblings_table: Array | None
    """Both are as in an `Exchange`."""
    remainder: Array | None
    """Only its shape matters. Its result is what this worker's coding has left out of the sum."""


@dataclass(frozen=True)
class Merge(Request):
    word = "Elastic"
    by_rank = False
    takes_any_members = True

    compress: str | None
    record: str

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        reduction = _SumWithRemainder(compress=self.compress) if self.compress else AllReduce()
        total = reduction.of_leaves(tree, range(1))
        tables = table_transfers(tree, range(1, 2), range(2, len(tree.specs) - bool(self.compress)))
        signature = Signature.of(
            self.word, tree.describe(), compress=self.compress, record=self.record
        )
        return replace(
            total,
            signature=signature,
            transfers=lambda wiring: [*total.transfers(wiring), *tables(wiring)],
        )


@dataclass(frozen=True)
class _SumWithRemainder(AllReduce):
    """The exact sum is the result plus all the workers' remainders, which go to the last leaf."""

    compressions = ("bf16", "int8", "int4")

    def _fastest(self, wiring: Wiring, bucket: Bucket) -> choice.Algorithm:
        """In a ring, each worker codes each element at most once."""
        return choice.large_all_reduce(wiring.layout)

    def _transfer(self, wiring: Wiring, specs: Sequence[Spec], bucket: Bucket) -> Transfer:
        transfer, last = super()._transfer(wiring, specs, bucket), 2 * len(specs) - 1
        (result,) = transfer.outputs
        remainder = [(array if array < 0 else last, at, length) for array, at, length in result]
        return replace(
            transfer,
            schedule=rewrites.with_remainders(transfer.schedule),
            inputs=[*transfer.inputs, [(_native.ZEROS, 0, size_of(result))]],
            outputs=[result, remainder],
        )
