"""Very many runs of one worker, which is only a real session with the coordinator."""

import itertools

import grpc

from ringfold_protos.protocol import messages, rpc, wire
from ringfold_server.storage.sqlite import FILE_NAME

_numbers = itertools.count(1)


def run_briefly(coordinator, count):
    """Each has a job's name of its own. In one run of four, the worker goes without a word."""
    metadata = coordinator.metadata
    with grpc.insecure_channel(coordinator.address) as channel:
        attach = channel.stream_stream(rpc.method("Attach"))
        for number in itertools.islice(_numbers, count):
            settings = messages.JobSettings(1, min_workers=1)
            said = [
                messages.Hello(f"job-{number:06}", number, "w", "h", "127.0.0.1:1", settings, 600)
            ]
            said += [messages.Leave(0)] if number % 4 else []
            stream = attach(map(wire.encode_from_worker, said), metadata=metadata)
            replies = map(wire.decode_from_coordinator, stream)
            assert any(isinstance(reply, messages.Verdict) for reply in list(replies))


def store_bytes(coordinator):
    return sum(file.stat().st_size for file in coordinator.state_dir.glob(f"{FILE_NAME}*"))
