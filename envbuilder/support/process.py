"""The one place that starts processes. No child outlives its job, a Ctrl-C or a kill -9."""

import contextlib
import functools
import itertools
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NoReturn, TypeVar

from envbuilder.inside.stall import wait_for_stall
from envbuilder.support import reaper
from envbuilder.support.errors import Unavailable
from envbuilder.support.redact import redact

Command = Sequence[str | Path]
T = TypeVar("T")

_MARKER = f"ENVBUILDER_JOB_{os.urandom(6).hex()}_"
_KEPT_LINES = 20_000
_job_numbers = itertools.count()
_stop_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("stop_events", default=())


@dataclass(frozen=True)
class Finished:
    returncode: int  # negative for a signal
    output: str  # the end of stdout and stderr together, without credentials
    stdout: str  # with capture=True: all of stdout, untouched, and then not part of `output` or the log
    seconds: float
    timed_out: bool

    @property
    def ok(self) -> bool:
        return self.returncode == 0 and not self.timed_out


@functools.cache
def _start_reaper() -> "subprocess.Popen[bytes]":
    loader = {name: value for name, value in os.environ.items() if name in ("LD_LIBRARY_PATH", "SYSTEMROOT")}
    return subprocess.Popen(
        [sys.executable, "-I", "-S", reaper.__file__, _MARKER],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=loader,
        start_new_session=True,
    )


def checkpoint() -> None:
    """Stop here if this thread's work was called off. Long loops inside `together` call this."""
    if any(event.is_set() for event in _stop_events.get()):
        raise KeyboardInterrupt


def together(tasks: Sequence[Callable[[], T]], *, workers: int | None = None) -> list[T]:
    """Run tasks in threads. The first error, or Ctrl-C, stops the others and their processes."""
    stop = threading.Event()

    def guarded(task: Callable[[], T]) -> T:
        _stop_events.set((*_stop_events.get(), stop))
        checkpoint()
        return task()

    with ThreadPoolExecutor(workers or len(tasks) or 1) as pool:
        try:
            futures = [pool.submit(copy_context().run, guarded, task) for task in tasks]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
        finally:
            stop.set()


@contextlib.contextmanager
def started(
    command: Command,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    *,
    fed: bool = True,
    capture: bool = True,
    output: IO[str] | None = None,
    reaped: bool = True,
    umask: int = -1,
) -> Iterator["subprocess.Popen[str]"]:
    """A child to talk to, which ends with the block. One that is not `reaped` must end by itself as stdin closes."""
    _start_reaper()
    marker = f"{_MARKER}{next(_job_numbers)}"
    try:
        child = subprocess.Popen(
            command,
            env={**(os.environ if env is None else env), **({marker: "1"} if reaped else {})},
            cwd=cwd,
            stdin=subprocess.PIPE if fed else subprocess.DEVNULL,
            stdout=output or subprocess.PIPE,
            stderr=output or (subprocess.PIPE if capture else subprocess.STDOUT),
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            umask=umask,
        )
    except OSError as error:
        raise Unavailable(f"Cannot start {command[0]}: {error.strerror}.") from None
    try:
        yield child
    finally:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
        child.kill()
        reaper.kill_marked(f"{marker}=")
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(5)


def _append(log: Path | None, text: str) -> None:
    if log:
        with contextlib.suppress(OSError):  # on a full disk the child's own error is the one to report
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("a", encoding="utf-8") as file:
                file.write(text)


def run(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    log: Path | None = None,
    timeout: float | None = None,
    stall: float | None = None,
    stdin: str | None = None,
    capture: bool = False,
    on_line: Callable[[str], None] | None = None,
    umask: int = -1,
) -> Finished:
    """Run a command in a process group of its own, appending what it prints to `log`.

    It times out after `timeout` seconds, or after waiting `stall` seconds on a silent connection.
    """
    checkpoint()
    began = time.monotonic()
    lines: list[str] = []
    captured: list[str] = []
    stalled = threading.Event()

    def follow(stream: IO[str]) -> None:
        with stream:
            for line in map(redact, iter(lambda: stream.readline(1 << 16), "")):
                lines.append(line)
                del lines[:-_KEPT_LINES]
                _append(log, line)
                if on_line:
                    on_line(line.rstrip("\n"))

    def collect(stream: IO[str]) -> None:
        with stream:
            captured.append(stream.read())

    def feed(stream: IO[str]) -> None:
        with contextlib.suppress(OSError), stream:
            stream.write(stdin or "")

    def watch(child: "subprocess.Popen[str]") -> None:
        if stall and wait_for_stall(child.pid, stall):
            stalled.set()

    _append(log, redact(f"$ {shlex.join(map(str, command))}\n"))
    with started(command, env, cwd, fed=stdin is not None, capture=capture, umask=umask) as child:
        pipes = [(feed, child.stdin), (collect if capture else follow, child.stdout), (follow, child.stderr)]
        threads = [threading.Thread(target=work, args=(pipe,), daemon=True) for work, pipe in pipes if pipe]
        waiter = threading.Thread(target=child.wait, daemon=True)
        for thread in (*threads, waiter, threading.Thread(target=watch, args=(child,), daemon=True)):
            thread.start()
        while waiter.is_alive() and (timeout is None or time.monotonic() - began < timeout):
            checkpoint()
            if stalled.is_set():
                break
            waiter.join(0.1)
        timed_out = waiter.is_alive()
    for thread in threads:
        thread.join(5)
    returncode = -9 if child.returncode is None else child.returncode
    return Finished(returncode, "".join(lines), "".join(captured), time.monotonic() - began, timed_out)


def own_command() -> list[str]:
    """envbuilder, started the way this process was: by its script, or with -m. It works from any folder."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return [sys.executable, *(os.path.abspath(word) if word == sys.argv[0] else word for word in words)]


def replace_with(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Become the command, so that its signals, terminal and exit code are the user's own."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execvpe(command[0], list(command), dict(env))
