"""Rewrites that apply to any schedule."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from ringfold.fold.forms import BLOCK_ELEMENTS, Form
from ringfold.schedules.steps import (
    Input,
    Lane,
    Operand,
    Output,
    Peer,
    RemainderOutput,
    Schedule,
    Scratch,
    Step,
    channel_of,
    share,
)
from ringfold_protos.limits import MAX_SUBCHUNKS


def compressed(schedule: Schedule, is_far: Callable[[int], bool] = lambda rank: True) -> Schedule:
    """Codes what an all-reduce sends. Partial results are coded only for the ranks that are far.

    A finished chunk is coded once, travels as it is, and is decoded by everyone, its owner
    included. That is what gives every worker the same bits.
    """
    return [_compress(lane, is_far) for lane in schedule]


def _compress(lane: Lane, is_far: Callable[[int], bool]) -> Lane:
    registers = (Scratch(index, Form.CODED) for index in itertools.count(_free_register(lane)))
    passing = next(registers)
    resent = (source for step in lane for source in step.sources if isinstance(source, Output))
    kept: dict[Operand, Scratch] = dict(zip(dict.fromkeys(resent), registers, strict=False))

    def coded(operand: Operand, is_finished: bool = True) -> Operand:
        if isinstance(operand, Output):
            return kept.get(operand, passing)
        if isinstance(operand, Peer) and (is_finished or is_far(operand.rank)):
            return operand.carrying(Form.CODED)
        return operand

    steps = []
    for step in lane:
        outputs = [target for target in step.targets if isinstance(target, Output)]
        sources = [coded(source, bool(outputs) and not step.finishes) for source in step.sources]
        targets = tuple(coded(target, bool(outputs)) for target in step.targets)
        # Sums commute exactly, and with the coded term first, fewer kernels need compiling.
        sources.sort(key=lambda source: source.form is not Form.CODED)
        steps.append(replace(step, sources=tuple(sources), targets=targets))
        steps += [Step(step.count, (coded(output),), (output,)) for output in outputs]
    return steps


def with_remainders(schedule: Schedule) -> Schedule:
    """For a compressed ring of sums. Output 1 gets what this rank's coding leaves out.

    Input 1 must be zeros, which stand for what it passes on without coding.
    """

    def noting(step: Step, exact: Scratch) -> list[Step]:
        own = next((source for source in step.sources if isinstance(source, Input)), None)
        if own is None:
            return [step]
        if step.targets[0].form is not Form.CODED:
            return [step, Step(step.count, (Input(1, own.start),), (Output(1, own.start),))]
        remainder = (RemainderOutput(1, own.start),)
        if len(step.sources) == 1:
            return [step, Step(step.count, step.sources, remainder)]
        return [
            Step(step.count, step.sources, (exact,)),
            Step(step.count, (exact,), step.targets),
            Step(step.count, (exact,), remainder),
        ]

    return [
        [each for step in lane for each in noting(step, Scratch(_free_register(lane)))]
        for lane in schedule
    ]


def _free_register(lane: Lane) -> int:
    used = (o.register for step in lane for o in step.targets if isinstance(o, Scratch))
    return max(used, default=-1) + 1


def in_blocks(schedule: Schedule) -> Schedule:
    """Reads each element of a schedule as a block, so that no chunk starts inside one."""

    def scaled(operand: Operand) -> Operand:
        if isinstance(operand, Peer | Scratch):
            return operand
        return replace(operand, start=operand.start * BLOCK_ELEMENTS)

    def scale(step: Step) -> Step:
        sources, targets = tuple(map(scaled, step.sources)), tuple(map(scaled, step.targets))
        return Step(step.count * BLOCK_ELEMENTS, sources, targets, step.finishes)

    return [list(map(scale, lane)) for lane in schedule]


def renumbered(schedule: Schedule, new_rank: Callable[[int], int]) -> Schedule:
    def moved(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
        return tuple(
            replace(each, rank=new_rank(each.rank)) if isinstance(each, Peer) else each
            for each in operands
        )

    return [
        [replace(step, sources=moved(step.sources), targets=moved(step.targets)) for step in lane]
        for lane in schedule
    ]


def spread(schedule: Schedule, connections: int) -> Schedule:
    """Cuts each lane's chunks into parts that travel on connections of their own."""

    def part_of(step: Step, part: int) -> Step:
        blocks = -(-step.count // BLOCK_ELEMENTS)
        first_block, block_count = share(blocks, connections, part)
        start = min(first_block * BLOCK_ELEMENTS, step.count)

        def moved(operand: Operand) -> Operand:
            if isinstance(operand, Peer):
                connection, ring = divmod(operand.channel, MAX_SUBCHUNKS)
                return replace(operand, channel=channel_of(ring, connection * connections + part))
            if isinstance(operand, Scratch):
                return operand
            return replace(operand, start=operand.start + start)

        count = min(block_count * BLOCK_ELEMENTS, step.count - start)
        sources, targets = tuple(map(moved, step.sources)), tuple(map(moved, step.targets))
        return Step(count, sources, targets, step.finishes)

    return [[part_of(s, part) for s in lane] for lane in schedule for part in range(connections)]
