"""One call on the buffers of several devices, without a copy.

Its row of arrays has each device's input leaves and output leaves, one device after another.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ringfold.collectives.requests import Collective, RankAndSize, Request, SmallCall
from ringfold.lowering.transfers import Extent, Piece, Transfer, Wiring
from ringfold.values.tree import Tree, flatten


@dataclass(frozen=True)
class Shard:
    """One value of a leaf. Its bytes lie in equal runs on these devices, in order."""

    input_devices: tuple[int, ...]
    output_devices: tuple[int, ...]


def compile_on_shards(
    request: Request, tree: Tree, place: RankAndSize, shards: Sequence[Sequence[Shard]]
) -> Collective:
    """`shards` has a list for each leaf, and `tree` describes one shard of each.

    The first shards of all the leaves travel together, then the second, and so on. Equal shards
    are thus folded in the same order, and copies of a value stay the same to the bit.
    """
    whole = request.compile(tree, place)
    count, results = len(tree.specs), whole.results or ()

    @functools.cache
    def compiled(leaves: tuple[int, ...]) -> Collective:
        if len(leaves) == count:
            return whole
        subtree = Tree(*flatten([tree.specs[leaf] for leaf in leaves]))
        return request.for_leaves(leaves).compile(subtree, place)

    def moved(extent: Extent, number: int, leaves: tuple[int, ...]) -> Iterator[Extent]:
        array, offset, length = extent
        if array < 0:  # Padding and kept bytes lie in no array.
            yield extent
            return
        is_output, index = divmod(array, len(leaves))
        leaf, shard = leaves[index], shards[leaves[index]][number]
        devices = shard.output_devices if is_output else shard.input_devices
        run = (results if is_output else tree.specs)[leaf].nbytes // len(devices)
        for position, device in enumerate(devices):
            start, end = max(offset - position * run, 0), min(offset + length - position * run, run)
            if start < end:
                yield (2 * device + is_output) * count + leaf, start, end - start

    def placed(pieces: Sequence[Piece], number: int, leaves: tuple[int, ...]) -> list[Piece]:
        return [[new for old in piece for new in moved(old, number, leaves)] for piece in pieces]

    def on_devices(transfer: Transfer, number: int = 0) -> Transfer:
        inputs, outputs = (
            placed(p, number, layers[number]) for p in (transfer.inputs, transfer.outputs)
        )
        return replace(transfer, inputs=inputs, outputs=outputs)

    def transfers(wiring: Wiring) -> Iterator[Transfer]:
        for number, leaves in enumerate(layers):
            for each in compiled(leaves).transfers(wiring):
                yield on_devices(each, number)

    def small_form(wiring: Wiring) -> SmallCall | None:
        form = whole.small(wiring) if len(layers) == 1 else None
        if form is None:
            return None
        return SmallCall(list(map(on_devices, form.sharing)), list(map(on_devices, form.delivery)))

    layers = [
        tuple(leaf for leaf in range(count) if number < len(shards[leaf]))
        for number in range(max(map(len, shards), default=1))
    ]
    collectives = list(map(compiled, layers))
    return replace(
        whole,
        transfers=lambda wiring: list(transfers(wiring)),
        small=small_form,
        plain_bytes=sum(each.plain_bytes for each in collectives),
        replicated_folds=lambda wiring: list(
            dict.fromkeys(fold for each in collectives for fold in each.replicated_folds(wiring))
        ),
    )
