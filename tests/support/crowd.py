"""Thousands of simulated workers in one process, each on a TLS connection of its own.

They say what real ones do: an introduction, a `Hello`, answers to probes and notices, and a
heartbeat. They write HTTP/2 by hand, since gRPC's client would take more of the two cores than the
coordinator does. Only one decodes its plans, and the others check that theirs are the same bytes.
"""

import asyncio
import random
import socket
import ssl
import struct
import time
import zlib
from dataclasses import replace

from ringfold.agreement.outbox import Outbox
from ringfold_protos.protocol import messages, rpc, trust, wire
from ringfold_protos.protocol.messages import Answer, Cause
from ringfold_protos.protocol.timing import Timing
from ringfold_protos.v1.coordinator_pb2 import CoordinatorMessage, Introduction

_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS, _INTRODUCTION, _SESSION, _WINDOW = 4, 1, 3, 1 << 30
_WORKERS_A_HOST, _CONNECTING_AT_ONCE = 8, 256


def _frame(kind, flags, stream, payload=b""):
    return struct.pack("!IBI", len(payload) << 8 | kind, flags, stream) + payload


def _message(stream, data, flags=0):
    return _frame(_DATA, flags, stream, struct.pack("!BI", 0, len(data)) + data)


def _call(stream, method, metadata=()):
    fields = [(":method", "POST"), (":scheme", "https"), (":path", rpc.method(method))]
    fields += [(":authority", trust.SERVER_NAME), ("content-type", "application/grpc")]
    fields += [("te", "trailers"), *metadata]
    literals = (b"\0%c%s%c%s" % (len(k), k.encode(), len(v), v.encode()) for k, v in fields)
    return _frame(_HEADERS, _END_HEADERS, stream, b"".join(literals))


_PREFACE = (
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    + _frame(_SETTINGS, 0, 0, struct.pack("!HIHI", 4, _WINDOW, 5, 1 << 22))
    + _frame(_WINDOW_UPDATE, 0, 0, struct.pack("!I", _WINDOW))
)


class _Worker:
    """asyncio's own TLS would fill a buffer of 256 KiB for each."""

    def __init__(self, crowd, hello):
        self.crowd, self.hello = crowd, hello
        self._frames, self._messages = bytearray(), bytearray()
        self._socket = self._beat = None

    async def connect(self, address, tls):
        loop, plain = asyncio.get_running_loop(), socket.socket()
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.connect((address.host, address.port))
        plain.setblocking(False)
        self._socket = tls.wrap_socket(plain, do_handshake_on_connect=False)
        readable = asyncio.Event()
        loop.add_reader(self._socket.fileno(), readable.set)
        while True:
            try:
                self._socket.do_handshake()
                break
            except ssl.SSLWantReadError:
                readable.clear()
                await readable.wait()
        loop.add_reader(self._socket.fileno(), self._read)
        key = trust.digest(self.crowd.token)
        certificate = self._socket.getpeercert(binary_form=True)
        subject = trust.fingerprint(certificate), random.randbytes(trust.NONCE_BYTES)
        proof = trust.proof(key, "client", *subject)
        request = Introduction(
            fingerprint=subject[0], nonce=subject[1], hint=trust.hint(key), proof=proof
        ).SerializeToString()
        opening = _call(_INTRODUCTION, "Introduce") + _message(_INTRODUCTION, request, _END_STREAM)
        self._socket.send(_PREFACE + opening)

    def close(self):
        if self._beat:
            self._beat.cancel()
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _read(self):
        frames = self._frames
        try:
            frames += (data := self._socket.recv(1 << 14))
        except ssl.SSLWantReadError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            self.crowd.fail(f"{self.hello.name} has lost its connection")
        while len(frames) >= 9 and len(frames) >= (end := 9 + int.from_bytes(frames[:3])):
            kind, flags, stream = struct.unpack_from("!BBI", frames, 3)
            payload = frames[9:end]
            del frames[:end]
            if kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._socket.send(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
            elif (kind, stream) == (_DATA, _INTRODUCTION):
                self.crowd.last_hello_at = time.perf_counter()
                call = _call(_SESSION, "Attach", rpc.authorization(self.crowd.token))
                self._socket.send(call + _message(_SESSION, wire.encode_from_worker(self.hello)))
                self._beat_later(self.crowd.timing.heartbeat - self.crowd.timing.probe)
            elif kind == _DATA:
                self._take(payload)

    def say(self, message):
        self._socket.send(_message(_SESSION, wire.encode_from_worker(message)))

    def _beat_later(self, seconds):
        def beat():
            self._socket.send(self.crowd.heartbeat)
            self._beat_later(self.crowd.timing.heartbeat)

        self._beat = asyncio.get_running_loop().call_later(seconds, beat)

    def _take(self, payload):
        data = self._messages
        data += payload
        while len(data) >= 5 and len(data) >= (end := 5 + int.from_bytes(data[1:5])):
            self._hear(bytes(data[5:end]))
            del data[:end]

    def _hear(self, data):
        crowd = self.crowd
        match CoordinatorMessage.DESCRIPTOR.fields_by_number[data[0] >> 3].name:
            case "verdict" | "deflated":
                crowd.note_verdict(data)
            case "notice":
                self._socket.send(crowd.report)
            case "probe":
                probe = CoordinatorMessage.FromString(data).probe
                for target in probe.targets:
                    answer = Answer.REFUSED if target.id in crowd.dead else Answer.RUNNING
                    self.say(messages.Probed(probe.asked_at, target.id, answer))
            case "dismissal":
                crowd.fail(wire.decode_from_coordinator(data))


class Crowd:
    """One elastic job. Its names, ids and addresses are as hard to compress as real ones."""

    def __init__(self, size, token):
        dice, settings = random.Random(size), messages.JobSettings(size, min_workers=1)
        hosts = [f"node-{n:04}/{dice.randbytes(6).hex()}" for n in range(size)]
        self.token, self.dead, self.workers, self.timing = token, set(), [], Timing(workers=size)
        for rank in range(size):
            host = rank // _WORKERS_A_HOST
            name = f"{hosts[host][:9]}:{dice.randrange(1 << 18)}"
            address = f"10.0.{host >> 8}.{host & 255}:{dice.randrange(32768, 61000)}"
            place = name, hosts[host], address, settings, 600.0
            hello = messages.Hello(f"crowd-{size}", dice.getrandbits(64), *place, rank=rank)
            self.workers.append(_Worker(self, hello))
        progress = messages.Progress(7, "all_reduce", calls=8, bytes_sent=1 << 30, steps=2)
        self.heartbeat = _message(_SESSION, wire.encode_from_worker(progress))
        self._outbox, self._plan = Outbox(hello), None

    async def attach(self, address):
        """Returns the first plan, once every worker has it."""

        async def connect(worker):
            async with turns:
                await worker.connect(address, tls)

        turns = asyncio.Semaphore(_CONNECTING_AT_ONCE)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        tls.set_alpn_protocols(["h2"])
        tls.set_ecdh_curve("prime256v1")
        verdict = self._expect()
        await asyncio.gather(*map(connect, self.workers))
        return await verdict

    async def lose(self, rank):
        """Returns the next plan, once every survivor has it."""
        victim, neighbour = self.workers.pop(rank), self.workers[rank]
        report = messages.Report(self._plan.epoch, Cause.NOTICE, held=7, entered=8, signature=b"s")
        self.report = _message(_SESSION, wire.encode_from_worker(report))
        self.dead.add(victim.hello.id)
        victim.close()
        neighbour.say(replace(report, cause=Cause.LINK, unreachable=(victim.hello.id,)))
        return await self._expect()

    def close(self):
        for worker in self.workers:
            worker.close()

    def note_verdict(self, data):
        self._checksums.append(zlib.crc32(data))
        if len(self._checksums) == len(self.workers) and not self._verdict.done():
            assert len(set(self._checksums)) == 1
            self.verdict_bytes = len(data)
            self._plan = self._outbox.note(wire.decode_from_coordinator(data)).plan
            self._verdict.set_result(self._plan)

    def fail(self, cause):
        if not self._verdict.done():
            self._verdict.set_exception(AssertionError(cause))

    def _expect(self):
        self._checksums, self._verdict = [], asyncio.get_running_loop().create_future()
        return self._verdict
