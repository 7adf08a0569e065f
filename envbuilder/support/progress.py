"""Tell the user what is happening, on stderr: a live line on a terminal, plain lines elsewhere."""

import contextlib
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from envbuilder.support import ci_log
from envbuilder.support.redact import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LABEL = re.compile(r" *(?:- |[\w.]+(?: \w+)?:? {2,}|\w+: |(?:done|failed|stopped) +)?")
_COMMAND = re.compile(r"(?:^ *|: +)(?:envbuilder|docker|apptainer) [a-z]+ (?!.*(?:[a-z]\.$|`))")
_COLUMNS = 80
_PLAIN_INTERVAL = 30.0
_LIVE_INTERVAL = 0.25


def printable(text: str) -> str:
    """Text that is safe to show: no credential, and nothing that a terminal would act on."""
    return _CONTROL.sub("", redact(text))


def _filled(start: str, pieces: Sequence[str], width: int, indent: int, end: str = "") -> str:
    lines = [start + pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + 1 + len(piece) + len(end) > width:
            lines.append(" " * min(indent, max(0, width - len(piece) - len(end))) + piece)
        else:
            lines[-1] += f" {piece}"
    return f"{end}\n".join(lines)


def listed(start: str, items: Sequence[str]) -> str:
    """Items with commas, on as many lines as it takes to keep each one whole."""
    return _filled(start, [*(f"{item}," for item in items[:-1]), items[-1]], _COLUMNS, len(start))


def wrapped(text: str, width: int) -> str:
    """Lines are broken between words, and a command so that it can still be pasted."""

    def wrap(line: str) -> str:
        if len(line) <= width:
            return line
        start = label[0] if (label := _LABEL.match(line)) else ""
        if _COMMAND.search(line):
            words = re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", line[len(start) :])
            return _filled(start, words, width, len(start) + 2, " \\")
        return _filled(
            start, re.findall(r"'\.?/[^']*'\S*|\S+", line[len(start) :]) or [""], width, len(start)
        )

    return "\n".join(map(wrap, text.split("\n")))


def columns(stream: TextIO) -> int:
    """0 where there is no terminal."""
    return os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0


def shown(text: str, stream: TextIO) -> str:
    """Printable, and on a terminal fitted to its width, with paths from here."""
    if not (width := columns(stream)):
        return printable(text)
    with contextlib.suppress(OSError):  # the current folder may be gone
        text = re.sub(rf"(?<=[ ']){re.escape(os.getcwd())}/", "./", text)
    return wrapped(printable(text), width)


def typed(path: Path) -> str:
    """As a user would type it from here."""
    here = Path.cwd()
    if path == here or not path.is_relative_to(here):
        return "." if path == here else shlex.quote(str(path))
    return shlex.quote(f"./{path.relative_to(here)}")


@dataclass(eq=False)
class Step:
    """Work in hand. Set `detail` as it goes; its last value is shown with the step's time."""

    title: str
    detail: str = ""
    failed: bool = False  # for work whose failure is a result, not an error
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        detail = f": {self.detail}" if self.detail else ""
        return f"{self.title}{detail} ({time.monotonic() - self.started:.1f} s)"


class Reporter:
    """Steps may overlap, and may be reported from any thread."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._steps: list[Step] = []
        self._fold: ci_log.Fold | None = None
        self._guard = threading.RLock()

    def say(self, text: str) -> None:
        with self._guard:
            self._unfold()
            self._write(("\r\x1b[K" if self._live else "") + shown(text, sys.stderr) + "\n")

    def _say_working(self, text: str) -> None:
        """In CI these lines fold away. Folds cannot overlap, so steps that do share one."""
        with self._guard:
            line = printable(f"...    {text}")
            if not self._fold and (fold := ci_log.fold(line)):
                self._fold = fold
                self._write(fold.start)
            else:
                self._write(line + "\n")

    def _unfold(self) -> None:
        if self._fold:
            self._write(self._fold.end)
            self._fold = None

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Step]:
        step, ended = Step(title), threading.Event()
        if not self._live:
            self._say_working(title)
        with self._guard:
            self._steps.append(step)
        threading.Thread(target=self._tick, args=(step, ended), daemon=True).start()
        outcome = "failed"
        try:
            yield step
            outcome = "failed" if step.failed else "done"
        except KeyboardInterrupt:
            outcome = "stopped"
            raise
        finally:
            with self._guard:
                ended.set()
                self._steps.remove(step)
                self.say(f"{outcome:<6} {step}")

    def _tick(self, step: Step, ended: threading.Event) -> None:
        while not ended.wait(_LIVE_INTERVAL if self._live else _PLAIN_INTERVAL):
            with self._guard:
                if ended.is_set():
                    return
                if self._live:
                    line = printable(" | ".join(map(str, self._steps))).replace("\n", " ")
                    self._write(f"\r\x1b[K\x1b[?7l...    {line}\x1b[?7h")  # wrapping off: it stays one line
                else:
                    self._say_working(str(step))

    def _write(self, text: str) -> None:
        with self._guard:
            sys.stderr.write(text)
            sys.stderr.flush()


class QuietReporter(Reporter):
    """For work that is shown as a part of some other step."""

    def _write(self, text: str) -> None:
        pass
