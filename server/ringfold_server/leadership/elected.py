"""The office of a coordinator that shares etcd with others.

A thread of its own keeps the lease, so that a busy event loop cannot lose it. A leader that cannot
reach etcd stays in office, though in doubt: its writes are fenced anyway, and if etcd has merely
lost its quorum, it extends every lease when that is back.
"""

import contextlib
import threading
import time

from ringfold_server.leadership.election import LEASE_SECONDS, Election
from ringfold_server.leadership.office import Standing
from ringfold_server.storage.etcd.client import Client
from ringfold_server.storage.etcd.keys import Unavailable
from ringfold_server.storage.etcd.settings import EtcdSettings
from ringfold_server.storage.etcd.store import EtcdStore
from ringfold_server.storage.store import Deposed, StoreError

_RENEWAL_SECONDS = 0.5
_STANDBY_SECONDS = 0.1
_RESIGNATION_SECONDS = 2.0


class Elected:
    def __init__(self, settings: EtcdSettings, name: str) -> None:
        self._settings = settings
        self._client = Client(settings, is_patient=False)
        self._election = Election(self._client, name)
        self._known = Standing(0), time.monotonic()
        """And when etcd was asked for it."""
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
        return EtcdStore(Client(self._settings, is_patient=True), term)

    def resign(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        election, pause = self._election, 0.0
        while not self._stopping.wait(pause):
            asked_at = time.monotonic()
            try:
                election.take_part()
            except Unavailable as failure:
                # Once they have worked, credentials may just be in the midst of a change.
                if failure.is_refusal and not self._known[0].store:
                    self._refusal = str(failure)
                    break
                pause = _STANDBY_SECONDS
            else:
                self._known = (
                    Standing(election.term, election.leader, self._client.identity),
                    asked_at,
                )
                pause = _RENEWAL_SECONDS if election.term else _STANDBY_SECONDS
        with contextlib.suppress(Unavailable):
            election.resign()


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
