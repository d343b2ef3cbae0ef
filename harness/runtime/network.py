"""Choose the network interface on which gloo meets the ranks of other hosts.

gloo listens on whatever the host's name resolves to. Debian and Ubuntu resolve it to 127.0.1.1, which no other host
can reach. NCCL skips loopback, so plain DDP works on such hosts, and only our own gloo groups would fail.
"""

import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from harness.runtime import console

VARIABLE = "GLOO_SOCKET_IFNAME"
ROUTES = Path("/proc/net/route")


class _Route(NamedTuple):
    interface: str
    network: ipaddress.IPv4Network
    metric: int


def choose_interface() -> None:
    """Set GLOO_SOCKET_IFNAME if the ranks span several hosts, and gloo would otherwise listen on loopback."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    on_one_host = size <= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    master = os.environ.get("MASTER_ADDR", "localhost")
    if on_one_host or os.environ.get(VARIABLE) or master in ("localhost", "::1") or master.startswith("127."):
        return
    if _outside_address(socket.gethostname()):
        return
    interface = _interface_towards(_outside_address(master))
    if interface:
        os.environ[VARIABLE] = interface
        console.say(
            f"Other hosts cannot reach this one by the address of its name, so the ranks talk over {interface}. "
            f"To choose another interface, set {VARIABLE}."
        )


def remedy() -> str:
    """Return what to do when the ranks cannot connect over gloo."""
    chosen = os.environ.get(VARIABLE)
    where = f"on {chosen}" if chosen else "on the address that this host's name resolves to"
    return (
        f"gloo listens {where}. On each host, set {VARIABLE} to the interface that reaches the other hosts "
        "(`ip address` lists them), and check that every rank is running and that no firewall is between them."
    )


def _outside_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the address of a host, or None if its name resolves to loopback or not at all."""
    try:
        address = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    except OSError:
        return None
    return None if address.is_loopback else address


def _interface_towards(address: ipaddress.IPv4Address | ipaddress.IPv6Address | None) -> str | None:
    """Return the interface through which Linux routes to an address.

    Without an address, as on the master's own host, return that of the default route, or else of the widest.
    """
    routes = _routes()
    if address:
        routes = [route for route in routes if address in route.network]
        routes.sort(key=lambda route: (-route.network.prefixlen, route.metric))
    else:
        routes.sort(key=lambda route: (route.network.prefixlen, route.metric))
    return routes[0].interface if routes else None


def _routes() -> list[_Route]:
    """Return Linux's IPv4 routes. Other systems give none."""
    try:
        lines = ROUTES.read_text().splitlines()[1:]
    except OSError:
        return []
    routes = []
    for line in lines:
        interface, destination, _gateway, _flags, _references, _use, metric, mask, *_ = line.split()
        if interface not in ("lo", "*"):  # a star is a route that drops its packets
            start = int(destination, 16).to_bytes(4, sys.byteorder)
            network = ipaddress.IPv4Network((start, int(mask, 16).bit_count()), strict=False)
            routes.append(_Route(interface, network, int(metric)))
    return routes
