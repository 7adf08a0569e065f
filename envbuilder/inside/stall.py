"""Notice a transfer that has stopped, in a tool that would wait for ever. It needs Linux's /proc."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

VARIABLE = "ENVBUILDER_STALL_SECONDS"
_LOOKS = 10
_SOME_BYTES, _SOME_TICKS = 4096, 10  # more than an idle runtime, or this watching, accounts for


def seconds() -> int:
    """How long a download may be silent."""
    text = os.environ.get(VARIABLE, "").strip()
    return max(1, int(text)) if text.isdecimal() else 30


def _work_done(process: Path) -> tuple[int, int]:
    counters = dict(line.split(": ") for line in (process / "io").read_text().splitlines())
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return int(counters["wchar"]), int(user) + int(system)


def _waits_for_network(process: Path) -> bool:
    """It may instead be waiting for the lock on a file that another process is downloading."""
    if re.search(rf"-> (\S+ +){{3}}{process.name} ", Path("/proc/locks").read_text()):
        return False
    connections = {word for table in process.glob("net/tcp*") for word in table.read_text().split()}
    files = " ".join(
        map(os.path.realpath, process.glob("fd/*"))
    )  # one may be closed by now, as this listing's is
    return not connections.isdisjoint(re.findall(r"socket:\[(\d+)]", files))


def wait_for_stall(pid: int, limit: float) -> bool:
    """True once the process has been connected, and has neither written nor computed, for `limit` seconds."""
    process, before, idle = Path("/proc", str(pid)), (0, 0), 0
    while (process / "io").exists():
        time.sleep(limit / _LOOKS)
        with contextlib.suppress(OSError, ValueError):  # a file was closed meanwhile, or the process ended
            now, idle = _work_done(process), idle + 1
            if now[0] - before[0] > _SOME_BYTES or now[1] - before[1] > _SOME_TICKS:
                before, idle = now, 0
            elif idle >= _LOOKS:
                if _waits_for_network(process):
                    return True
                idle = 0
    return False
