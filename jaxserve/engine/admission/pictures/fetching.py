"""Fetches pictures from the web, and never lets a caller use that to reach the server's own network.

Each address is checked as its socket is made, which is after the name is resolved and again for every redirect. So no
spelling of a host, and no answer from a name server, can lead anywhere that was not checked.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Mapping, Sequence

import aiohttp
from yarl import URL

from jaxserve.engine.admission.pictures import limits
from jaxserve.engine.admission.pictures.limits import PictureError
from jaxserve.errors import brief
from jaxserve.text.content import PicturePart

_AT_ONCE = 8
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "User-Agent": "jaxserve",
    "Accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
}
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_TRANSLATED = ipaddress.ip_network("64:ff9b::/96")
"""A gateway passes these on to the IPv4 address in their last bits."""
_PLATFORM_SERVICES = ipaddress.ip_address("168.63.129.16")
"""It looks public, and on Azure it is the machine's own host."""
_NOT_PUBLIC = "its host has no public address. A private host must be among --allowed-media-domains."
"""The same for a name that does not exist, so that nobody learns which private names do."""


def is_public(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in _TRANSLATED:
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address.sixtofour or address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and address != _PLATFORM_SERVICES


async def fetch_all(
    wanted: Mapping[str, PicturePart], domains: Sequence[str], pay: Callable[[int], None] = lambda size: None
) -> dict[str, list[bytes]]:
    """Each URL's file, in pieces. `pay` hears of their size so far, and may raise. The first error ends them all."""
    allowed, turns = set(map(_plain_host, domains)), asyncio.Semaphore(_AT_ONCE)
    deadline = asyncio.get_running_loop().time() + limits.FETCH_SECONDS
    total = 0

    def count(size: int) -> None:
        nonlocal total
        total += size
        if total > limits.MOST_FILES_BYTES:
            raise PictureError(limits.TOO_LARGE_TOGETHER)
        pay(total)

    async def fetch(url: str) -> list[bytes]:
        try:
            async with asyncio.timeout_at(deadline), turns:
                return await _Download(allowed, count).run(url)
        except TimeoutError:
            raise wanted[url].refusal(f"it did not arrive within the limit of {limits.FETCH_SECONDS} s.") from None
        except PictureError as error:
            raise wanted[url].refusal(str(error)) from None

    try:
        async with asyncio.TaskGroup() as group:
            tasks = {url: group.create_task(fetch(url)) for url in wanted}
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return {url: task.result() for url, task in tasks.items()}


def _plain_host(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")


class _Download:
    def __init__(self, allowed: set[str], count: Callable[[int], None]) -> None:
        """If the operator has listed any hosts, only those are asked, and their addresses may be private."""
        self._allowed, self._count = allowed, count
        self._has_address = False
        """Whether the latest host has one that may be tried."""

    async def run(self, text: str) -> list[bytes]:
        resolver = aiohttp.ThreadedResolver()
        connector = aiohttp.TCPConnector(resolver=resolver, socket_factory=self._checked_socket, force_close=True)
        # No proxy is used, since it would resolve names for itself.
        session = aiohttp.ClientSession(connector=connector, headers=_HEADERS, auto_decompress=False, trust_env=False)
        try:
            async with session:
                return await self._follow(session, URL(text))
        except aiohttp.ClientSSLError:
            raise PictureError("its host's TLS certificate or handshake failed the check.") from None
        except ValueError:
            raise PictureError("its URL, or one that it redirects to, is not valid.") from None
        except (aiohttp.ClientError, OSError) as error:
            if not (self._has_address or self._allowed):
                raise PictureError(_NOT_PUBLIC) from None
            was_reached = not isinstance(error, aiohttp.ClientConnectorError)
            raise PictureError("its download broke off." if was_reached else "its host cannot be reached.") from None

    async def _follow(self, session: aiohttp.ClientSession, url: URL) -> list[bytes]:
        for _ in range(limits.MOST_REDIRECTS + 1):
            self._check_url(url)
            self._has_address = False
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await self._receive(response)
                url = url.join(URL(response.headers["Location"]))
        raise PictureError(f"its URL redirects more than {limits.MOST_REDIRECTS} times.")

    def _check_url(self, url: URL) -> None:
        if url.scheme not in ("http", "https") or not url.host:
            raise PictureError("its URL, or one that it redirects to, is not an http or https one with a host.")
        if self._allowed and self._allowed.isdisjoint(map(_plain_host, (url.host, url.raw_host or ""))):
            raise PictureError(f"its host {brief(url.host)} is not among --allowed-media-domains.")

    def _checked_socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = target
        if not (self._allowed or is_public(address[0])):
            raise PermissionError(_NOT_PUBLIC)
        self._has_address = True
        return socket.socket(family, kind, protocol)

    async def _receive(self, response: aiohttp.ClientResponse) -> list[bytes]:
        if response.status != 200:
            raise PictureError(f"its host answered with status {response.status}.")
        if (response.content_length or 0) > limits.MOST_FILE_BYTES:
            raise PictureError(limits.TOO_LARGE)
        pieces, size = [], 0
        while piece := await _next_piece(response.content):
            size += len(piece)
            if size > limits.MOST_FILE_BYTES:
                raise PictureError(limits.TOO_LARGE)
            self._count(len(piece))
            pieces.append(piece)
        return pieces


async def _next_piece(stream: aiohttp.StreamReader) -> bytes:
    """Pieces of one size, so that a host that sends a byte at a time cannot make millions of objects."""
    try:
        return await stream.readexactly(1 << 16)
    except asyncio.IncompleteReadError as end:
        return end.partial
