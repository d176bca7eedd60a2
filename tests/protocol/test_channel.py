import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

from jaxserve import StartupError
from jaxserve.protocol import channel
from jaxserve.protocol.channel import Channel, ChannelError, StrangerError
from jaxserve.protocol.host_messages import Order, RunForward
from jaxserve.protocol.messages import Adapter, Grammar, Sampling, pack_bias
from jaxserve.protocol.secret import FILE_VARIABLE, VARIABLE, read_secret
from jaxserve.runtime.multihost import orders
from jaxserve.runtime.scheduling.plan import Copy, Masks, Moves, Plan, SlotLoad, Transfers

SECRET = b"0123456789abcdef"


class Tapped(socket.socket):
    """Keeps what is sent. Frames are held back, for the test to deliver as it likes."""

    def __init__(self, connection):
        super().__init__(fileno=connection.detach())
        self.handshake, self.frames = b"", []

    def sendall(self, content):
        self.handshake += content
        super().sendall(content)

    def send(self, content):
        self.frames.append(bytes(content))
        return len(content)


@pytest.fixture
def sockets():
    made = []

    def connect():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            other = socket.create_connection(listener.getsockname())
            made.extend((listener.accept()[0], other))
        return made[-2:]

    yield connect
    for connection in made:
        connection.close()


def meet(first, other, others_secret=SECRET):
    with ThreadPoolExecutor(2) as pool:
        return [
            pool.submit(Channel, first, SECRET, bytes, is_first_host=True),
            pool.submit(Channel, other, others_secret, bytes, is_first_host=False),
        ]


def test_messages_of_any_size_cross_both_ways(sockets):
    first, other = (end.result() for end in meet(*sockets()))
    with ThreadPoolExecutor(1) as pool:
        for message in b"", b"x", bytes(range(256)) * 40_000:
            for sender, receiver in (first, other), (other, first):
                pool.submit(sender.send, message)
                assert receiver.receive() == message


def test_both_ends_find_out_another_secret(sockets):
    for end in meet(*sockets(), b"fedcba9876543210"):
        with pytest.raises(StrangerError, match="another secret"):
            end.result()


@pytest.mark.parametrize("side", [0, 1])
def test_a_recorded_handshake_opens_nothing(sockets, side):
    tapped = list(map(Tapped, sockets()))
    for end in meet(*tapped):
        end.result().close()
    ours, theirs = sockets()
    theirs.sendall(tapped[side].handshake)
    with pytest.raises(StrangerError, match="another secret"):
        Channel(ours, SECRET, bytes, is_first_host=bool(side))


@pytest.mark.parametrize(("opening", "problem"), [(b"GET / HTTP/1.1\r\n\r\n", "protocol"), (b"jaxserve", "silent")])
def test_a_stranger_is_dropped_quickly(sockets, monkeypatch, opening, problem):
    monkeypatch.setattr(channel, "HANDSHAKE_SECONDS", 0.1)
    ours, theirs = sockets()
    theirs.sendall(opening)
    with pytest.raises(ChannelError, match=problem):
        Channel(ours, SECRET, bytes, is_first_host=True)
    assert ours.fileno() == -1


def flip(frame, place):
    changed = bytearray(frame)
    changed[place] ^= 0x80
    return bytes(changed)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda sent, _: flip(sent[1], 0),  # A length of 2 GiB, which must not be waited for.
        lambda sent, _: flip(sent[1], 39),
        lambda sent, _: flip(sent[1], -1),
        lambda sent, _: sent[0],
        lambda sent, _: sent[2],
        lambda _, own: own[1],
    ],
    ids=["length", "body", "mac", "repeated", "skipped", "reflected"],
)
def test_a_frame_that_was_meddled_with_is_refused(sockets, meddle):
    ours, theirs = map(Tapped, sockets())
    first, other = (end.result() for end in meet(ours, theirs))
    for message in b"one", b"two", b"three":
        first.send(message)
        other.send(message)
    theirs.sendall(theirs.frames[0] + meddle(theirs.frames, ours.frames))
    assert first.receive() == b"one"
    with pytest.raises(ChannelError, match="forged"):
        first.receive()
    first.close()
    other.close()


@pytest.mark.parametrize("saved", [SECRET, SECRET + b"\n", b"\xef\xbb\xbf" + SECRET + b" \r\n\r\n"])
def test_a_secret_in_a_file_is_the_same_as_in_the_environment(monkeypatch, tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved)
    monkeypatch.setattr("os.environ", {FILE_VARIABLE: str(tmp_path / "secret")})
    assert read_secret() == SECRET


@pytest.mark.parametrize(
    ("environment", "problem"),
    [
        ({}, "a secret must be in"),
        ({VARIABLE: "hunter2"}, "at least 16"),
        ({VARIABLE: "x" * 20, FILE_VARIABLE: "x"}, "both set"),
        ({FILE_VARIABLE: "/no/such/file"}, "cannot be read"),
        ({FILE_VARIABLE: "/dev/zero"}, "no secret"),
    ],
)
def test_a_missing_or_weak_secret_is_refused(monkeypatch, environment, problem):
    monkeypatch.setattr("os.environ", environment)
    with pytest.raises(StartupError, match=problem):
        read_secret()


def as_received(order):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(order), type=Order)


def test_a_plan_and_its_masks_arrive_as_they_left():
    adapter = Adapter(name="a", folder="/a", stamp=b"\xff")
    sampling = Sampling(
        max_tokens=1, logit_bias=pack_bias({3: -1e2}), stop_ids=frozenset({2}), grammar=Grammar(lark="x")
    )
    load = SlotLoad(
        slot=0, cached_pages=[[1]], snapshot=None, sampling=sampling, noise_key=2**64 - 1, prompt_length=1, tokens=[5]
    )
    plan = Plan(adapters={1: adapter}, saves=[(0, 1)], loads=[load])
    plan.token_ids = [np.int32(-1)]
    assert orders.plan_of(as_received(orders.forward_order(plan))) == plan
    transfers = Transfers(Moves([Copy(1, b"a", True)], [Copy(2, b"b")], [b"c"]), None)
    assert orders.transfers_of(as_received(orders.transfers_order(transfers))) == transfers
    bits = np.array([[-1, 5], [0, 2**31 - 1]], np.int32)
    masks = orders.masks_of(as_received(orders.sampler_order(Masks([1], bits))))
    assert (masks.rows, masks.bits.dtype, masks.bits.tolist()) == ([1], bits.dtype, bits.tolist())
    assert orders.masks_of(as_received(orders.sampler_order(None))) is None


def test_only_declared_orders_are_understood():
    with pytest.raises(msgspec.ValidationError, match="__init__"):
        as_received({"type": "__init__"})
    with pytest.raises(msgspec.ValidationError):
        orders.plan_of(RunForward(plan=msgspec.msgpack.encode("not a plan")))
