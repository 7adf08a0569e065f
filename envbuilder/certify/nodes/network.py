"""A node's network: its interfaces, the one that NCCL or gloo will take, and which peers it can reach."""

import contextlib
import ctypes
import functools
import os
import socket
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from envbuilder import host
from envbuilder.support import process

_GET_FLAGS, _GET_ADDRESS, _RUNNING = 0x8913, 0x8915, 0x40  # SIOCGIFFLAGS, SIOCGIFADDR, IFF_RUNNING
_CONNECT_SECONDS = 4
_LAST_RESORTS = ("docker", "lo", "virbr")  # NCCL's, in its order


def interfaces() -> dict[str, str]:
    """The IPv4 address of each that is up, in the kernel's order."""
    import fcntl

    found = {}
    with socket.socket() as asker:
        for _, name in sorted(socket.if_nameindex()):
            request = name.encode().ljust(40, b"\0")
            with contextlib.suppress(OSError):  # it has no address
                if fcntl.ioctl(asker, _GET_FLAGS, request)[16] & _RUNNING:
                    found[name] = socket.inet_ntoa(fcntl.ioctl(asker, _GET_ADDRESS, request)[20:24])
    return found


def nccl_interface(names: Sequence[str], setting: str) -> str | None:
    """By NCCL_SOCKET_IFNAME: a list of prefixes, where ^ turns it round and = asks for whole names."""
    if setting:
        listed = tuple(filter(None, setting.lstrip("^=").split(",")))
        exact, wanted = setting.lstrip("^").startswith("="), not setting.startswith("^")
        return next((n for n in names if (n in listed if exact else n.startswith(listed)) == wanted), None)
    rules = ("ib", "^" + ",".join(_LAST_RESORTS), *_LAST_RESORTS)
    return next(filter(None, (nccl_interface(names, rule) for rule in rules)), None)


def gloo_interface(addresses: Mapping[str, str], setting: str) -> str | None:
    """By GLOO_SOCKET_IFNAME, or else the one with the host name's address, or else loopback."""
    if setting:
        return first if (first := setting.partition(",")[0]) in addresses else None
    own: list[str] = []
    with contextlib.suppress(OSError):
        own = socket.gethostbyname_ex(socket.gethostname())[2]
    return next((name for one in own for name in addresses if addresses[name] == one), "lo")


def has_infiniband() -> bool:
    """A port that is up. An Ethernet card that could do RDMA is listed there too, and does not count."""
    for port in (host.ROOT / "sys/class/infiniband").glob("*/ports/*"):
        with contextlib.suppress(OSError):
            if "ACTIVE" in (port / "state").read_text() and "InfiniBand" in (port / "link_layer").read_text():
                return True
    return False


def infiniband_fix() -> str:
    """Why NCCL may pass over this node's InfiniBand, as what to change."""
    if not has_infiniband():
        return "None of its InfiniBand ports is active: see `ibstat`."
    if os.environ.get("NCCL_IB_DISABLE", "0") != "0":
        return "Unset NCCL_IB_DISABLE."
    if os.environ.get("NCCL_NET", "").lower() == "socket":
        return "Unset NCCL_NET."
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return "Install rdma-core on it: libibverbs.so.1 is missing."
    if not any(Path("/dev/infiniband").glob("uverbs*")):
        return "It has no /dev/infiniband/uverbs*. Load ib_uverbs, or give the container those devices."
    return "Set NCCL_IB_HCA to a device that `ibv_devinfo` shows as active."


def free_port() -> int:
    with socket.create_server(("", 0)) as listener:
        return int(listener.getsockname()[1])


def listen(token: str) -> int:
    """Greets each caller with the token, since an address such as docker0's is the same on every node."""
    listener = socket.create_server(("", 0), backlog=1024)

    def greet() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as caller:
                caller.sendall(token.encode())

    threading.Thread(target=greet, daemon=True).start()
    return int(listener.getsockname()[1])


def _answers(address: str, port: int, token: str) -> bool:
    try:
        with socket.create_connection((address, port), _CONNECT_SECONDS) as peer:
            return peer.recv(64) == token.encode()
    except OSError:
        return False


def reach(peers: Sequence[tuple[str, int, str]]) -> list[bool]:
    return process.together([functools.partial(_answers, *peer) for peer in peers], workers=128)
