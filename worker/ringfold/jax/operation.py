"""A collective as it stands in a traced program."""

from dataclasses import dataclass, replace

from ringfold.calls.call import Call, out_of_date_call
from ringfold.calls.prepared import PreparedCall
from ringfold.collectives.movements import Broadcast, Permute
from ringfold.collectives.reductions import AllReduce, Reduce
from ringfold.collectives.requests import RankAndSize, Request
from ringfold.member.dispatcher import Dispatcher
from ringfold.values.dtypes import Spec
from ringfold.values.tree import Structure, flatten


@dataclass(frozen=True)
class Operation:
    """The parameter of the primitive."""

    dispatcher: Dispatcher
    place: RankAndSize
    membership: int
    """With `place`, what the caller had acknowledged when a call by rank was traced."""
    request: Request
    name: str | None
    structure: Structure
    rows: tuple[int, ...] | None = None
    """Of each result, where the inputs' rows are joined."""

    def __str__(self) -> str:
        return self.request.word

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of a result depends only on that element of the inputs."""
        return isinstance(self.request, AllReduce | Broadcast | Permute | Reduce)

    @property
    def is_rehearsal(self) -> bool:
        return self.dispatcher.rehearses(self.request)

    def prepared_for(self, inputs: list[Spec]) -> PreparedCall:
        """Raises, naming the leaf, if the call cannot be made."""
        return self.dispatcher.prepare_traced(self.request, inputs, self.structure, self.place)

    def outputs_for(self, inputs: list[Spec]) -> list[Spec]:
        results = self.prepared_for(inputs).collective.results
        if self.rows is None:
            return list(results or inputs)
        return [spec.row.stacked(rows) for spec, rows in zip(inputs, self.rows, strict=True)]

    def unless_out_of_date(self, call: Call) -> Call:
        """`call`, or one that fails in its place if it was compiled for another rank or size."""
        place = self.dispatcher.place_in(self.dispatcher.acknowledged_plan)
        if not call.by_rank or place == self.place:
            return call
        return out_of_date_call(
            self.membership,
            f"{call.label}, compiled for rank {self.place.rank} of {self.place.size} and run as "
            f"rank {place.rank} of {place.size}: call the jitted function's clear_cache()",
        )

    def on_leaves(self, count: int, request: Request) -> "Operation":
        """A derivative's call, which takes a list of the leaves that have one."""
        return replace(self, request=request, structure=flatten([0] * count)[1], rows=None)
