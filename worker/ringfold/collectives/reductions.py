"""The collectives that fold. Leaves of one dtype travel together."""

from collections import defaultdict
from typing import Any

import numpy as np

from ringfold.collectives.base import Collective, Seat, by_rows, require_axis, size_of, whole
from ringfold.execution.lowering import Piece, Site, Transfer
from ringfold.fold.reducer import Op, Reducer, check_op
from ringfold.schedules import agreement, butterfly, direct, rewrites, ring
from ringfold.schedules.steps import BLOCK_ELEMENTS, Layout, Schedule
from ringfold.values.dtypes import Dtype, family
from ringfold.values.tree import Tree

ALGORITHMS = {
    "ring": ring.all_reduce,
    "halving_doubling": butterfly.halving_doubling,
    "shuffle": direct.shuffle,
}
# Up to here a message costs more than its bytes, so "auto" takes the fewest rounds.
SMALL_BYTES = 32 << 10
# A ring's lane needs two slices to receive into, one to decode from and one to send.
_RING_BUFFERS = 4


class _Reduction(Collective):
    def __init__(
        self, tree: Tree, name: str | None, op: Op, compress: str | None = None, **options: object
    ) -> None:
        from ringfold.fold.program import fold_for

        check_op(op)
        self.tree = tree
        self._leaves_of: dict[Dtype, list[int]] = defaultdict(list)
        for index, spec in enumerate(tree.specs):
            self._leaves_of[spec.dtype].append(index)
        self._folds = {}
        for dtype, indices in self._leaves_of.items():
            with tree.blaming(indices[0]):
                if compress and family(dtype) != "float":
                    raise TypeError(f"compress is for floats, not {dtype}")
                self._folds[dtype] = fold_for(op, dtype, compress)
        if isinstance(op, Reducer):
            programs = dict.fromkeys(fold.reducer.fingerprint for fold in self._folds.values())
            op = f"Reducer {' '.join(programs)}"
        super().__init__(name, self._describe(tree), op=str(op), **options, compress=compress)

    def _describe(self, tree: Tree) -> list[str]:
        return tree.describe()

    def _ring_transfer(
        self, site: Site, schedule: Schedule, chunk_bytes: int, dtype: Dtype, *pieces: Any
    ) -> Transfer:
        connections = site.tuning.connections_per_ring(len(site.layout.rings), chunk_bytes)
        schedule = rewrites.spread(schedule, connections)
        buffers = len(schedule) * _RING_BUFFERS
        inputs, outputs = pieces
        return Transfer(schedule, inputs, outputs, self._folds[dtype], site.layout.size, buffers)


class AllReduce(_Reduction):
    word = "all_reduce"
    by_rank = False

    def __init__(
        self,
        tree: Tree,
        seat: Seat | None,
        name: str | None,
        op: Op,
        algorithm: str,
        compress: str | None,
    ) -> None:
        if algorithm != "auto" and algorithm not in ALGORITHMS:
            raise ValueError(f"algorithm must be auto, {', '.join(ALGORITHMS)}, not {algorithm!r}")
        if compress not in (None, "bf16", "int8"):
            raise ValueError(f"compress must be None, 'bf16' or 'int8', not {compress!r}")
        if compress and op not in ("sum", "mean"):
            raise ValueError(f"compress is for sums and means, not for op={op!r}")
        super().__init__(tree, name, op, compress and str(compress), algorithm=str(algorithm))
        self.results = tree.specs
        self._algorithm = algorithm
        self._compress = compress
        if compress == "int8":
            self.padding = list(np.zeros((2, BLOCK_ELEMENTS), np.float64))
        # Doubling has both partners compute a result. Only the built-in ops are sure to give the
        # same bits on different processors, and only if both have the same uncompressed terms.
        self._may_double = isinstance(op, str) and not compress

    def signed_bytes(self) -> int:
        return 0 if self._compress else super().signed_bytes()

    def transfers(self, site: Site) -> list[Transfer]:
        return [self._transfer(site, dtype) for dtype in self._leaves_of]

    def _transfer(self, site: Site, dtype: Dtype) -> Transfer:
        layout, specs, indices = site.layout, self.tree.specs, self._leaves_of[dtype]
        inputs, outputs = [whole(specs, indices)], [whole(specs, indices, first=len(specs))]
        nbytes = size_of(inputs[0])
        algorithm = self._choose(layout, nbytes, dtype)
        if self.padding:
            block_bytes, zeros, sink = (
                BLOCK_ELEMENTS * dtype.itemsize,
                2 * len(specs),
                2 * len(specs) + 1,
            )
            inputs = [_padded(inputs[0], block_bytes, zeros)]
            outputs = [_padded(outputs[0], block_bytes, sink)]
            schedule = rewrites.in_blocks(algorithm(layout, size_of(inputs[0]) // block_bytes))
        else:
            schedule = algorithm(layout, nbytes // dtype.itemsize)
        if self._compress and layout.size > 1:
            schedule = rewrites.compressed(schedule)
        if algorithm is ring.all_reduce:
            return self._ring_transfer(
                site, schedule, nbytes // layout.size, dtype, inputs, outputs
            )
        buffers = 2 * layout.size + _RING_BUFFERS
        return Transfer(schedule, inputs, outputs, self._folds[dtype], layout.size, buffers)

    def _choose(self, layout: Layout, nbytes: int, dtype: Dtype) -> Any:
        if self._algorithm != "auto":
            return ALGORITHMS[self._algorithm]
        if nbytes > SMALL_BYTES:
            return ring.all_reduce
        if layout.size in agreement.STAR_SIZES and nbytes * layout.size <= 2 * SMALL_BYTES:
            return direct.star
        may_double = self._may_double and family(dtype) != "complex"
        return butterfly.doubling if may_double else butterfly.halving_doubling


def _padded(leaves: Piece, block_bytes: int, filler: int) -> Piece:
    """Starts each leaf on a new block. Sharing a scale, a large leaf would drown a small one."""
    return [segment for leaf in leaves for segment in (leaf, (filler, 0, -leaf[2] % block_bytes))]


class Reduce(_Reduction):
    word = "reduce"

    def __init__(self, tree: Tree, seat: Seat, name: str | None, op: Op, root: int) -> None:
        self._root = seat.checked_rank("root", root)
        super().__init__(tree, name, op, root=self._root)
        self.results = tree.specs if seat.rank == self._root else None

    def transfers(self, site: Site) -> list[Transfer]:
        specs, transfers = self.tree.specs, []
        for dtype, indices in self._leaves_of.items():
            piece = whole(specs, indices)
            outputs = [whole(specs, indices, first=len(specs))] if self.results else []
            schedule = ring.reduce(site.layout, size_of(piece) // dtype.itemsize, self._root)
            transfers.append(
                self._ring_transfer(site, schedule, size_of(piece), dtype, [piece], outputs)
            )
        return transfers


class ReduceScatter(_Reduction):
    word = "reduce_scatter"

    def __init__(self, tree: Tree, seat: Seat, name: str | None, op: Op) -> None:
        require_axis(tree)
        super().__init__(tree, name, op)
        # As numpy.array_split does, the first ranks get the rows that are left over.
        splits = [divmod(spec.shape[0], seat.size) for spec in tree.specs]
        self._rows = [[rows + (j < extra) for rows, extra in splits] for j in range(seat.size)]
        mine = zip(tree.specs, self._rows[seat.rank], strict=True)
        self.results = self._mine = [spec.row.stacked(rows) for spec, rows in mine]

    def transfers(self, site: Site) -> list[Transfer]:
        specs, transfers = self.tree.specs, []
        for dtype, indices in self._leaves_of.items():
            inputs = by_rows(specs, self._rows, indices)
            outputs = [whole(self._mine, indices, first=len(specs))]
            schedule = ring.reduce_scatter(
                site.layout, [size_of(p) // dtype.itemsize for p in inputs]
            )
            transfers.append(
                self._ring_transfer(site, schedule, size_of(inputs[0]), dtype, inputs, outputs)
            )
        return transfers
