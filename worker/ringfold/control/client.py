"""Asks a coordinator about its jobs."""

import grpc

from ringfold.control.session import lasting_obstacle, open_channel
from ringfold.process.settings import Network
from ringfold_protos.address import Address
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol import rpc, wire
from ringfold_protos.protocol.status import Status
from ringfold_protos.v1 import coordinator_pb2

_TIMEOUT_SECONDS = 5.0


def fetch_status(coordinator: Address, network: Network, job: str = "") -> Status:
    request = coordinator_pb2.PlanRequest(job=job).SerializeToString()
    with open_channel(coordinator, network) as channel:
        get_status: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        get_status = channel.unary_unary(rpc.method("GetStatus"))
        try:
            reply = get_status(request, _TIMEOUT_SECONDS, rpc.authorization(network.token))
        except grpc.RpcError as error:
            unanswered = f"no coordinator answers at {coordinator} ({error.details()})"
            raise RingfoldError(lasting_obstacle(error, coordinator) or unanswered) from None
    return wire.decode(reply, coordinator_pb2.Status, Status)
