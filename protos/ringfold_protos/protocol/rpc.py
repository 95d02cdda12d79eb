"""The gRPC names, credentials and options that both sides share."""

from ringfold_protos.limits import MAX_MESSAGE_BYTES, MAX_REPLY_BYTES, MAX_WORKERS
from ringfold_protos.protocol.timing import Timing

SERVICE = "ringfold.v1.Coordinator"
RECONNECT_SECONDS = 1.0
"""The longest that a worker pauses between attempts to reach the coordinator."""
RETURN_SECONDS = 5 * RECONNECT_SECONDS
"""By then a worker has found a restarted coordinator. One pause is not enough on a busy host."""
ELECTION_SECONDS = 6.0
"""By then a standby has taken over from a leader that has died."""
STANDS_BY = "it stands by"
"""A standby's refusal begins so."""

Options = list[tuple[str, int]]
Metadata = tuple[tuple[str, str], ...]


def method(name: str) -> str:
    return f"/{SERVICE}/{name}"


def authorization(token: str | None) -> Metadata:
    return (("authorization", f"Bearer {token}"),) if token else ()


def client_options() -> Options:
    return [
        *_keepalive(interval_seconds=5, timeout_seconds=10),
        ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
        ("grpc.enable_http_proxy", 0),
        # Otherwise groups of one process share a connection, and with it their fate.
        ("grpc.use_local_subchannel_pool", 1),
    ]


def server_options(timing: Timing, *, shares_port: bool) -> Options:
    return [
        *_keepalive(timing.ping_interval, timing.ping_timeout),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # Workers send little, so a fixed window serves, and spares each message a ping.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", MAX_MESSAGE_BYTES // 4),
        # By default, gRPC cancels calls when more than 1,000 are waiting to be taken up.
        ("grpc.server.max_pending_requests", 4 * MAX_WORKERS),
        ("grpc.server.max_pending_requests_hard_limit", 4 * MAX_WORKERS),
        # It is on by default, and would let a second coordinator take half of the workers.
        ("grpc.so_reuseport", int(shares_port)),
    ]


def _keepalive(interval_seconds: float, timeout_seconds: float) -> Options:
    # gRPC's own threads answer pings, so a worker that holds the GIL still counts as alive.
    return [
        ("grpc.keepalive_time_ms", int(interval_seconds * 1000)),
        ("grpc.keepalive_timeout_ms", int(timeout_seconds * 1000)),
        ("grpc.http2.ping_timeout_ms", int(timeout_seconds * 1000)),
        ("grpc.http2.max_pings_without_data", 0),
    ]
