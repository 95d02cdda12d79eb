"""A prepared call is all of a call but its numbers and its name, so it is made once and cached."""

import functools
from collections.abc import Hashable
from typing import Any

from ringfold import _native
from ringfold.collectives.requests import RankAndSize, Request
from ringfold.values.tree import Tree
from ringfold_protos.protocol.plan import Plan

MOST_CACHED = 512


class PreparedCall(_native.PreparedCall):
    """A request, compiled for one value's shapes and for the members that its caller knew of.

    The thread that has the turn owns `plan` and `programs`. The rest never changes.
    """

    def __init__(self, request: Request, tree: Tree, place: RankAndSize) -> None:
        self.request = request
        self.tree = tree
        self.collective = collective = request.compile(tree, place)
        super().__init__(*collective.signature.named(None))
        self.plan: Plan | None = None
        """The plan that `programs` were lowered for."""
        self.programs: dict[Hashable, _native.Program] = {}
        is_one_array = tree.structure is None and tree.is_plain
        if is_one_array and collective.results and not collective.rounds:
            self.set_result(collective.results[0].shape, collective.results[0].dtype)


class Entry:
    """A place in the cache, which is empty until its first user has prepared the call."""

    prepared: PreparedCall | None = None

    def __init__(self, *key: Any) -> None:
        pass


def new_cache() -> "functools._lru_cache_wrapper[Entry]":
    """Call it with a key to get that key's entry. Any thread may.

    The key includes the types of its parts, or `root=1.0` would find the entry for `root=1` and
    skip validation.
    """
    return functools.lru_cache(maxsize=MOST_CACHED, typed=True)(Entry)
