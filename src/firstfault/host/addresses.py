"""This machine's addresses, and which of them another machine can use."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from collections.abc import Iterable, Mapping

from firstfault.errors import UsageError
from firstfault.events.cluster import WrongInterface
from firstfault.host.interfaces import GLOO, NCCL, chosen


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolved(host: str) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)]
    except (OSError, UnicodeError):
        return []


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def is_own(host: str) -> bool:
    return any(address == route_to(address) or is_loopback(address) for address in resolved(host))


def own_index(hosts: tuple[str, ...], given: str | None, flag: str) -> int:
    """This machine's place in a list of hosts."""
    own = [index for index, host in enumerate(hosts) if (host == given if given in hosts else is_own(host))]
    if len(own) != 1:
        problem = "more than one is" if own else "none is"
        raise UsageError(f"of the hosts in {flag}, {problem} this machine's; say which with --host or --rank")
    return own[0]


def route_to(host: str) -> str | None:
    """Our address on the way to that host. Nothing is sent."""
    for address in resolved(host):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    return None


def candidates(meeting_host: str | None) -> tuple[str, ...]:
    """Where others may find us, likeliest first, and loopback last."""
    routed = route_to(meeting_host) if meeting_host else None
    if routed and not is_loopback(routed):
        return (routed,)
    own = [address for addresses in interfaces().values() for address in addresses if not address.startswith("fe80")]
    outward = sorted((address for address in own if not is_loopback(address)), key=lambda address: ":" in address)
    return *outward[:16], "127.0.0.1"


def accepts(address: str, port: int, timeout: float) -> bool:
    with contextlib.suppress(OSError, UnicodeError):
        socket.create_connection((address, port), timeout).close()
        return True
    return False


def interfaces() -> dict[str, list[str]]:
    import psutil

    return {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
    }


def interface_of(address: str) -> str | None:
    return next((name for name, addresses in interfaces().items() if address in addresses), None)


def host_name_leads_nowhere() -> bool:
    """Gloo offers the others the address of the host name, which Debian and Ubuntu make 127.0.1.1."""
    return all(map(is_loopback, resolved(socket.gethostname())[:1]))


def wrong_interfaces(environment: Mapping[str, str], right: str) -> Iterable[WrongInterface]:
    """The variables that leave a framework with no interface, or with loopback alone."""
    known = interfaces()
    for variable in (GLOO, NCCL):
        value = environment.get(variable, "")
        if not value or value.startswith("^"):
            continue
        named = chosen(variable, value, known)
        if all(is_loopback(address) for name in named for address in known[name][:1]):
            yield WrongInterface(variable=variable, value=value, right=right, exists=bool(named))
