"""Addresses, and what HTTP clients have in common. Nothing here sends a packet."""

import ipaddress
import os
import resource
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import TypeAlias

import psutil

from freewheel.errors import InputError
from freewheel.redaction import KNOWN, secrets_in

LOOPBACK = "127.0.0.1"
Address: TypeAlias = tuple[str, int]


def raise_open_file_limit() -> None:
    """As far as this process may. The usual 1024 is too few for many sockets or sandboxes."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def listen(host: str, port: int = 0) -> socket.socket:
    return socket.create_server((host, port), family=family_of(host), backlog=1024)


@contextmanager
def reserved_port(host: str) -> Iterator[int]:
    """A port for another process to listen on. Until the block ends, the system picks it for no other socket.

    A port that was only found to be free could be taken before that process binds it. The process must set
    SO_REUSEADDR, as `listen`, vLLM and SGLang do. Until it listens, connections are refused.
    """
    with socket.socket(family_of(host)) as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, 0))
        port = reservation.getsockname()[1]
        if sys.platform != "linux":  # elsewhere it would keep out that process too
            reservation.close()
        yield port


def address_toward(host: str) -> str:
    """This machine's address on the route to `host`."""
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def use_interface_toward(host: str, *, also_nccl: bool = True) -> None:
    """Left alone, gloo and NCCL listen on a public interface even if all their peers are on this machine."""
    own = address_toward(host)
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            # Across machines NCCL may do better with several.
            if also_nccl and ipaddress.ip_address(own).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def exempt_from_proxy(host: str) -> None:
    """HTTP clients would send even loopback to a proxy that is meant for the internet."""
    names = ("no_proxy", "NO_PROXY")
    exempt: list[str] = []
    for name in names:
        exempt += filter(None, os.environ.get(name, "").split(","))
    if "*" in exempt:
        return
    without_repeats = dict.fromkeys([*exempt, host])
    for name in names:
        os.environ[name] = ",".join(without_repeats)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def read_api_key(variable: str) -> str:
    """The key that `--api-key-env` names. No error shows `variable`, which may be the key by mistake."""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise InputError("--api-key-env takes the name of a variable that holds the key, and it is not set.")
    if " " in key or not (key.isascii() and key.isprintable()):
        raise InputError("--api-key-env: a header can't carry that key. Use ASCII with no spaces.")
    KNOWN.add(secrets_in("api_key", key))  # a placeholder such as "x" must not be hidden in other text
    return key


def retry_after_seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
