"""A prepared call is all of a call but its numbers and its name, so it is made once and cached."""

from collections.abc import Hashable

from ringfold import _native
from ringfold.collectives.requests import Collective, RankAndSize, Request
from ringfold.values.tree import Tree
from ringfold_protos.protocol.plan import Plan

MOST_CACHED = 512


class PreparedCall(_native.PreparedCall):
    """A request, compiled for one value's shapes and for the members that its caller knew of.

    The thread that has the turn owns `plan` and `programs`. The rest never changes.
    """

    def __init__(self, request: Request, tree: Tree, collective: Collective) -> None:
        self.request = request
        self.tree = tree
        self.collective = collective
        super().__init__(*collective.signature.named(None))
        self.plan: Plan | None = None
        """The plan that `programs` were lowered for."""
        self.programs: dict[Hashable, _native.Program] = {}
        self.results = _native.Results(
            [(each.shape, each.dtype) for each in collective.results or ()]
        )
        if tree.structure is None and tree.is_plain and not collective.rounds:
            result = collective.results[0] if collective.results else None
            shape, dtype = (result.shape, result.dtype) if result else ((), None)
            self.allow_native_use(
                collective.reads_input,
                collective.returns_input,
                collective.signature.summary(None),
                shape,
                dtype,
            )

    def named(self, name: str) -> tuple[bytes, str]:
        """Native code asks for the signature and the label of a call with a new name."""
        return self.collective.signature.named(name)

    @classmethod
    def compile(cls, request: Request, tree: Tree, place: RankAndSize) -> "PreparedCall":
        if not request.copies_values:
            tree.check_is_dense(request.word)
        return cls(request, tree, request.compile(tree, place))
