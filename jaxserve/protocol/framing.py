"""How bytes cross any socket of ours: their length, and then themselves."""

import asyncio
import socket

HEADER_BYTES = 4


def header(size: int) -> bytes:
    return size.to_bytes(HEADER_BYTES)


def size_in(header: bytes | bytearray) -> int:
    return int.from_bytes(header)


def frame(body: bytes) -> bytes:
    return header(len(body)) + body


def receive(channel: socket.socket) -> bytearray:
    """The next body. Like the others here, it raises EOFError once the other end has gone."""
    return receive_exactly(channel, size_in(receive_exactly(channel, HEADER_BYTES)))


def receive_exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data


async def read(stream: asyncio.StreamReader) -> bytes:
    return await stream.readexactly(size_in(await stream.readexactly(HEADER_BYTES)))
