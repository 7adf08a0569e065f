"""Watch over the processes of one check: its time limit, its crashes and what it leaves behind."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .context import Details, Failure, last_frame, signal_name

_PR_SET_CHILD_SUBREAPER = 36
_LOG_BYTES = 1 << 20
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.5
_AFTER_SEGFAULT = "The log has the whole stack. See first whether `lock`, `libraries` or `op-load` failed."
_AFTER_KILL = "The kernel or a scheduler killed it, most often for want of memory."
_AFTER_HANG = "The log shows where it stood. On a slow or busy machine, raise `certify --time-limit`."


def fork(work: Callable[..., object], *arguments: object) -> int:
    """The child never returns into the caller's code."""
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        work(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def write_json(path: Path, document: object) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(document, allow_nan=False), encoding="utf-8")
    partial.replace(path)


def attempt(folder: Path, rank: int, check: Callable[[], Details]) -> bool:
    """In a forked child: run the check in a session of its own, and write down what came of it."""
    os.setsid()
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    result: dict[str, Any]
    try:
        details = check()
        if not isinstance(details, dict):
            raise Failure("the check returned no result")
        result = {"passed": True, "details": json.loads(json.dumps(details, allow_nan=False))}
    except Failure as failure:
        result = {"passed": False, "message": str(failure), "fix": failure.fix, "details": failure.details}
    except BaseException as error:  # sys.exit(0) in a library is no pass
        traceback.print_exc()
        result = {"passed": False, "message": explain(error)}
    write_json(folder / f"{rank}.json", result)
    return bool(result["passed"])


def explain(error: BaseException) -> str:
    while error.__cause__ and error.__cause__.__traceback__:  # a lazy import wraps the cause in many layers
        error = error.__cause__
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename
    ]
    text = " ".join(" ".join(str(error).strip().splitlines()[:3]).split())[:600]
    frame = frames[-1] if frames else None
    if not frame or (Path(frame.filename).parent == Path(__file__).parent and isinstance(error, ImportError)):
        return f"{type(error).__name__}: {text}"
    where = f"{frame.filename.rpartition('site-packages/')[2]}:{frame.lineno}"
    return f"{type(error).__name__}: {text} (in {frame.name}, {where})"


def adopt_orphans() -> None:
    """Descendants that leave their session, as daemons and torchrun's ranks do, stay this process's own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            if int(Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def end_descendants() -> None:
    deadline = time.monotonic() + 5  # a process stuck in a driver call cannot die
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for pid in _children():
                    os.kill(pid, signal.SIGKILL)
                time.sleep(_POLL_SECONDS)


def read_log(folder: Path, rank: int) -> str:
    try:
        with (folder / f"{rank}.log").open("rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - _LOG_BYTES))
            return log.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


def _result(folder: Path, rank: int) -> dict[str, Any] | None:
    path = folder / f"{rank}.json"
    return json.loads(path.read_bytes()) if path.exists() else None


def _judge(folder: Path, rank: int, status: int) -> dict[str, Any]:
    result = _result(folder, rank)
    if result and not result["passed"]:
        return result
    if os.WIFSIGNALED(status):
        where = " as Python shut down" if result else last_frame(read_log(folder, rank))
        number = os.WTERMSIG(status)
        fix = {int(signal.SIGSEGV): _AFTER_SEGFAULT, signal.SIGKILL: _AFTER_KILL}.get(number, "")
        return {"passed": False, "crashed": True, "message": signal_name(number) + where, "fix": fix}
    if result and status == 0:
        return result
    ending = "after its result" if result else "and gave no result"
    return {"passed": False, "message": f"the check exited with status {os.WEXITSTATUS(status)} {ending}"}


def watch(folder: Path, pids: list[int], seconds: float, *, stays: bool = False) -> dict[str, Any]:
    """Wait for every rank to pass, or for one to fail. One that `stays` lives on after its result."""
    started = time.monotonic()
    deadline = started + seconds
    ended: dict[int, dict[str, Any]] = {}  # in the order of their ending
    while len(ended) < len(pids) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for rank, pid in enumerate(pids):
            if rank in ended:
                continue
            if stays and (result := _result(folder, rank)):
                ended[rank] = result
            elif (waited := os.waitpid(pid, os.WNOHANG))[0]:
                ended[rank] = _judge(folder, rank, waited[1])
                if not ended[rank]["passed"]:  # its peers would wait for it for ever
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)

    # A crash comes first: the other rank's lost connection is only its echo.
    failed = sorted((r for r in ended if not ended[r]["passed"]), key=lambda r: not ended[r].get("crashed"))
    running = [rank for rank in range(len(pids)) if rank not in ended]
    shown = (failed or running or [0])[0]
    if running and not failed:
        for rank in running:
            os.kill(pids[rank], signal.SIGUSR1)
        time.sleep(_GRACE_SECONDS)
        where = last_frame(read_log(folder, shown))
        ended[shown] = {
            "passed": False,
            "message": f"timed out after {seconds:g} s{where}",
            "fix": _AFTER_HANG,
        }
    return {
        **ended[shown],
        "seconds": time.monotonic() - started,
        "log": read_log(folder, shown),
        "peer_log": "".join(read_log(folder, rank) for rank in range(len(pids)) if rank != shown),
    }


def wait_for_peers(folder: Path, world_size: int) -> None:
    """A rank that left early could break a collective that another is still finishing."""
    while not all((folder / f"{rank}.json").exists() for rank in range(world_size)):
        time.sleep(_POLL_SECONDS)


def shut_down() -> None:
    """Exit as a script does, running every library's exit handlers and destructors."""
    sys.stdout.flush()
    ctypes.pythonapi.Py_Exit(0)
