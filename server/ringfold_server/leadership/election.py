"""One coordinator's part in the election. The leader is whoever has made a key under its lease."""

from ringfold_server.storage.etcd.keys import Created, Keys, Put
from ringfold_server.storage.etcd.log import LEADER

# etcd looks for expired leases twice a second, and by default grants none of under 2 s.
LEASE_SECONDS = 3


class Election:
    """Its methods raise `Unavailable`, and may then be called again."""

    def __init__(self, keys: Keys, name: str, token_hint: str = "") -> None:
        self.term = 0
        """0 while it stands by."""
        self.leader = self.leaders_hint = ""
        self._keys, self._claim = keys, f"{name}\n{token_hint}".encode()
        self.lease = 0

    def take_part(self) -> None:
        """Call it several times in a lease."""
        if self.lease and not self._keys.renew(self.lease):
            self.term = self.lease = 0
        if (leader := self._keys.get(LEADER)) is None:
            self.term, self.lease = 0, self.lease or self._keys.grant(LEASE_SECONDS)
            vacant, claim = Created(LEADER, 0), Put(LEADER, self._claim, self.lease)
            self._keys.transact([vacant], [claim])
            leader = self._keys.get(LEADER)  # An earlier try may have won, unknown to this one.
        claimed = leader.value.decode(errors="replace") if leader else ""
        self.leader, _, self.leaders_hint = claimed.partition("\n")
        if leader and self.lease and leader.lease == self.lease:
            self.term = leader.created
        else:
            self.term = self.lease = 0

    def resign(self) -> None:
        """A standby then need not wait for the lease to expire."""
        lease, self.term, self.lease, self.leader = self.lease, 0, 0, ""
        if lease:
            self._keys.revoke(lease)
