"""The ports and their TLS. All are taken before the model loads, so that a mistake is found out at once."""

import contextlib
import logging
import os
import socket
import ssl
import sys
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from jaxserve.config import ServerArgs
from jaxserve.errors import StartupError, brief

logger = logging.getLogger(__name__)

STALLED_CLIENT_SECONDS = 120


class Address(NamedTuple):
    host: str
    port: int
    flags: str = "--port or --host"


def bind(address: Address) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    if sys.platform == "linux":  # The kernel drops a client that has stopped reading, which ends its request.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALLED_CLIENT_SECONDS)
    # Sockets with SO_REUSEADDR share a port until one listens, so two servers would both load their models.
    with contextlib.suppress(OSError):
        listener.bind((address.host, address.port))
        return listener
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # An earlier server's connections may linger.
    try:
        listener.bind((address.host, address.port))
    except OSError as error:
        listener.close()
        raise _port_error(address, error) from error
    return listener


def listen(listener: socket.socket, address: Address, backlog: int) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # So that ours do not keep the next server out.
    try:
        listener.listen(backlog)
    except OSError as error:
        raise _port_error(address, error) from error


def _port_error(address: Address, error: OSError) -> StartupError:
    host, port, flags = address
    return StartupError(f"Cannot listen on {host}:{port}: {error.strerror}. Pass another {flags}.")


def tls_context(args: ServerArgs) -> ssl.SSLContext | None:
    if not args.ssl_certfile:
        return None
    stamps, context = _stamps(args), _read_context(args)
    current = context

    def take_the_newest(connection: ssl.SSLObject, *_: object) -> None:
        nonlocal stamps, current
        if (now := _stamps(args)) != stamps:
            stamps = now
            try:
                current = _read_context(args)
                logger.info("New connections use the certificate that is now in %s.", args.ssl_certfile)
            except StartupError as error:  # A certificate and its key are seldom written at the same moment.
                logger.warning("%s. The earlier certificate stays until the files change again.", error)
        connection.context = current

    if args.enable_ssl_refresh:
        context.sni_callback = take_the_newest
    return context


def _stamps(args: ServerArgs) -> list[tuple[int, int]]:
    stamps = []
    for path in filter(None, (args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs)):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamps.append((status.st_ctime_ns, status.st_size))
    return stamps


def _read_context(args: ServerArgs) -> ssl.SSLContext:
    assert args.ssl_certfile
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _explaining(args, "a PEM certificate and its own key", "ssl_certfile", "ssl_keyfile"):
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile, _refuse_password)
    if args.ssl_ca_certs:
        with _explaining(args, "PEM certificates", "ssl_ca_certs"):
            context.load_verify_locations(args.ssl_ca_certs)
    if args.ssl_ciphers:
        with _explaining(args, "an OpenSSL cipher list", "ssl_ciphers"):
            context.set_ciphers(args.ssl_ciphers)
    context.verify_mode = ssl.VerifyMode(args.ssl_cert_reqs)
    return context


@contextlib.contextmanager
def _explaining(args: ServerArgs, what: str, *options: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        given = " and ".join(f"{name} {brief(getattr(args, name))}" for name in options if getattr(args, name))
        raise StartupError(f"Cannot read {given} as {what}: {error.strerror or error.args[0]}") from error


def _refuse_password() -> NoReturn:
    raise StartupError("The TLS key is encrypted. Decrypt it first: openssl pkey -in KEY -out PLAIN_KEY")
