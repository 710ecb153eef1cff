"""What the servers that people reach have in common: their socket, their secret, and what a browser may send them."""

import ipaddress
import os
import socket
from collections.abc import Mapping

from rlhf_core.errors import InputError, brief

SHORTEST_SECRET = 16


def is_loopback(host: str | None) -> bool:
    """Whether a host name or address can only mean this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    """Open a server's listening socket, or raise `InputError` with the reason."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port} ({brief(error)}). Give another `--port`.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small write may wait for 40 ms
    return listener


def address_of(host: str, port: int) -> str:
    """Return the address at which clients reach a server."""
    if host in ("0.0.0.0", "::"):  # these mean "every interface", which a client cannot open
        host = socket.gethostname()
    elif ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"


def secret_in(variable: str) -> str | None:
    """Return the secret in an environment variable, if it is set. Raise `InputError` if it is unfit."""
    secret = os.environ.get(variable)
    if secret and (len(secret) < SHORTEST_SECRET or not secret.isascii() or not secret.isprintable() or " " in secret):
        raise InputError(f"{variable} must be {SHORTEST_SECRET} or more ASCII characters, with no spaces.")
    return secret or None


def is_from_another_site(headers: Mapping[str, str]) -> bool:
    """Whether the browser says that another site's page sent the request.

    Its own verdict comes first, since a proxy may have rewritten the host. It gives none over plain HTTP.
    """
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] != "same-origin"
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
