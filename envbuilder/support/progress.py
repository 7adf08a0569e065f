"""Tell the user what is happening, on stderr: a live line on a terminal, plain lines elsewhere."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from envbuilder.support import ci_log
from envbuilder.support.redact import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PLAIN_INTERVAL = 30.0
_LIVE_INTERVAL = 0.25


def printable(text: str) -> str:
    """Text that is safe to show: no credential, and nothing that a terminal would act on."""
    return _CONTROL.sub("", redact(text))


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
            self._write(("\r\x1b[K" if self._live else "") + printable(text) + "\n")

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

    @contextmanager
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
