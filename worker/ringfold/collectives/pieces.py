"""Cuts a tree's leaves into the pieces that schedules work on."""

from collections.abc import Iterable, Sequence

from ringfold.lowering.transfers import Piece
from ringfold.values.dtypes import Spec
from ringfold.values.tree import Tree

Rows = Sequence[Sequence[int]]
"""For each rank, the rows of each leaf that come from it or go to it."""


def whole(specs: Sequence[Spec], indices: Iterable[int] | None = None, first: int = 0) -> Piece:
    """The leaves at `indices`, or all, end to end. Leaf 0 is the call's array number `first`."""
    indices = range(len(specs)) if indices is None else indices
    return [(first + index, 0, specs[index].nbytes) for index in indices]


def by_rows(
    specs: Sequence[Spec], rows: Rows, indices: Iterable[int] | None = None, first: int = 0
) -> list[Piece]:
    """A piece for each rank j, made of the next `rows[j][leaf]` rows of each leaf."""
    offsets = dict.fromkeys(range(len(specs)) if indices is None else indices, 0)
    pieces: list[Piece] = []
    for counts in rows:
        lengths = {index: counts[index] * specs[index].row.nbytes for index in offsets}
        pieces.append([(first + index, offsets[index], lengths[index]) for index in offsets])
        offsets = {index: offset + lengths[index] for index, offset in offsets.items()}
    return pieces


def split_rows(totals: Iterable[int], size: int) -> tuple[tuple[int, ...], ...]:
    """As `numpy.array_split` does, the first ranks get the rows that are left over."""
    splits = [divmod(total, size) for total in totals]
    return tuple(tuple(share + (rank < extra) for share, extra in splits) for rank in range(size))


def require_axis(tree: Tree, length: int | None = None, why: str = "") -> None:
    """Every leaf must have an axis 0, and one of `length` rows if that is given."""
    for path, spec in zip(tree.paths, tree.specs, strict=True):
        if len(spec.shape) == spec.element_axes:
            raise ValueError(f"{path}: a 0-d value has no axis 0")
        if not spec.has_all_rows:
            raise ValueError(
                f"{path}: this call cuts or joins axis 0, but other processes hold some of its "
                "rows. Shard it on another axis"
            )
        if length is not None and spec.shape[0] != length:
            raise ValueError(f"{path}: axis 0 has {spec.shape[0]} rows, but {why}")
