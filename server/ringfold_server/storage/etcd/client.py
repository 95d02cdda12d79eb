"""Makes each request to one member of etcd after another, until one carries it out.

It uses aetcd's bindings, and not its `Client`, which has neither TLS nor a second member.
"""

import itertools
import logging
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import grpc

from ringfold_protos.text import clipped, printable
from ringfold_server.storage.etcd.keys import Created, Delete, Holds, Pair, Put, Unavailable
from ringfold_server.storage.etcd.settings import EtcdSettings
from ringfold_server.storage.store import StoreError

try:
    from aetcd import rpc
except ImportError:
    raise StoreError(
        "--store needs etcd's client: install Ringfold with its extra [etcd]"
    ) from None

logger = logging.getLogger("ringfold.coordinator")

T = TypeVar("T")

# A member that has gone silent must not use up the lease, and a slow one gets longer each round.
_FIRST_TIMEOUT_SECONDS, _LONGEST_TIMEOUT_SECONDS = 0.75, 15.0
_LOGIN_SECONDS = 1.0
_PAUSE_SECONDS = 0.1
_PAIRS_AT_ONCE = 64
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
)
_Code = grpc.StatusCode
_REFUSALS = _Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED, _Code.INVALID_ARGUMENT


class _Connection:
    def __init__(self, settings: EtcdSettings, target: str) -> None:
        if any(files := settings.read_files()):
            credentials = grpc.ssl_channel_credentials(*files)
            self.channel = grpc.secure_channel(target, credentials, _OPTIONS)
        else:
            self.channel = grpc.insecure_channel(target, _OPTIONS)
        self.kv, self.leases = rpc.KVStub(self.channel), rpc.LeaseStub(self.channel)
        # A member that is cut off from the others then refuses at once.
        self.metadata = [("hasleader", "true")]

    def log_in(self, user: str, password: str, seconds: float) -> None:
        request = rpc.AuthenticateRequest(name=user, password=password)
        try:
            reply = rpc.AuthStub(self.channel).Authenticate(request, seconds, self.metadata)
        except grpc.RpcError as error:
            if "authentication is not enabled" not in (error.details() or ""):
                raise
        else:
            self.metadata.append(("token", reply.token))


class Client:
    """The real `Keys`, for one thread. If it `is_patient`, it tries until it is closed."""

    def __init__(self, settings: EtcdSettings, *, is_patient: bool) -> None:
        self.name, self.problem = str(settings), ""
        self.identity = ""
        """Of the cluster and the prefix, once a member has answered a `get`."""
        self._settings, self._is_patient = settings, is_patient
        self._prefix = f"{settings.prefix}/".encode()
        self._members = itertools.cycle(settings.members)
        self._member = next(self._members)
        self._connection: _Connection | None = None
        self._seconds = _FIRST_TIMEOUT_SECONDS
        self._may_compact = True
        self._closed = threading.Event()

    @property
    def is_timing_out(self) -> bool:
        return self._seconds > _FIRST_TIMEOUT_SECONDS

    def get(self, key: bytes) -> Pair | None:
        request = rpc.RangeRequest(key=self._prefix + key)
        reply = self._ask(lambda etcd: etcd.kv.Range, request)
        self.identity = f"{reply.header.cluster_id:x}{self._settings.prefix}"
        return next(map(self._pair, reply.kvs), None)

    def scan(self, start: bytes, end: bytes) -> list[Pair]:
        pairs: list[Pair] = []
        while True:
            first = pairs[-1].key + b"\0" if pairs else start
            request = rpc.RangeRequest(
                key=self._prefix + first, range_end=self._prefix + end, limit=_PAIRS_AT_ONCE
            )
            reply = self._ask(lambda etcd: etcd.kv.Range, request)
            pairs += map(self._pair, reply.kvs)
            if not reply.more:
                return pairs

    def transact(
        self, conditions: Sequence[Created | Holds], changes: Sequence[Put | Delete]
    ) -> bool:
        request = rpc.TxnRequest(
            compare=map(self._compare, conditions), success=map(self._operation, changes)
        )
        return bool(self._ask(lambda etcd: etcd.kv.Txn, request).succeeded)

    def compact(self, revision: int) -> None:
        def attempt(etcd: _Connection) -> None:
            try:
                etcd.kv.Compact(
                    rpc.CompactionRequest(revision=revision), self._seconds, etcd.metadata
                )
            except grpc.RpcError as error:
                if error.code() is _Code.PERMISSION_DENIED:
                    self._may_compact = False
                    logger.warning(
                        "this user may not compact etcd's history, so etcd must do that itself: "
                        "give it --auto-compaction-retention"
                    )
                elif error.code() is not _Code.OUT_OF_RANGE:  # Somebody has gone further.
                    raise

        if self._may_compact:
            self._try(attempt)

    def grant(self, seconds: int) -> int:
        request = rpc.LeaseGrantRequest(TTL=seconds)
        return int(self._ask(lambda etcd: etcd.leases.LeaseGrant, request).ID)

    def renew(self, lease: int) -> bool:
        def attempt(etcd: _Connection) -> bool:
            requests = iter([rpc.LeaseKeepAliveRequest(ID=lease)])
            (reply,) = etcd.leases.LeaseKeepAlive(requests, self._seconds, etcd.metadata)
            return bool(reply.TTL > 0)

        return self._try(attempt)

    def revoke(self, lease: int) -> None:
        self._ask(lambda etcd: etcd.leases.LeaseRevoke, rpc.LeaseRevokeRequest(ID=lease))

    def close(self) -> None:
        self._closed.set()
        self._hang_up()

    def _ask(self, method: Callable[[_Connection], Any], request: object) -> Any:
        return self._try(lambda etcd: method(etcd)(request, self._seconds, etcd.metadata))

    def _try(self, attempt: Callable[[_Connection], T]) -> T:
        """The member that failed gets a second turn, since only its login may have expired."""
        while not self._closed.is_set():
            for _ in range(len(self._settings.members) + 1):
                try:
                    result = attempt(self._connection or self._connect())
                except (grpc.RpcError, StoreError, ValueError) as error:
                    failure = self._give_up_on_member(error)
                else:
                    self.problem, self._seconds = "", _FIRST_TIMEOUT_SECONDS
                    return result
            self.problem = str(failure)
            if not self._is_patient:
                raise failure
            self._closed.wait(_PAUSE_SECONDS)
        raise Unavailable("the coordinator is stopping")

    def _connect(self) -> _Connection:
        if self._closed.is_set():
            raise ValueError("the client is closed")
        self._connection = connection = _Connection(self._settings, f"dns:///{self._member}")
        if self._settings.user:
            seconds = self._seconds + _LOGIN_SECONDS
            connection.log_in(self._settings.user, self._settings.password, seconds)
        return connection

    def _give_up_on_member(self, error: Exception) -> Unavailable:
        """A new connection also spares the next attempt the backoff of TCP and of gRPC."""
        member, self._member = self._member, next(self._members)
        self._hang_up()
        if not isinstance(error, grpc.RpcError):
            return Unavailable(str(error))
        code, details = error.code(), printable(clipped(error.details() or "", 300))
        if code in _REFUSALS:
            advice = "Check ETCDCTL_USER, ETCDCTL_PASSWORD, and that user's right to the prefix"
            return Unavailable(f"etcd at {member} says: {details}. {advice}", is_refusal=True)
        if code is _Code.DEADLINE_EXCEEDED:
            self._seconds = min(1.25 * self._seconds, _LONGEST_TIMEOUT_SECONDS)
        is_tls = re.search("SSL|TSI_|[Hh]andshak|Socket closed", details)
        advice = (
            ". If it uses TLS, check ETCDCTL_CACERT, ETCDCTL_CERT and ETCDCTL_KEY" if is_tls else ""
        )
        return Unavailable(f"etcd at {member} cannot be used ({details}){advice}")

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.channel.close()

    def _pair(self, found: Any) -> Pair:
        key = found.key.removeprefix(self._prefix)
        return Pair(key, found.value, found.create_revision, found.lease)

    def _compare(self, condition: Created | Holds) -> Any:
        key = self._prefix + condition.key
        if isinstance(condition, Holds):
            return rpc.Compare(key=key, target="VALUE", value=condition.value)
        return rpc.Compare(key=key, target="CREATE", create_revision=condition.revision)

    def _operation(self, change: Put | Delete) -> Any:
        if isinstance(change, Put):
            put = rpc.PutRequest(
                key=self._prefix + change.key, value=change.value, lease=change.lease
            )
            return rpc.RequestOp(request_put=put)
        keys = {"key": self._prefix + change.start, "range_end": self._prefix + change.end}
        return rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(**keys))
