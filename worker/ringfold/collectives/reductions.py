"""The collectives that fold. Leaves of one dtype travel together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ringfold import _native
from ringfold.collectives import small
from ringfold.collectives.pieces import Rows, by_rows, require_axis, split_rows, whole
from ringfold.collectives.requests import (
    Allocate,
    Collective,
    RankAndSize,
    Request,
    Round,
    SmallCall,
)
from ringfold.collectives.signatures import Signature
from ringfold.fold.folds import Fold
from ringfold.fold.forms import BLOCK_ELEMENTS
from ringfold.fold.ops import Op, check_op, partial_dtype, plain_name
from ringfold.fold.table import fold_for
from ringfold.lowering.transfers import Piece, Transfer, Wiring, size_of
from ringfold.schedules import choice, direct, hierarchical, rewrites, ring
from ringfold.schedules.steps import Schedule
from ringfold.values.dtypes import Dtype, Spec, family
from ringfold.values.tree import Tree

# A ring's lane needs two slices to receive into, one to decode from and one to send.
_RING_BUFFERS = 4


@dataclass(frozen=True)
class Bucket:
    """The leaves of one dtype."""

    dtype: Dtype
    indices: list[int]
    fold: Fold
    nbytes: int


@dataclass(frozen=True)
class AllReduce(Request):
    word = "all_reduce"
    by_rank = False
    compressions: ClassVar[tuple[str, ...]] = ("bf16", "int8")

    op: Op = "sum"
    algorithm: str = "auto"
    compress: str | None = None

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        reduction = self.of_leaves(tree, range(len(tree.specs)))

        def small_form(wiring: Wiring) -> SmallCall | None:
            if not 0 < reduction.reduced_bytes <= wiring.kept_bytes:
                return None
            return small.from_reduction(reduction.transfers(wiring))

        return replace(reduction, small=small_form)

    def of_leaves(self, tree: Tree, leaves: range) -> Collective:
        """Its transfers leave the tree's other leaves to other transfers of the same call."""
        algorithm, compress = self.algorithm, self.compress
        if algorithm not in ("auto", *choice.NAMED):
            raise ValueError(
                f"algorithm must be auto, {', '.join(choice.NAMED)}, not {algorithm!r}"
            )
        if compress not in (None, *self.compressions):
            raise ValueError(f"compress must be None, 'bf16' or 'int8', not {compress!r}")
        if compress and self.op not in ("sum", "mean"):
            raise ValueError(f"compress is for sums and means, not for op={self.op!r}")
        buckets = _buckets(tree, self.op, compress, leaves)
        nbytes = sum(each.nbytes for each in buckets)
        options = {
            "algorithm": plain_name(algorithm),
            "compress": compress and plain_name(compress),
        }

        def replicated_folds(wiring: Wiring) -> list[Fold]:
            wanted = (each for each in buckets if self._fastest(wiring, each) in choice.REPLICATED)
            return [each.fold for each in wanted if self._needs_identical_code(each)]

        return Collective(
            Signature.of(self.word, tree.describe(), op=_op_name(self.op, buckets), **options),
            tree.specs,
            lambda wiring: [self._transfer(wiring, tree.specs, each) for each in buckets],
            plain_bytes=0 if compress else nbytes,
            reduced_bytes=nbytes,
            replicated_folds=replicated_folds,
        )

    def _fastest(self, wiring: Wiring, bucket: Bucket) -> choice.Algorithm:
        if self.algorithm != "auto":
            return choice.NAMED[self.algorithm]
        if self.compress:
            return choice.compressed_all_reduce(wiring.layout, bucket.nbytes)
        return choice.all_reduce(wiring.layout, bucket.nbytes, wiring.tuning.costs)

    def _needs_identical_code(self, bucket: Bucket) -> bool:
        """Whether the fold may be replicated, but only where all run the same machine code."""
        return isinstance(self.op, str) and family(bucket.dtype) in ("float", "complex")

    def _may_replicate(self, wiring: Wiring, bucket: Bucket) -> bool:
        """Integers are exact everywhere. A Reducer may call libm, which differs between hosts."""
        if self._needs_identical_code(bucket):
            return bucket.fold.name in wiring.identical_folds
        return isinstance(self.op, str)

    def _transfer(self, wiring: Wiring, specs: Sequence[Spec], bucket: Bucket) -> Transfer:
        layout, itemsize = wiring.layout, bucket.dtype.itemsize
        algorithm = self._fastest(wiring, bucket)
        if not self._may_replicate(wiring, bucket):
            algorithm = choice.REPLICATED.get(algorithm, algorithm)
        given, result = whole(specs, bucket.indices), whole(specs, bucket.indices, len(specs))
        if self.compress in ("int8", "int4"):
            block_bytes = BLOCK_ELEMENTS * itemsize
            given = _padded(given, block_bytes, _native.ZEROS)
            result = _padded(result, block_bytes, _native.DISCARD)
            schedule = rewrites.in_blocks(algorithm(layout, size_of(given) // block_bytes))
        else:
            schedule = algorithm(layout, bucket.nbytes // itemsize)
        is_hierarchical = algorithm is hierarchical.all_reduce
        if self.compress and is_hierarchical:
            schedule = rewrites.compressed(schedule, is_far=layout.is_on_another_host)
        elif self.compress and layout.size > 1:
            schedule = rewrites.compressed(schedule)
        if is_hierarchical or algorithm is ring.all_reduce:
            chunks = len(layout.groups(0)) if is_hierarchical else layout.size
            schedule = wiring.spread(schedule, bucket.nbytes // chunks)
            transfer = _on_rings(wiring, schedule, bucket, [given], [result])
        else:
            buffers = 2 * layout.size + _RING_BUFFERS
            transfer = Transfer(schedule, [given], [result], bucket.fold, layout.size, buffers)
        return replace(transfer, hears_every_rank=bucket.nbytes > 0)


@dataclass(frozen=True)
class AllReduceInPlace(AllReduce):
    """Of one array, whose `out` may be that very array. See calls/in_place.py."""

    # Every schedule from here up writes each element once, when it is finished.
    LEAST_BYTES: ClassVar[int] = 1 << 20

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        assert len(tree.specs) == 1 and tree.nbytes >= self.LEAST_BYTES
        fold_for("or", np.dtype(np.uint8), None)  # So that no recovery waits for the compiler.
        return replace(super().compile(tree, place), is_in_place=True)


@dataclass(frozen=True)
class AllReduceDevices(Request):
    """Reduces what each worker has already folded from the values on its `devices` devices."""

    word = "all_reduce_devices"
    by_rank = False

    op: Op
    devices: int

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        """`tree` is one device's value. Inputs and results are in the partial dtype."""
        check_op(self.op)
        specs = [Spec(spec.shape, partial_dtype(self.op, spec.dtype)) for spec in tree.specs]
        partials = Tree(specs, tree.structure)
        reduction = AllReduce(self.op).compile(partials, place)
        buckets = _buckets(partials, self.op)
        finishes = any(each.fold.finishes for each in buckets)
        counting = AllReduce().compile(Tree([0], None), place) if finishes else None

        def rounds(wiring: Wiring, allocate: Allocate) -> Iterator[Round]:
            count = np.zeros(1, np.int64)
            if counting:
                mine = np.array([self.devices], np.int64)
                yield Round(lambda: counting.transfers(wiring), [mine, count], key="count")
            devices = int(count[0])
            yield Round(
                lambda: [replace(t, contributors=devices) for t in reduction.transfers(wiring)],
                allocate(specs),
                key=devices,
                is_last=True,
            )

        signature = Signature.of(self.word, tree.describe(), op=_op_name(self.op, buckets))
        return replace(reduction, signature=signature, rounds=rounds)


@dataclass(frozen=True)
class Reduce(Request):
    word = "reduce"

    op: Op
    root: int

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        root, specs = place.checked_rank("root", self.root), tree.specs
        buckets = _buckets(tree, self.op)

        def transfer(wiring: Wiring, bucket: Bucket) -> Transfer:
            inputs = [whole(specs, bucket.indices)]
            outputs = [whole(specs, bucket.indices, len(specs))] if place.rank == root else []
            schedule = ring.reduce(wiring.layout, bucket.nbytes // bucket.dtype.itemsize, root)
            return _on_rings(
                wiring, wiring.spread(schedule, bucket.nbytes), bucket, inputs, outputs
            )

        def small_form(wiring: Wiring) -> SmallCall | None:
            pieces = [[whole(specs, each.indices)] for each in buckets]
            outputs = [whole(specs, each.indices, len(specs)) for each in buckets]
            return _fold_after_gathering(
                wiring, buckets, pieces, 0, outputs if place.rank == root else None
            )

        return Collective(
            Signature.of(self.word, tree.describe(), op=_op_name(self.op, buckets), root=root),
            specs if place.rank == root else None,
            lambda wiring: [transfer(wiring, each) for each in buckets],
            plain_bytes=sum(each.nbytes for each in buckets),
            small=small_form,
        )


@dataclass(frozen=True)
class ReduceScatter(Request):
    word = "reduce_scatter"

    op: Op
    rows: Rows | None = None
    """For a front end that chooses the pieces itself."""

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        require_axis(tree)
        specs, buckets = tree.specs, _buckets(tree, self.op)
        rows = self.rows or split_rows((spec.shape[0] for spec in specs), place.size)
        results = [s.row.stacked(count) for s, count in zip(specs, rows[place.rank], strict=True)]

        def transfer(wiring: Wiring, bucket: Bucket) -> Transfer:
            inputs = by_rows(specs, rows, bucket.indices)
            outputs = [whole(results, bucket.indices, len(specs))]
            lengths = [size_of(piece) // bucket.dtype.itemsize for piece in inputs]
            algorithm = choice.reduce_scatter(wiring.layout, bucket.nbytes, wiring.tuning.costs)
            channels = choice.channels_per_ring(wiring.layout, bucket.nbytes)
            schedule = wiring.spread(
                algorithm(wiring.layout, lengths), size_of(inputs[0]), channels
            )
            each = _on_rings(wiring, schedule, bucket, inputs, outputs)
            return replace(each, hears_every_rank=all(lengths))

        def small_form(wiring: Wiring) -> SmallCall | None:
            pieces = [by_rows(specs, rows, each.indices) for each in buckets]
            outputs = [whole(results, each.indices, len(specs)) for each in buckets]
            return _fold_after_gathering(wiring, buckets, pieces, place.rank, outputs)

        return Collective(
            Signature.of(self.word, tree.describe(), op=_op_name(self.op, buckets), rows=self.rows),
            results,
            lambda wiring: [transfer(wiring, each) for each in buckets],
            plain_bytes=sum(each.nbytes for each in buckets),
            small=small_form,
        )


def _fold_after_gathering(
    wiring: Wiring,
    buckets: list[Bucket],
    pieces: list[list[Piece]],
    own: int,
    outputs: list[Piece] | None,
) -> SmallCall | None:
    """Every worker gets all the inputs, and with `outputs` folds piece `own` of each bucket."""

    def deliver(starts: list[int]) -> Iterator[Transfer]:
        if outputs is None:
            return
        for bucket, parts, output in zip(buckets, pieces, outputs, strict=True):
            inputs = [[extent] for extent in small.shares(starts, parts, own)]
            schedule = direct.fold_gathered(wiring.layout, size_of(output) // bucket.dtype.itemsize)
            yield _on_rings(wiring, schedule, bucket, inputs, [output])
            starts = [start + bucket.nbytes for start in starts]

    return small.from_all(wiring, small.joined(map(small.joined, pieces)), deliver, is_split=True)


def _buckets(
    tree: Tree, op: Any, compress: str | None = None, leaves: range | None = None
) -> list[Bucket]:
    check_op(op)
    leaves_of: dict[Dtype, list[int]] = defaultdict(list)
    for index in range(len(tree.specs)) if leaves is None else leaves:
        spec = tree.specs[index]
        if spec.carries.startswith("key"):
            raise TypeError(f"{tree.paths[index]}: a random key cannot be reduced: broadcast it")
        leaves_of[spec.dtype].append(index)
    buckets = []
    for dtype, indices in leaves_of.items():
        with tree.blaming(indices[0]):
            if compress and family(dtype) != "float":
                raise TypeError(f"compress is for floats, not {dtype}")
            nbytes = sum(tree.specs[index].nbytes for index in indices)
            buckets.append(Bucket(dtype, indices, fold_for(op, dtype, compress), nbytes))
    return buckets


def _op_name(op: Op, buckets: Sequence[Bucket]) -> str:
    """Workers compare Reducers by their traced programs."""
    if isinstance(op, str):
        return plain_name(op)
    return f"Reducer {' '.join(dict.fromkeys(b.fold.fingerprint for b in buckets))}"


def _on_rings(
    wiring: Wiring,
    schedule: Schedule,
    bucket: Bucket,
    inputs: Sequence[Piece],
    outputs: Sequence[Piece],
) -> Transfer:
    buffers = len(schedule) * _RING_BUFFERS
    return Transfer(schedule, inputs, outputs, bucket.fold, wiring.layout.size, buffers)


def _padded(leaves: Piece, block_bytes: int, padding: int) -> Piece:
    """Starts each leaf on a new block. Sharing a scale, a large leaf would drown a small one."""
    return [extent for leaf in leaves for extent in (leaf, (padding, 0, -leaf[2] % block_bytes))]
