"""End every process that a job started, even after envbuilder itself was killed.

Each job's processes inherit a marker variable. That finds the ones that left the job's process group, as
ninja's compilers and torchrun's ranks do. Run as a script, this waits for its stdin to close, which happens
however envbuilder ends, and then kills whatever carries the marker given as its argument.
"""

import contextlib
import os
import signal
import sys
import time


def _marked(marker: str) -> list[int]:
    found = []
    for name in os.listdir("/proc") if os.path.isdir("/proc") else []:
        if name.isdigit():
            with contextlib.suppress(OSError), open(f"/proc/{name}/environ", "rb") as environ:
                if marker.encode() in environ.read():
                    found.append(int(name))
    return found


def kill_marked(marker: str) -> None:
    deadline = time.monotonic() + 5  # a process stuck in a driver call cannot die
    while (pids := _marked(marker)) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


if __name__ == "__main__":
    sys.stdin.buffer.read()
    kill_marked(sys.argv[1])
