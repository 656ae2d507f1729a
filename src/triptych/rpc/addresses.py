"""Parses, advertises and vets host:port addresses."""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network

from triptych.errors import Forbidden, InvalidRequest, StartupError

ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)
EVERY_INTERFACE = ("0.0.0.0", "::")


def split_address(address: str) -> tuple[str, int]:
    match = ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) < 65536:
        raise InvalidRequest(f"{address[:100]!r} is not host:port")
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    return host == "localhost" or _in_network(host, "127.0.0.0/8") or _in_network(host, "::1")


def local_host(listening_host: str) -> str:
    """Where this machine reaches a server that listens on `listening_host`."""
    return "127.0.0.1" if listening_host in EVERY_INTERFACE else listening_host


def advertised_host(listening_host: str) -> str:
    """An address of this very replica. A service's name might lead to another one."""
    everywhere = listening_host in EVERY_INTERFACE
    family = socket.AF_INET6 if ":" in listening_host else socket.AF_INET
    name = socket.gethostname() if everywhere else listening_host
    with suppress(OSError):
        for *_, (host, *_) in socket.getaddrinfo(name, None, family):
            if not (everywhere and is_loopback(str(host))):
                return str(host)
    raise StartupError(f"{name} has no address that others can reach; set --advertise-host")


def free_port(host: str) -> int:
    """For a server that cannot be told to take any port."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


def check_allowed(address: str, allowed: list[str]) -> None:
    """Names are compared as written and never resolved, so DNS cannot widen the list."""
    host, _ = split_address(address)
    if not is_listed(host, allowed):
        raise Forbidden(f"the worker {address} is not in --allowed-peers")


def is_listed(host: str, names_and_networks: list[str]) -> bool:
    return any(host == entry or _in_network(host, entry) for entry in names_and_networks)


def matches_host(host: str, patterns: Iterable[str]) -> bool:
    """Whether a host is one of the names, or under one that begins with `*.`. `*` is any host."""
    return any(fnmatchcase(host.lower().removesuffix("."), pattern) for pattern in patterns)


def _in_network(host: str, network: str) -> bool:
    try:
        return ip_address(host) in ip_network(network, strict=False)
    except ValueError:
        return False
