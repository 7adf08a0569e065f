"""Keep the cache within a limit while a sweep runs."""

import contextlib
import threading
from collections.abc import Iterator

from envbuilder.support import cache, process
from envbuilder.support.errors import Unavailable
from envbuilder.support.progress import Reporter

_DOWNLOADS = ("conda", "wheels", "sources")


class CacheLimit:
    """Clears the downloads between rows. Built ops stay: they are small, and slow to make."""

    def __init__(self, limit: float, reporter: Reporter) -> None:
        self._limit, self._reporter = limit, reporter
        self._turn = threading.Lock()
        self._idle = threading.Condition()
        self._rows = 0

    def trim(self) -> None:
        sizes = cache.sizes()
        if (size := sum(sizes[name] for name in _DOWNLOADS)) <= self._limit:
            return
        with self._idle:
            while self._rows:
                self._idle.wait(0.2)
                process.checkpoint()
        try:
            cache.clear(_DOWNLOADS)
            self._reporter.say(f"note: cleared {size / 1e9:.1f} GB of downloads from the cache")
        except Unavailable:
            self._reporter.say(
                "note: the cache is over its limit, and is kept while another envbuilder uses it"
            )

    @contextlib.contextmanager
    def row(self) -> Iterator[None]:
        with self._turn:
            self.trim()
            with self._idle:
                self._rows += 1
        try:
            yield
        finally:
            with self._idle:
                self._rows -= 1
                self._idle.notify_all()
