"""When a `recv` from any source must stop waiting for the workers that have gone."""

from ringfold.calls.snapshot import Snapshot
from ringfold.messages.addressing import Route
from ringfold.transport.credentials import PortWatch
from ringfold_protos.protocol.messages import Failure, FailureKind
from ringfold_protos.text import listed

_NOBODY = Failure(FailureKind.WORKER_LOST, "every other worker has died, left or been cut off")


class AnySourceWatch:
    """Nobody knows whether the awaited message was a lost worker's. So each loss fails one `recv`,
    as in fault-tolerant MPI, and the next waits for the others. One that merely left fails none.
    """

    def __init__(self) -> None:
        self._gone_since: dict[int, float] = {}
        self._reported: set[int] = set()
        self._ports: dict[int, PortWatch] = {}

    def failure(
        self, routes: dict[int, Route], snapshot: Snapshot, settled: float, now: float
    ) -> Failure | None:
        """Whatever a worker sent has arrived if it was gone before the time `settled`."""
        lost = set(filter(snapshot.has_parted_from, routes))
        # One open port is reason enough to wait, so only one is tried.
        present = next((p for p in routes if p not in lost and p not in self._gone_since), None)
        if present is not None and self._has_gone(routes[present], snapshot):
            self._gone_since[present] = now
        for peer in lost:
            self._gone_since.setdefault(peer, now)
        gone = {peer for peer in routes if self._gone_since.get(peer, now) <= settled}
        if lost <= gone and (news := lost - self._reported):
            self._reported |= news
            names = listed(route.peer.name for peer, route in routes.items() if peer in news)
            advice = "Whatever was still to come from there is lost, but the others can be heard"
            return Failure(FailureKind.WORKER_LOST, f"the run has lost {names}. {advice}")
        return _NOBODY if gone == routes.keys() else None

    def forget(self, peer: int) -> None:
        self._gone_since.pop(peer, None)
        self._ports.pop(peer, None)
        self._reported.discard(peer)

    def _has_gone(self, route: Route, snapshot: Snapshot) -> bool:
        assert snapshot.credentials is not None
        port = self._ports.get(route.peer.id) or snapshot.credentials.watch_port(route.peer)
        self._ports[route.peer.id] = port
        return port.finds_peer_gone()
