"""Removes a job's old checkpoints, and what its killed writers have left."""

import contextlib
from collections.abc import Sequence

from ringfold.state.folder import START, File, Folder, Key, Owner, Place, Shard, with_all_shards
from ringfold.state.store import NoSuchFile

KEPT = 3
LABEL = ".run-"


def prune(folder: Folder, owner: Owner, written: Key, shard: Shard, whole: Sequence[Place]) -> None:
    """`whole` has checkpoints whose other shards may be in other folders.

    Nothing goes that is newer than `written`, or that is not surely the owner's. Where the workers
    of a replica share a folder, each removes its own shard's files, and the last to finish all.
    """

    def is_duty(file: File) -> bool:
        return written in complete or file.shard.number % shard.total == shard.number

    listing = folder.list()
    older = [file for file in listing.finished_steps if file.key.place <= written.place]
    complete = with_all_shards(older)
    own = [file for file in older if is_duty(file) and folder.belongs_to(owner, file)]
    here = {file.key.place for file in own if file.key in complete}
    places = sorted(place for place in here.union(whole) if place <= written.place)
    for file in own if len(places) >= KEPT else ():
        if file.key.place < places[-KEPT]:
            folder.store.remove(file.name)

    newest = max(places, default=START)
    for file in filter(is_duty, listing.unfinished):
        with contextlib.suppress(NoSuchFile):
            if file.key.place < newest and folder.was_begun_by(owner, file):
                folder.remove_unfinished(file)

    frozen = [f for f in listing.frozen if is_duty(f) and f.key.place < newest]
    if frozen := [file for file in frozen if folder.belongs_to(owner, file)]:
        left = [folder.contents_of(file) for file in folder.list().steps if is_duty(file)]
        for file in frozen:
            if all(contents is None or contents.frozen_file != file.name for contents in left):
                folder.store.remove(file.name)

    for name in listing.names if shard.number == 0 else ():
        if name.startswith(LABEL) and not name.startswith(f"{LABEL}{written.run:08x}"):
            with contextlib.suppress(NoSuchFile):
                if folder.store.holds(name, owner.job):
                    folder.store.remove(name)
