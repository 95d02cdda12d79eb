"""The collectives of plain Python values. Each gathers encoded bytes, whose lengths may differ."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ringfold.collectives.movements import AllGather
from ringfold.collectives.requests import Collective, RankAndSize, Request
from ringfold.collectives.signatures import Signature
from ringfold.values import objects
from ringfold.values.dtypes import Array
from ringfold.values.tree import Tree


@dataclass(frozen=True)
class AllGatherObject(Request):
    word = "all_gather_object"

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        return replace(AllGather(True).compile(tree, place), signature=Signature.of(self.word))

    @staticmethod
    def encoded(*values: Any) -> Array:
        """A line for each value, since JSON has no line break of its own."""
        lines = b"".join(objects.encode(value, "value") + b"\n" for value in values)
        return np.frombuffer(lines, np.uint8)

    @staticmethod
    def decoded(gathered: Array) -> list[Any]:
        return list(map(objects.decode, gathered.tobytes().splitlines()))


@dataclass(frozen=True)
class BroadcastObject(AllGatherObject):
    """Only the root contributes a value."""

    word = "broadcast_object"

    root: int

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        signature = Signature.of(self.word, root=place.checked_rank("root", self.root))
        return replace(super().compile(tree, place), signature=signature)
