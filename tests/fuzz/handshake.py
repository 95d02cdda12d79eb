"""Both sides of the handshake. No link opens without a right proof, and nothing else is raised."""

import contextlib
import os
import socket

import atheris

from ringfold.transport import dialing, handshake, listener, segments, stepping
from tests.fuzz.atheris_main import run

SECRET = b"secret"
NAME = handshake.LinkName("r" * 32, 1, 2, 3, 0)
OFFER = segments.create(4096)
PORT = listener.Listener(socket.AF_INET, "127.0.0.1", [0])
PORT.admit(NAME.run_id, NAME.acceptor, SECRET)
# From here on the fuzzer's thread does its work, so that an exception is seen.
PORT.close()


def damaged(data, choices):
    for _ in range(choices.ConsumeIntInRange(0, 3)):
        at, cut = choices.ConsumeIntInRange(0, len(data)), choices.ConsumeIntInRange(0, 8)
        added = cut if choices.ConsumeBool() else choices.ConsumeIntInRange(0, 8)
        data = data[:at] + choices.ConsumeBytes(added) + data[at + cut :]
    return data


def against_acceptor(choices, ours, theirs):
    def send(data):
        split = choices.ConsumeIntInRange(0, len(data))
        for part in (data[:split], data[split:]):
            with contextlib.suppress(BrokenPipeError):
                ours.sendall(part)
            if theirs.fileno() in PORT._handshakes:
                PORT._advance(theirs.fileno())

    PORT._begin(theirs)
    request = damaged(
        handshake.Request(NAME, offer=OFFER if choices.ConsumeBool() else None).with_nonce(),
        choices,
    )
    send(request)
    is_proved = False
    with contextlib.suppress(BlockingIOError, ConnectionResetError):
        nonce = ours.recv(4096, socket.MSG_DONTWAIT)[: handshake.NONCE_BYTES]
        right = handshake.proof(SECRET, b"dialer", request, nonce)
        send(proof := damaged(right, choices))
        is_proved = proof.startswith(right)
    for link in PORT._ready.values():
        assert is_proved
        assert link.segment is None or handshake.Request.parse(request).offer == OFFER
    PORT.discard(lambda _: True)
    PORT._handshakes.clear()


def against_dialer(choices, ours, theirs):
    replies = []

    class Answered(socket.socket):
        def sendall(self, data):
            if not replies:
                nonce = choices.ConsumeBytes(16).ljust(handshake.NONCE_BYTES)
                replies.append(nonce + handshake.proof(SECRET, b"acceptor", data, nonce))
                replies.append(damaged(replies[0] + handshake.OVER_TCP, choices))
                ours.sendall(replies[1])
                ours.shutdown(socket.SHUT_WR)

    with Answered(fileno=theirs.detach()) as connection, contextlib.suppress(OSError):
        stepping.finish(
            dialing._shake_hands(connection, handshake.Request(NAME, offer=OFFER), SECRET)
        )
        assert replies[1].startswith(replies[0])


def fuzz(data):
    choices = atheris.FuzzedDataProvider(data)
    descriptors = os.listdir("/proc/self/fd")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        (against_acceptor if choices.ConsumeBool() else against_dialer)(choices, ours, theirs)
    assert os.listdir("/proc/self/fd") == descriptors


run(fuzz, "ringfold.transport")
