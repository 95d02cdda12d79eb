"""`Checkpoints` as the loop sees it: writes take a while, and may fail."""

from ringfold.state.store import StoreError
from ringfold.state.writing import Stale


class Disk:
    """One worker's way to its shard's `files`. Workers with other labels do not know they share."""

    findings, time_of_resumed, url = (), 0.0, "the disk"

    def __init__(self, files, label, world, pause):
        self.files, self.label, self.world, self.pause = files, label, world, pause
        self.is_broken = False

    def find_label(self, run):
        pass

    def note_join(self, key):
        pass

    def keys(self):
        return list(self.files)

    def is_finished(self, key):
        return True

    def url_of(self, key):
        return key

    def read(self, key, handover):
        manifest, stored = self.files[key]
        for target, source in zip(arrays := handover.allocate(manifest), stored, strict=True):
            target[...] = source
        handover.result(arrays)
        return True

    def start(self, key, snapshot, ledger, replaces=False, tries=1):
        for place in ledger.whole:
            assert any(key.place == place for key in self.files), "a checkpoint was taken for whole"
        return Attempt(self, key, snapshot, replaces)

    def await_other_writer(self, key, seconds):
        return seconds and key in self.files


class Attempt:
    """It reads its snapshot as late as it can, which shows whether that was left alone."""

    error = stall = None

    def __init__(self, disk, key, snapshot, replaces):
        self.place = key.place
        self._disk, self._key, self._snapshot, self._replaces = disk, key, snapshot, replaces
        self._expected, self._is_cancelled = self._read(), False
        self._looks_left = disk.world.dice.randint(1, 5) if disk.world.is_disk_slow else 0
        if not self._looks_left:
            self._end()

    @property
    def has_ended(self):
        self._looks_left -= 1
        if self._looks_left == 0:
            self._end()
        return self._looks_left <= 0

    def wait(self, seconds):
        self._disk.pause(seconds)

    def cancel(self):
        self._is_cancelled = True

    def _read(self):
        return [leaf.fetch().copy() for leaf in self._snapshot.leaves.values()]

    def _end(self):
        disk = self._disk
        if self._is_cancelled:
            self.error = Stale("training has gone on")
        elif disk.is_broken or disk.world.is_disk_full:
            self.error = StoreError("the disk is full", is_lasting=True)
        elif self._replaces or self._key not in disk.files:
            pairs = zip(self._read(), self._expected, strict=True)
            assert all((a == b).all() for a, b in pairs), "the state changed under its writer"
            disk.files[self._key] = self._snapshot.manifest, self._expected
