"""Keeping an engine on this machine."""

import ipaddress
import socket
import sys
from typing import Any

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    **dict.fromkeys(
        ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo"
    ),
}
# With this, SGLang's dumper opens a socket towards a public address to learn its own.
UNSET = ("DUMPER_SERVER_PORT",)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _refuse_other_hosts(event: str, args: tuple[Any, ...]) -> None:
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        sock, address = args
        if sock.family in (socket.AF_INET, socket.AF_INET6) and not is_loopback(address[0]):
            raise PermissionError(f"{event} to {address[0]!r}: the engine is kept on loopback")


def keep_on_loopback() -> None:
    """This holds Python's sockets. Those of compiled libraries follow `ENVIRONMENT`."""
    sys.addaudithook(_refuse_other_hosts)
