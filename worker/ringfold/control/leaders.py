"""Follows the leader among several coordinators.

A worker keeps a connection to each, on which it hears when that one comes to lead. So it leaves a
leader that is frozen or cut off without waiting for a timeout, and thousands of workers need no
handshakes at that moment. Each connection has a thread.
"""

import logging
import threading
import time
from dataclasses import dataclass

import grpc

from ringfold.control.channel import Channel, NoAnswer, Refused
from ringfold.process.settings import Network
from ringfold_protos.address import Address, Addresses
from ringfold_protos.protocol import rpc
from ringfold_protos.v1.coordinator_pb2 import Leadership

logger = logging.getLogger("ringfold")

# For so long, the first choice waits to hear whether another has a later term or another store.
_FIRST_ANSWERS_SECONDS = 1.0
_FIRST_PAUSE_SECONDS = 0.05


@dataclass(eq=False)
class _Line:
    address: Address
    channel: Channel
    opened: tuple[grpc.Channel, rpc.Metadata] | None = None
    heard: Leadership | None = None
    failure: NoAnswer | Refused | None = None
    store: str = ""
    """The last that it has named."""

    @property
    def term(self) -> int:
        return self.heard.term if self.heard else 0

    @property
    def account(self) -> str:
        if self.heard is not None:
            return f"{self.address} {'has another store' if self.term else 'stands by'}"
        if isinstance(self.failure, Refused):
            return str(self.failure)
        return f"{self.address}: {self.failure.cause if self.failure else 'no answer'}"


class Leaders:
    """It serves as a `Channel` to whichever leads. `open` waits `patience_seconds` for one."""

    def __init__(
        self,
        addresses: Addresses,
        network: Network,
        timeout_seconds: float,
        patience_seconds: float,
    ) -> None:
        self._addresses, self._patience_seconds = addresses, patience_seconds
        self._lines = [_Line(each, Channel(each, network, timeout_seconds)) for each in addresses]
        self._chosen: _Line | None = None
        self._store = ""
        """That of the first leader. Any other would not know this worker's run."""
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._follow, args=[line], name="ringfold-leader", daemon=True)
            for line in self._lines
        ]
        self._answers_due: float | None = None

    @property
    def peers(self) -> set[tuple[str, int]]:
        return {peer for line in self._lines for peer in line.channel.peers}

    @property
    def hears_any(self) -> bool:
        return any(line.heard is not None for line in self._lines)

    def open(self) -> tuple[grpc.Channel, rpc.Metadata]:
        """Calls on it fail once another coordinator leads."""
        deadline = time.monotonic() + self._patience_seconds
        with self._changed:
            if self._answers_due is None:
                self._answers_due = time.monotonic() + _FIRST_ANSWERS_SECONDS
                for thread in self._threads:
                    thread.start()
            self._changed.wait_for(self._have_all_answered, self._answers_due - time.monotonic())
            self._changed.wait_for(self._is_decided, deadline - time.monotonic())
            if self._closed.is_set():
                raise ValueError("the channel has been closed")
            if (line := self._leader()) is None or line.opened is None:
                raise self._failure()
            stores = {each.heard.store for each in self._lines if each.heard and each.heard.store}
            if len(stores) > 1 and not self._store:
                raise Refused(
                    f"the coordinators at {self._addresses} do not share a store, so a job would "
                    "be split between them. Name one, or give all the same --store"
                )
            self._chosen, self._store = line, self._store or stores.pop()
            return line.opened

    def explain(self, error: grpc.RpcError) -> NoAnswer | Refused:
        assert self._chosen is not None
        return self._chosen.channel.explain(error)

    def close(self) -> None:
        self._closed.set()
        for line in self._lines:
            line.channel.close()
        with self._changed:
            self._changed.notify_all()

    def _have_all_answered(self) -> bool:
        return self._closed.is_set() or all(line.heard or line.failure for line in self._lines)

    def _is_decided(self) -> bool:
        is_hopeless = not self._store and all(line.failure for line in self._lines)
        return self._closed.is_set() or self._leader() is not None or is_hopeless

    def _leader(self) -> _Line | None:
        own = (x for x in self._lines if x.heard and x.term and self._store in ("", x.heard.store))
        return max(own, key=lambda line: line.term, default=None)

    def _failure(self) -> NoAnswer | Refused:
        """One that refuses may have been given another token, while the leader is yet to come."""
        refusals = [line.failure for line in self._lines if isinstance(line.failure, Refused)]
        if refusals and all(line.failure for line in self._lines):
            return refusals[0]
        return NoAnswer(self._addresses, "; ".join(line.account for line in self._lines))

    def _follow(self, line: _Line) -> None:
        pause_seconds, refusals = _FIRST_PAUSE_SECONDS, 0
        while not self._closed.is_set():
            try:
                self._listen(line)
            except (NoAnswer, Refused) as failure:
                if line.heard is not None:
                    pause_seconds, refusals = _FIRST_PAUSE_SECONDS, 0
                with self._changed:
                    line.heard, line.failure = None, failure
                    self._changed.notify_all()
                # The first may only mean that it has restarted, with a new certificate.
                if isinstance(failure, Refused) and (refusals := refusals + 1) == 2 and self._store:
                    logger.warning("a standby may be unable to take over, since %s", failure)
            self._closed.wait(pause_seconds)
            pause_seconds = min(1.5 * pause_seconds, rpc.RECONNECT_SECONDS)

    def _listen(self, line: _Line) -> None:
        try:
            channel, metadata = opened = line.channel.open()
            watch: grpc.UnaryStreamMultiCallable[bytes, bytes]
            watch = channel.unary_stream(rpc.method("WatchLeadership"))
            for data in watch(b"", metadata=metadata):
                self._hear(line, opened, Leadership.FromString(data))
        except grpc.RpcError as error:
            raise line.channel.explain(error) from None
        except ValueError:
            pass  # The channel has been closed.
        raise NoAnswer(line.address, "the connection was closed")

    def _hear(
        self, line: _Line, opened: tuple[grpc.Channel, rpc.Metadata], heard: Leadership
    ) -> None:
        with self._changed:
            line.opened, line.heard, line.failure = opened, heard, None
            self._changed.notify_all()
            if self._store and line.store == self._store and heard.store:
                self._store = heard.store  # Its own coordinator may have moved to another store.
            line.store = heard.store or line.store
            if heard.store and self._store not in ("", heard.store):
                logger.warning("the coordinator at %s has another store: ignoring it", line.address)
            chosen = self._chosen
            is_overtaken = chosen not in (None, line) and self._leader() is line
            stale = chosen.opened if chosen and is_overtaken else None
        if stale:
            stale[0].close()


def channel_to(
    addresses: Addresses, network: Network, timeout_seconds: float, patience_seconds: float
) -> Channel | Leaders:
    if len(addresses) == 1:
        return Channel(addresses[0], network, timeout_seconds)
    return Leaders(addresses, network, timeout_seconds, patience_seconds)
