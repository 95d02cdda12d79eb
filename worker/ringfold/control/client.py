"""The calls that commands and launchers make to a coordinator."""

import contextlib

import grpc
from google.protobuf.message import Message

from ringfold.control.leaders import channel_to
from ringfold.process.settings import Network
from ringfold_protos.address import Addresses
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol import rpc, wire
from ringfold_protos.protocol.history import History
from ringfold_protos.protocol.status import Status
from ringfold_protos.v1 import coordinator_pb2

_TIMEOUT_SECONDS = 5.0
# A full history has tens of thousands of entries.
_HISTORY_TIMEOUT_SECONDS = 30.0
_EXPLAINED = (
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INTERNAL,
)


def fetch_status(coordinator: Addresses, network: Network, job: str = "") -> Status:
    reply = _call(coordinator, network, "GetStatus", coordinator_pb2.PlanRequest(job=job))
    return wire.decode(reply, coordinator_pb2.Status, Status)


def fetch_history(coordinator: Addresses, network: Network, job: str = "") -> History:
    request = coordinator_pb2.PlanRequest(job=job)
    reply = _call(coordinator, network, "GetHistory", request, _HISTORY_TIMEOUT_SECONDS)
    return wire.decode(reply, coordinator_pb2.History, History)


def give_command(
    coordinator: Addresses, network: Network, method: str, job: str, worker: str = ""
) -> str:
    """Returns what the coordinator has done, in a sentence."""
    request = coordinator_pb2.WorkerRequest(job=job, worker=worker)
    return coordinator_pb2.Receipt.FromString(_call(coordinator, network, method, request)).message


def _call(
    coordinator: Addresses,
    network: Network,
    method: str,
    request: Message,
    timeout_seconds: float = _TIMEOUT_SECONDS,
) -> bytes:
    channel = channel_to(coordinator, network, _TIMEOUT_SECONDS, rpc.ELECTION_SECONDS)
    with contextlib.closing(channel):
        opened, metadata = channel.open()
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = opened.unary_unary(rpc.method(method))
        try:
            return call(request.SerializeToString(), timeout_seconds, metadata)
        except grpc.RpcError as error:
            if error.code() in _EXPLAINED:
                raise RingfoldError(error.details()) from None
            raise channel.explain(error) from None
