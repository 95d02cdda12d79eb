"""A model of etcd: keys with revisions, leases, and requests that arrive twice or late."""

from ringfold_server.storage.etcd.keys import Holds, Pair, Put


class Etcd:
    """It is the `Keys` of every coordinator, which asks it only while it can reach it."""

    name, problem = "etcd", ""

    def __init__(self, world):
        self.world, self.pairs, self.revision = world, {}, 0
        self.leases, self.granted = {}, 0
        """The length and the end of each lease."""
        self.delayed = []
        """Transactions that timed out on their way, and were sent again."""

    def tick(self):
        for lease, (_, ends_at) in list(self.leases.items()):
            if ends_at <= self.world.now:
                self.revoke(lease)
        if self.delayed and self.world.chance(0.2):
            self._apply(*self.delayed.pop(self.world.random.randrange(len(self.delayed))))

    def extend_leases(self):
        """As it does when it has a quorum again."""
        for lease in self.leases:
            self.renew(lease)

    def get(self, key):
        return self.pairs.get(key)

    def scan(self, start, end):
        return [self.pairs[key] for key in sorted(self.pairs) if start <= key < end]

    def transact(self, conditions, changes):
        if self.world.chance(0.1):
            self.delayed.append((conditions, changes))
        if self.world.chance(0.1):  # Only the reply was lost.
            self._apply(conditions, changes)
        return self._apply(conditions, changes)

    def compact(self, revision):
        assert 0 < revision <= self.revision

    def grant(self, seconds):
        self.granted += 1
        self.leases[self.granted] = seconds, self.world.now + seconds
        return self.granted

    def renew(self, lease):
        if lease in self.leases:
            seconds, _ = self.leases[lease]
            self.leases[lease] = seconds, self.world.now + seconds
        return lease in self.leases

    def revoke(self, lease):
        self.leases.pop(lease, None)
        self.pairs = {key: pair for key, pair in self.pairs.items() if pair.lease != lease}

    def _apply(self, conditions, changes):
        has_leases = all(x.lease in self.leases for x in changes if isinstance(x, Put) and x.lease)
        if not (has_leases and all(map(self._holds, conditions))):
            return False
        self.revision += 1
        for change in changes:
            if isinstance(change, Put):
                created = self.pairs.get(change.key, Pair(b"", b"", self.revision, 0)).created
                self.pairs[change.key] = Pair(change.key, change.value, created, change.lease)
            else:
                for pair in self.scan(*change):
                    del self.pairs[pair.key]
        return True

    def _holds(self, condition):
        pair = self.get(condition.key)
        if isinstance(condition, Holds):
            return pair is not None and pair.value == condition.value
        return (pair.created if pair else 0) == condition.revision
