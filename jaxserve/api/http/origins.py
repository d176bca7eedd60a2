"""Keeps web pages from using a server that has no API key.

A page can send a POST anywhere, and by pointing its own name at 127.0.0.1 it can read the replies too. Browsers say
where a request comes from, and pages cannot change that. curl, the SDKs and proxies send no such headers.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from jaxserve.api.errors import ApiError
from jaxserve.config import ServerArgs
from jaxserve.errors import brief

_PRIVATE_ENDINGS = ".localhost", ".local", ".internal"
_PROXY_HEADERS = "forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"
_PAGE_SCHEMES = "http", "https", "file", "null"


class OriginCheck:
    def __init__(self, args: ServerArgs) -> None:
        self._allowed = args.allowed_origins or []
        self._own_names = {args.host.lower(), socket.gethostname().lower(), *map(_host_of, self._allowed)}
        address = _address(args.host)
        self._is_on_loopback = address.is_loopback if address else args.host == "localhost"

    def __call__(self, method: str, headers: Headers) -> None:
        """Raises if a page that was not allowed may have sent this."""
        origin, host = headers.get("origin"), headers.get("host", "")
        if "*" in self._allowed or origin in self._allowed:
            return
        if origin is not None and origin.partition(":")[0] in _PAGE_SCHEMES:
            if not self._is_own_page(origin, host, headers):
                raise _forbidden(f"A page at {brief(origin)} may not call this server.")
            return
        is_proxied = any(name in headers for name in _PROXY_HEADERS)
        if self._is_on_loopback and not is_proxied and not self._is_own_name(_host_of(f"//{host}")):
            raise _forbidden(f"{brief(host)} is not this server's name. A proxy should send X-Forwarded-For.")
        is_from_a_page = "referer" in headers or "sec-fetch-site" in headers
        is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
        if method == "POST" and is_from_a_page and not is_json:  # For JSON, a browser asks the server first.
            raise ApiError(415, "A browser must send Content-Type: application/json.", code="unsupported_media_type")

    def _is_own_page(self, origin: str, host: str, headers: Headers) -> bool:
        if origin.startswith("https://"):  # Nobody else's name can be pointed here, for want of its certificate.
            return origin == f"https://{host}" or headers.get("sec-fetch-site") == "same-origin"
        return origin == f"http://{host}" and self._is_own_name(_host_of(origin))

    def _is_own_name(self, name: str) -> bool:
        """Whether no stranger could have registered it."""
        return "." not in name or name in self._own_names or name.endswith(_PRIVATE_ENDINGS) or bool(_address(name))


def _forbidden(problem: str) -> ApiError:
    advice = "To allow it, start the server with --allowed-origins or --api-key."
    return ApiError(403, f"{problem} {advice}", code="origin_not_allowed")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return url


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
