"""Runs every rank's schedule on symbols instead of numbers, and raises `Flaw` if it is wrong.

A slice is one element. Lanes only ever wait for links, and each direction of a link has one
reader and one writer, so every interleaving ends alike and it is enough to try one.
"""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

from ringfold.fold.forms import Form
from ringfold.schedules.steps import Input, Output, Peer, Scratch


class Flaw(AssertionError):
    pass


class Term(NamedTuple):
    """The fold of one element of the inputs of some ranks."""

    piece: int
    index: int
    ranks: frozenset
    finished: bool = False


class Outcome(NamedTuple):
    outputs: list
    """For each rank, a `Term` by (piece, index)."""
    sent: Counter
    """Slices, by sender, receiver and form."""


def run(schedules, *, window=1, as_the_pump=False):
    """Links hold one slice, and a step takes its sources before it waits to send.

    The pump instead starts a step only when it can finish it, and its links hold `window + 1`.
    """
    machine = _Machine(len(schedules), window + 1 if as_the_pump else 1, as_the_pump)
    lanes = [
        machine.lane(rank, (rank, number), steps, window)
        for rank, schedule in enumerate(schedules)
        for number, steps in enumerate(schedule)
    ]
    waiting = {lane: next(lane, None) for lane in lanes}
    while waiting := {lane: ready for lane, ready in waiting.items() if ready}:
        moved = False
        for lane, ready in waiting.items():
            while ready and ready():
                moved, ready = True, next(lane, None)
            waiting[lane] = ready
        if not moved:
            raise Flaw(f"{len(waiting)} lanes wait for ever")
    if any(machine.links.values()):
        raise Flaw("a slice is sent that nobody receives")
    return Outcome(machine.outputs, machine.sent)


class _Machine:
    def __init__(self, size, capacity, is_atomic):
        self.size, self.capacity, self.is_atomic = size, capacity, is_atomic
        self.links = defaultdict(deque)
        self.owners = {}
        self.outputs = [{} for _ in range(size)]
        self.sent = Counter()

    def lane(self, rank, name, steps, window):
        """Yields a condition whenever it has to wait."""
        scratch = {}
        longest = max((step.count for step in steps), default=0)
        for first in range(0, longest, window):
            for step in steps:
                for at in range(first, min(first + window, step.count)):
                    yield from self._step(rank, name, step, at, scratch)

    def _step(self, rank, name, step, at, scratch):
        peers = [[o for o in side if isinstance(o, Peer)] for side in (step.sources, step.targets)]
        incoming = {p: self._link(name, "reads", p.rank, rank, p.channel) for p in peers[0]}
        outgoing = {p: self._link(name, "writes", rank, p.rank, p.channel) for p in peers[1]}
        watched = outgoing.values() if self.is_atomic else ()
        yield lambda: all(incoming.values()) and all(len(link) < self.capacity for link in watched)

        terms = []
        for source in step.sources:
            if isinstance(source, Input):
                terms.append(Term(source.piece, source.start + at, frozenset([rank])))
                continue
            if isinstance(source, Output):
                form, term = Form.RAW, self.outputs[rank].get((source.piece, source.start + at))
            elif isinstance(source, Scratch):
                form, term = scratch.get((source.register, at), (None, None))
            else:
                form, term = incoming[source].popleft()
            if term is None or form is not source.form:
                raise Flaw(f"rank {rank} reads {source}, which holds {term} as {form}")
            terms.append(term)
        term = self._fold(terms, step.finishes)

        for target in step.targets:
            if target.form is Form.RAW and len(term.ranks) > 1 and not term.finished:
                raise Flaw(f"rank {rank} rounds a partial result")
            if isinstance(target, Scratch):
                scratch[target.register, at] = target.form, term
            elif isinstance(target, Peer):
                yield lambda link=outgoing[target]: len(link) < self.capacity
                outgoing[target].append((target.form, term))
                self.sent[rank, target.rank, target.form] += 1
            elif (place := (target.piece, target.start + at)) in self.outputs[rank]:
                raise Flaw(f"rank {rank} writes {place} twice")
            else:
                self.outputs[rank][place] = term

    def _fold(self, terms, finishes):
        term = terms[0]
        for other in terms[1:]:
            if term[:2] != other[:2] or term.ranks & other.ranks or term.finished or other.finished:
                raise Flaw(f"{term} is folded with {other}")
            term = term._replace(ranks=term.ranks | other.ranks)
        if finishes and (term.finished or len(term.ranks) < self.size):
            raise Flaw(f"{term} is finished too soon, or again")
        return term._replace(finished=True) if finishes else term

    def _link(self, lane, role, *key):
        if self.owners.setdefault((role, key), lane) != lane:
            raise Flaw(f"more than one lane {role} the link {key}")
        return self.links[key]
