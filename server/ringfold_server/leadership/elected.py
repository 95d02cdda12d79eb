"""The office of a coordinator that shares etcd with others.

A thread of its own keeps the lease, so that a busy event loop cannot lose it. A leader that cannot
reach etcd stays in office, though in doubt: its writes are fenced anyway, and if etcd has merely
lost its quorum, it extends every lease when that is back.
"""

import contextlib
import logging
import threading
import time

from ringfold_protos.text import printable
from ringfold_server.leadership.election import LEASE_SECONDS, Election
from ringfold_server.leadership.office import Standing
from ringfold_server.storage.etcd.client import Client
from ringfold_server.storage.etcd.keys import Unavailable
from ringfold_server.storage.etcd.settings import EtcdSettings
from ringfold_server.storage.etcd.store import EtcdStore
from ringfold_server.storage.store import Deposed, StoreError

logger = logging.getLogger("ringfold.coordinator")

_RENEWAL_SECONDS = 0.5
_FIRST_RETRY_SECONDS = 1.0
_STANDBY_SECONDS = 0.1
_RESIGNATION_SECONDS = 2.0
_MOST_RENEWALS_IN_VAIN = 20


class Elected:
    """A standby whose token is not the leader's is refused, unless that token `may_differ`."""

    def __init__(
        self, settings: EtcdSettings, name: str, token_hint: str = "", *, may_differ: bool = True
    ) -> None:
        self._settings, self._token_hint, self._may_differ = settings, token_hint, may_differ
        self._client = Client(settings, is_patient=False)
        self._election = Election(self._client, name, token_hint)
        self._known = Standing(0), time.monotonic()
        """And when etcd was asked for it."""
        self._writer: Client | None = None
        self._renewals_in_vain = 0
        self._refusal = ""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ringfold-election", daemon=True)

    def __enter__(self) -> "Elected":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.resign()
        self._thread.join(_RESIGNATION_SECONDS)
        self._client.close()
        self._thread.join()

    @property
    def standing(self) -> Standing:
        if self._refusal:
            raise StoreError(self._refusal)
        standing, asked_at = self._known
        if time.monotonic() - asked_at < LEASE_SECONDS:
            return standing
        return standing._replace(doubt=self._client.problem or f"{self._settings} is not answering")

    def store_of(self, term: int) -> EtcdStore:
        self._writer = Client(self._settings, is_patient=True)
        return EtcdStore(self._writer, term)

    def resign(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        pause = 0.0
        while not (self._refusal or self._stopping.wait(pause)):
            try:
                pause = self._take_part()
            except Unavailable as failure:
                # Once they have worked, credentials may just be in the midst of a change.
                if failure.is_refusal and not self._known[0].store:
                    self._refusal = str(failure)
                pause = _STANDBY_SECONDS if self._known[0].store else _FIRST_RETRY_SECONDS
                self._renewals_in_vain = 0
        with contextlib.suppress(Unavailable):
            self._election.resign()

    def _take_part(self) -> float:
        """Returns the pause before the next time."""
        election, asked_at = self._election, time.monotonic()
        election.take_part()
        if not self._known[0].store:
            self._compare_tokens()
        pause = _RENEWAL_SECONDS if election.term else _STANDBY_SECONDS
        # A faulty path may pass small requests and no large one, so another should have a turn.
        is_stuck = election.term and self._writer and self._writer.is_timing_out
        self._renewals_in_vain = self._renewals_in_vain + 1 if is_stuck else 0
        if self._renewals_in_vain >= _MOST_RENEWALS_IN_VAIN:
            election.resign()
            pause, self._writer = LEASE_SECONDS, None
        standing = Standing(
            election.term, election.leader, self._client.identity, "", election.lease
        )
        self._known = standing, asked_at
        return pause

    def _compare_tokens(self) -> None:
        hints, leader = (self._token_hint, self._election.leaders_hint), self._election.leader
        if all(hints) and len(set(hints)) > 1:
            text = (
                f"this coordinator has another token than {printable(leader)}, which leads, so it "
                "would admit none of its users. Give both the same RINGFOLD_TOKEN or --token-file"
            )
            if self._may_differ:
                logger.warning("%s", text)
            else:
                self._refusal = text


def copy_in(image: bytes, settings: EtcdSettings) -> None:
    """It leads while it writes, so that no coordinator can start on half a store."""
    with Elected(settings, "ringfold copy-store") as office:
        while not (standing := office.standing).leader:
            if standing.doubt:
                raise StoreError(standing.doubt)
            time.sleep(_STANDBY_SECONDS)
        if not standing.term:
            raise StoreError(f"{standing.leader} is using {settings}: stop its coordinators first")
        keys = Client(settings, is_patient=False)
        with contextlib.closing(EtcdStore(keys, standing.term)) as store:
            try:
                store.fill(image)
            except (Unavailable, Deposed) as error:
                cause = str(error) or "its lease has expired"
                raise StoreError(f"the copy was cut short, so try again: {cause}") from None
