"""The pump alone, on a socket pair: what it refuses, and what a peer can do to it."""

import contextlib
import os
import resource
import signal
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfold import _native
from ringfold._native import Extent, Format, Loan, Operand, Phase, Place, Program, Space, Step
from ringfold.transport import segments

BYTES, SIGNATURE, SLICE = Format(1, 1), b"s" * 16, 64
MEMORY, LINK = Operand(Place.MEMORY, 0, 0, BYTES), Operand(Place.LINK, 0, 0, BYTES)


def program(lengths, source, target, count=None):
    space = Space([Extent(index, 0, length) for index, length in enumerate(lengths)])
    step = Step(count or sum(lengths), None, [source], [target])
    return Program([7], [space], [Phase(SLICE, 2, 0, [[step]])])


def frames(data, call=1):
    parts = (data[at : at + SLICE] for at in range(0, len(data), SLICE))
    return b"".join(struct.pack("=q16sII", call, SIGNATURE, len(part), 0) + part for part in parts)


@contextlib.contextmanager
def linked():
    pump, (mine, theirs) = _native.CallQueue(0.0, 0).pump, socket.socketpair()
    with mine, theirs:
        mine.setblocking(False)
        pump.add_link(7, _native.LinkEnd.plain(mine.fileno()))
        yield pump, theirs
        pump.drop_links()


def start(pump, program, buffers, call=1):
    pump.begin(call, SIGNATURE)
    return pump.start(program, [np.frombuffer(each, np.uint8) for each in buffers])


def receive(pump, buffers):
    return start(pump, program([*map(len, buffers)], LINK, MEMORY), buffers)


@given(st.lists(st.binary(max_size=200), min_size=1, max_size=6).filter(any))
def test_extents_travel_as_one_run_of_frames(parts):
    with linked() as (pump, peer):
        sending = program([*map(len, parts)], MEMORY, LINK)
        assert start(pump, sending, parts) == _native.DONE
        wire = peer.recv(2**16)
        assert wire == frames(b"".join(parts))
        peer.sendall(wire)
        assert receive(pump, arrays := [bytearray(len(part)) for part in parts]) == _native.DONE
        assert arrays == parts


@given(st.integers(0, 2 * (32 + SLICE) - 1), st.booleans())
def test_a_cut_stream_or_a_wrong_header_is_never_done(at, is_cut):
    wire = bytearray(frames(bytes(2 * SLICE)))
    if is_cut:
        del wire[at:]
    else:
        wire[at % 32 + (32 + SLICE) * (at > SLICE)] ^= 0x80
    with linked() as (pump, peer):
        peer.sendall(wire)
        peer.close()
        status = receive(pump, [bytearray(2 * SLICE)])
        assert (status, pump.faulty_link) == (_native.BROKEN if is_cut else _native.MISMATCH, 7)


def test_a_decline_after_a_grant_does_not_free_an_array_that_is_still_lent():
    grant, decline, receipt = (struct.pack("=q16sII", 0, b"", 0, kind) for kind in (4, 5, 7))
    array = np.zeros(20 * _native.MESSAGE_FRAME_BYTES, np.uint8)
    messenger, (mine, theirs) = _native.Messenger(0.0), socket.socketpair()
    send = _native.Transfer(7, True, True, 0, SIGNATURE, b"", [array])
    with mine, theirs, contextlib.ExitStack() as stack:
        stack.callback(messenger.stop)
        mine.setblocking(False)
        messenger.connect(7, True, _native.LinkEnd.plain(mine.fileno()))
        messenger.post(send, 0)
        theirs.recv(4096)
        theirs.sendall(grant)
        theirs.recv(array.nbytes + 20 * len(grant), socket.MSG_WAITALL)
        theirs.sendall(decline)
        assert not messenger.wait(send, 0.1)
        theirs.sendall(receipt)
        assert messenger.wait(send, 30)
        assert send.is_done


@pytest.mark.parametrize("is_revoked", [False, True])
def test_a_peer_reads_a_lent_array_where_it_lies_unless_its_owner_has_given_up(is_revoked):
    size, shape = 2**16, _native.SegmentShape(4, 2**16)
    lender, reader = pumps = [_native.CallQueue(0.0, 0).pump for _ in range(2)]
    offer, sockets = segments.create(shape.bytes), socket.socketpair()
    for side, pump in enumerate(pumps):
        pump.add_link(
            7, _native.LinkEnd.shared(sockets[side].fileno(), offer.descriptor, shape, bool(side))
        )
    os.close(offer.descriptor)

    def whole(source, target):
        phase = Phase(size, 2, 0, [[Step(size, None, [source], [target])]], Loan.REVOCABLE)
        return Program([7], [Space([Extent(0, 0, size)])], [phase])

    # From the first frame the reader learns that it may borrow.
    given, received = bytearray(size), bytearray(size)
    assert start(lender, whole(MEMORY, LINK), [given]) == _native.DONE
    assert start(reader, whole(LINK, MEMORY), [received]) == _native.DONE
    assert start(lender, whole(MEMORY, LINK), [given], call=2) == _native.DONE
    if is_revoked:
        lender.drop_links()
    given[:5] = b"later"
    status = start(reader, whole(LINK, MEMORY), [received], call=2)
    for pump, end in zip(pumps, sockets, strict=True):
        pump.drop_links()
        end.close()
    assert status == _native.BROKEN if is_revoked else (status, received) == (_native.DONE, given)


def test_a_wait_is_interrupted_and_resumed():
    with linked() as (pump, peer):
        threading.Timer(0.01, pump.interrupt).start()
        receiving = program([3], LINK, MEMORY)
        assert start(pump, receiving, [array := bytearray(3)]) == _native.INTERRUPTED
        pump.clear_interrupt()
        peer.sendall(frames(b"abc"))
        assert (pump.resume(), array) == (_native.DONE, b"abc")


def test_nothing_outside_the_arrays_can_be_touched():
    with pytest.raises(ValueError, match="outside its space"):
        program([8], LINK, MEMORY, count=9)
    with linked() as (pump, _):
        for array in (np.zeros(7, np.uint8), np.frombuffer(bytes(8)), np.zeros(16, np.uint8)[::2]):
            with pytest.raises(ValueError, match=r"too short|read-only|contiguous"):
                pump.start(program([8], LINK, MEMORY), [array])


def lend_pages(_, pipes_allowed):
    """Sends once whole, and returns the status of a second time, when the reader hangs up."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    data = np.random.default_rng(0).bytes(3 << 20)
    phase = Phase(len(data), 2, 0, [[Step(len(data), None, [MEMORY], [LINK])]], Loan.UNTIL_RECEIVED)
    lending = Program([7], [Space([Extent(0, 0, len(data))])], [phase])
    with linked() as (pump, peer), ThreadPoolExecutor(1) as reader:
        received = reader.submit(peer.recv, 32 + len(data), socket.MSG_WAITALL)
        if not pipes_allowed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        assert start(pump, lending, [data]) == _native.DONE
        assert received.result()[32:] == data
        reader.submit(lambda: (peer.recv(100_000, socket.MSG_WAITALL), peer.close()))
        return start(pump, lending, [data], call=2)


def test_lent_pages_arrive_with_or_without_a_pipe_and_raise_no_sigpipe(cluster):
    worker = cluster.worker()  # UBSan needs a pipe too, when it first meets a type.
    assert [worker.run(lend_pages, allowed) for allowed in (True, False)] == [_native.BROKEN] * 2
