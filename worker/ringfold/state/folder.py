"""What the files in a folder of checkpoints are called, and whose they are.

No file is written twice, since each attempt has a name of its own. A *marker* stands beside a file
until that is whole, which tells one whose writer was killed from one that was damaged later.
"""

import collections
import contextlib
import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ringfold.state.checkpoint_files import CheckpointFile, Contents, Damaged
from ringfold.state.store import Store

MARKER = ".writing-"

_NAME = re.compile(
    r"(step|frozen)-(\d{9,15})(?:(-after)?-item-(\d{1,15}))?(?:-lacks-(\d{1,15}))?"
    r"-run-([0-9a-f]{8})[0-9a-f]{4}(?:-shard-(\d{1,6})-of-(\d{1,6}))?\.safetensors"
)

Place = tuple[int, int, int]
"""A step, a *stage* and a *balance*.

The stage is 2i in the loop of item i of `epochs`, and 2i + 1 once that item has ended. The balance
is 0, less one for each micro-batch that each fragment still lacks under local steps, where a merge
changes the state within one step.

Shards that were written at different moments must hold the same state if they have the same place.
"""
START: Place = (0, 0, 0)


class Key(NamedTuple):
    """Names one checkpoint, with all its shards. Later ones sort last."""

    step: int
    stage: int
    balance: int
    run: int

    @property
    def place(self) -> Place:
        return self.step, self.stage, self.balance


class Shard(NamedTuple):
    number: int = 0
    total: int = 1


class Owner(NamedTuple):
    job: str
    lineage: str

    def __str__(self) -> str:
        return f"{self.lineage} {self.job}"


class File(NamedTuple):
    key: Key
    shard: Shard
    name: str

    @classmethod
    def new(cls, kind: str, key: Key, shard: Shard) -> "File":
        item = f"{'-after' * (key.stage % 2)}-item-{key.stage // 2}" if key.stage else ""
        item += f"-lacks-{-key.balance}" if key.balance else ""
        which = f"-shard-{shard.number}-of-{shard.total}" if shard.total > 1 else ""
        run = f"{key.run:08x}{secrets.token_hex(2)}"
        return cls(key, shard, f"{kind}-{key.step:09}{item}-run-{run}{which}.safetensors")

    @classmethod
    def parse(cls, name: str) -> "File | None":
        if (m := _NAME.fullmatch(name)) is None:
            return None
        shard = Shard(int(m[7] or 0), int(m[8] or 1))
        stage = 2 * int(m[4] or 0) + bool(m[3])
        return cls(Key(int(m[2]), stage, -int(m[5] or 0), int(m[6], 16)), shard, name)

    @property
    def is_frozen(self) -> bool:
        return self.name.startswith("frozen")


def with_all_shards(files: Iterable[File]) -> set[Key]:
    shards = {(file.key, file.shard) for file in files}
    counts = collections.Counter(key for key, _ in shards)
    return {key for key, shard in shards if counts[key] == shard.total}


@dataclass(frozen=True)
class Listing:
    """Each list has the newest first."""

    names: set[str]
    steps: list[File]
    frozen: list[File]
    unfinished: list[File]
    """Those that have a marker. They may be in one of the other lists too."""

    @property
    def finished_steps(self) -> list[File]:
        return [file for file in self.steps if file not in self.unfinished]


class Folder:
    """Any thread may use it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._opened: dict[str, CheckpointFile] = {}

    def list(self) -> Listing:
        names = self.store.names()
        self._opened = {name: file for name, file in self._opened.copy().items() if name in names}
        marked = (name.removeprefix(MARKER) for name in names if name.startswith(MARKER))
        files, unfinished = (
            sorted(filter(None, map(File.parse, each)), reverse=True) for each in (names, marked)
        )
        steps = [file for file in files if not file.is_frozen]
        return Listing(names, steps, [file for file in files if file.is_frozen], unfinished)

    def open(self, name: str) -> CheckpointFile:
        if (file := self._opened.get(name)) is None:
            file = self._opened[name] = CheckpointFile(self.store, name)
        return file

    def contents_of(self, file: File) -> Contents | None:
        """None if this release cannot read it."""
        with contextlib.suppress(Damaged, ValueError):
            return self.open(file.name).contents
        return None

    def belongs_to(self, owner: Owner, file: File) -> bool:
        contents = self.contents_of(file)
        return contents is not None and (contents.job, contents.lineage) == owner

    @contextlib.contextmanager
    def marking(self, file: File, owner: Owner) -> Iterator[None]:
        """The file is written inside this. After an error, nothing of it is left."""
        try:
            self.store.put(MARKER + file.name, str(owner).encode())
            yield
        except OSError:
            with contextlib.suppress(OSError):
                self.remove_unfinished(file)
            raise
        self.store.remove(MARKER + file.name)

    def was_begun_by(self, owner: Owner, file: File) -> bool:
        return self.store.holds(MARKER + file.name, str(owner))

    def remove_unfinished(self, file: File) -> None:
        self.store.remove(file.name)
        self.store.remove(MARKER + file.name)
