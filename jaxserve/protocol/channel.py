"""A connection on which each end has proved that it knows the secret, and every frame is signed.

joiner -> host 0    greeting, nonce             A proof or a key is an HMAC-SHA256, under the secret,
host 0 -> joiner    greeting, nonce             of its purpose and both nonces.
joiner -> host 0    proof
host 0 -> joiner    proof, or zeros             Until here every size is fixed, and nothing is decoded.
either way          length, MAC, body, MAC      A MAC covers the frame's number, and each way has its own key.
"""

import contextlib
import hmac
import itertools
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from jaxserve.protocol import framing

_GREETING = b"jaxserve hosts 1"
_NONCE_BYTES = _MAC_BYTES = 32
HANDSHAKE_SECONDS = 5.0


class ChannelError(Exception):
    """The connection is of no further use. The text completes "Host 1 was lost: ..."."""


class StrangerError(ChannelError):
    """The other end is not of this group."""


class Channel[Incoming, Outgoing]:
    """Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket, secret: bytes, incoming: Any, *, is_first_host: bool) -> None:
        """Shakes hands. The channel owns the connection from now on, even if that fails."""
        self._socket, self._decoder, self._sending = connection, msgspec.msgpack.Decoder(incoming), threading.Lock()
        self._sent, self._received = itertools.count(), itertools.count()
        try:
            with self._explained():
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.own_address: str = connection.getsockname()[0]
                self._shake_hands(secret, is_first_host)
        except ChannelError:
            self.close()
            raise

    def bear_silence(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def send(self, message: Outgoing) -> None:
        """A failure shows at `receive`, so that one thread alone has to judge it."""
        body = msgspec.msgpack.encode(message)
        with self._sending:
            number, length = next(self._sent), framing.header(len(body))
            header, trailer = _sign(self._own_key, number, length), _sign(self._own_key, number, length, body)
            rest = memoryview(b"".join((length, header, body, trailer)))
            try:
                while rest:  # sendall's timeout would cover all of a large frame.
                    rest = rest[self._socket.send(rest) :]
            except OSError:
                self._shut_down()

    def receive(self) -> Incoming:
        with self._explained():
            number = next(self._received)
            length = framing.receive_exactly(self._socket, framing.HEADER_BYTES)
            self._verify(number, length)  # Only a signed length is believed.
            body = framing.receive_exactly(self._socket, framing.size_in(length))
            self._verify(number, length, body)
            return self._decoder.decode(body)

    def close(self) -> None:
        self._shut_down()
        self._socket.close()

    def _shake_hands(self, secret: bytes, is_first_host: bool) -> None:
        deadline, own_nonce = time.monotonic() + HANDSHAKE_SECONDS, secrets.token_bytes(_NONCE_BYTES)
        self._socket.settimeout(HANDSHAKE_SECONDS)
        if not is_first_host:
            self._socket.sendall(_GREETING + own_nonce)
        if self._read(len(_GREETING), deadline) != _GREETING:
            raise StrangerError("it does not speak the protocol of jaxserve's hosts")
        their_nonce = self._read(_NONCE_BYTES, deadline)
        own, their = (b"first", b"other") if is_first_host else (b"other", b"first")
        nonces = own_nonce + their_nonce if is_first_host else their_nonce + own_nonce
        own_proof, their_proof, self._own_key, self._their_key = (
            hmac.digest(secret, b" ".join((_GREETING, use, side, nonces)), "sha256")
            for use in (b"proof", b"frame")
            for side in (own, their)
        )
        self._socket.sendall(_GREETING + own_nonce if is_first_host else own_proof)
        is_proved = hmac.compare_digest(self._read(_MAC_BYTES, deadline), their_proof)
        if is_first_host:  # A stranger gets nothing on which to try guesses.
            self._socket.sendall(own_proof if is_proved else bytes(_MAC_BYTES))
        if not is_proved:
            raise StrangerError("it has another secret")
        self._socket.settimeout(HANDSHAKE_SECONDS)

    def _verify(self, number: int, *parts: bytearray) -> None:
        """Against the MAC that comes next."""
        mac = framing.receive_exactly(self._socket, _MAC_BYTES)
        if not hmac.compare_digest(mac, _sign(self._their_key, number, *parts)):
            raise ChannelError("a frame was forged, damaged or out of order")

    def _read(self, size: int, deadline: float) -> bytes:
        """A byte at a time, so that a stranger who dribbles them cannot stretch the handshake."""
        data = b""
        while len(data) < size:
            self._socket.settimeout(max(deadline - time.monotonic(), 0.001))
            data += framing.receive_exactly(self._socket, 1)
        return data

    def _shut_down(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except EOFError as error:
            raise ChannelError("its connection closed") from error
        except TimeoutError as error:
            raise ChannelError("it fell silent") from error
        except OSError as error:
            raise ChannelError(f"its connection failed ({error.strerror})") from error
        except msgspec.DecodeError as error:
            raise ChannelError("it sent a message that this version of jaxserve does not know") from error


def _sign(key: bytes, number: int, *parts: bytes | bytearray) -> bytes:
    mac = hmac.new(key, number.to_bytes(8), "sha256")
    for part in parts:
        mac.update(part)
    return mac.digest()
