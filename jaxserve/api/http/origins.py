"""Keeps web pages from using a server that has no API key.

A page can send a POST anywhere, and by pointing its own name at 127.0.0.1 it can read the replies too. Browsers say
where a request comes from, and pages cannot change that. curl, the SDKs and proxies send no such headers.
"""

import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from jaxserve.api.errors import ApiError
from jaxserve.errors import brief

_PRIVATE_ENDINGS = ".localhost", ".local", ".internal"
_PROXY_HEADERS = "forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"
_PAGE_SCHEMES = "http", "https", "file", "null"
_ADVICE = "To allow it, start the server with --allowed-origins or --api-key."


class OriginCheck:
    def __init__(self, host: str, allowed_origins: Sequence[str] = (), advice: str = _ADVICE) -> None:
        self._allowed = allowed_origins
        self._advice = advice
        self._own_names = {host.lower(), socket.gethostname().lower(), *map(_host_of, self._allowed)}
        address = _address(host)
        self._is_on_loopback = address.is_loopback if address else host == "localhost"

    def __call__(self, method: str, headers: Headers) -> None:
        """Raises if a page that was not allowed may have sent this."""
        origin, host = headers.get("origin"), headers.get("host", "")
        if "*" in self._allowed or origin in self._allowed:
            return
        if origin is not None and origin.partition(":")[0] in _PAGE_SCHEMES:
            if not self._is_own_page(origin, host, headers):
                raise self._forbidden(f"A page at {brief(origin)} may not call this server.")
            return
        if not self._is_own_name(_host_of(f"//{host}")):
            if method in ("GET", "HEAD") and _is_from_a_browser_without_tls(headers):
                raise self._forbidden(f"A page at {brief(f'http://{host}')} may not call this server.")
            if self._is_on_loopback and not any(name in headers for name in _PROXY_HEADERS):
                raise self._forbidden(f"{brief(host)} is not this server's name. A proxy should send X-Forwarded-For.")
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

    def _forbidden(self, problem: str) -> ApiError:
        return ApiError(403, f"{problem} {self._advice}", code="origin_not_allowed")


def _is_from_a_browser_without_tls(headers: Headers) -> bool:
    """A page's GET of its own site has no Origin, may do without a Referer, and may pose as a proxy.

    But it cannot remove Accept-Language, or add Sec-Fetch-Mode, which browsers keep for HTTPS. Node's fetch sends both.
    """
    return "accept-language" in headers and "sec-fetch-mode" not in headers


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
