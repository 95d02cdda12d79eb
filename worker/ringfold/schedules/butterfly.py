"""All-reduces in a logarithmic number of rounds: in round h, place p pairs with p XOR 2^h.

The places are a power of two. With more ranks than that, the first few places stand for two
neighbouring ranks each: the even one folds in the odd one's input and later hands it the result.
Every fold is op(lower's, higher's), so both schedules give the bits of one balanced tree.
"""

from ringfold.fold.forms import Form
from ringfold.schedules.steps import (
    Input,
    Lane,
    Layout,
    Operand,
    Output,
    Peer,
    Schedule,
    Scratch,
    Step,
    alone,
    share,
)


class _Butterfly:
    def __init__(self, layout: Layout) -> None:
        self.rounds = layout.size.bit_length() - 1
        self.places = 1 << self.rounds
        self._doubled = layout.size - self.places
        rank = layout.rank
        self.twin = Peer(rank ^ 1) if rank < 2 * self._doubled else None
        self.sits_out = self.twin is not None and rank % 2 == 1
        self.place = rank // 2 if self.twin else rank - self._doubled

    def partner(self, round_: int) -> Peer:
        place = self.place ^ (1 << round_)
        return Peer(2 * place if place < self._doubled else place + self._doubled)

    def fold(self, round_: int, mine: Operand) -> tuple[Operand, Operand]:
        place = self.place ^ (1 << round_)
        has_folded = round_ > 0 or place < self._doubled
        theirs = self.partner(round_).carrying(Form.PARTIAL if has_folded else Form.RAW)
        return (mine, theirs) if self.place < place else (theirs, mine)

    def send(self, round_: int, count: int, mine: Operand) -> Step:
        return Step(count, (mine,), (self.partner(round_).carrying(mine.form),))


def halving_doubling(layout: Layout, length: int) -> Schedule:
    """Each round halves what a place works on, and then the finished chunks are doubled back."""
    if layout.size == 1:
        return alone(length, finishes=True)
    fly = _Butterfly(layout)
    chunks = [share(length, fly.places, chunk) for chunk in range(fly.places)]
    if fly.twin and fly.sits_out:
        return [_sit_out(fly.twin, chunks)]

    steps: Lane = []
    mine: list[Operand] = [Input(0, start) for start, _ in chunks]
    if fly.twin:
        for chunk, (_, count) in enumerate(chunks):
            steps.append(Step(count, (mine[chunk], fly.twin), (Scratch(chunk),)))
            mine[chunk] = Scratch(chunk)

    def kept(round_: int) -> range:
        """The chunks that agree with this place in every bit up to the round's."""
        return range(fly.place % (2 << round_), fly.places, 2 << round_)

    for round_ in range(fly.rounds):
        finishes = round_ == fly.rounds - 1
        for chunk in kept(round_):
            given = chunk ^ (1 << round_)
            start, count = chunks[chunk]
            target = Output(0, start) if finishes else Scratch(chunk)
            steps.append(fly.send(round_, chunks[given][1], mine[given]))
            steps.append(Step(count, fly.fold(round_, mine[chunk]), (target,), finishes))
            mine[chunk] = target
    for round_ in reversed(range(fly.rounds)):
        for chunk in kept(round_):
            taken = chunk ^ (1 << round_)
            mine[taken] = Output(0, chunks[taken][0])
            steps.append(fly.send(round_, chunks[chunk][1], mine[chunk]))
            steps.append(Step(chunks[taken][1], (fly.partner(round_),), (mine[taken],)))
    if fly.twin:
        steps += [Step(count, (Output(0, start),), (fly.twin,)) for start, count in chunks]
    return [steps]


def doubling(layout: Layout, length: int) -> Schedule:
    """Partners swap and fold the whole array: half the rounds, for arrays whose bytes are cheap."""
    if layout.size == 1:
        return alone(length, finishes=True)
    fly = _Butterfly(layout)
    if fly.twin and fly.sits_out:
        return [_sit_out(fly.twin, [(0, length)])]

    steps: Lane = []
    mine: Operand = Input()
    if fly.twin:
        steps.append(Step(length, (mine, fly.twin), (Scratch(),)))
        mine = Scratch()
    finished: tuple[Operand, ...] = (Output(), fly.twin) if fly.twin else (Output(),)
    for round_ in range(fly.rounds):
        finishes = round_ == fly.rounds - 1
        targets = finished if finishes else (Scratch(),)
        steps.append(fly.send(round_, length, mine))
        steps.append(Step(length, fly.fold(round_, mine), targets, finishes))
        mine = Scratch()
    return [steps]


def _sit_out(twin: Peer, chunks: list[tuple[int, int]]) -> Lane:
    sends = [Step(count, (Input(0, start),), (twin,)) for start, count in chunks]
    return sends + [Step(count, (twin,), (Output(0, start),)) for start, count in chunks]
