"""Reduce a log of any size to the parts worth parsing, in one pass and bounded memory.

The start and the end are kept whole. In between, a block is kept, with its neighbours, only if it has an
alarming word in a phrase that was not seen before. All work per byte is done by methods of `bytes`.
"""

import gzip
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from io import BufferedReader
from string import ascii_lowercase, ascii_uppercase

from envbuilder.support.errors import BadInput

BLOCK = 8 << 10
WHOLE = 32  # the blocks kept at each end
_EARLIEST, _LATEST = 12, 6  # the places kept for each alarming word
_REMEMBERED = 16 << 20  # bytes of lines already seen
# Each costs a pass over every line that is new. What stands near one of them is kept too.
_WORDS = (
    "error",
    "exception",
    "traceback",
    "fatal",
    "failed",
    "killed",
    "core dumped",
    "warning",
    "version",
    "optimizer states",
)
_ALARMS = [(word.encode(), re.compile(word.encode() + rb"[^\n]{0,32}")) for word in _WORDS]
_FOLD = bytes.maketrans(ascii_uppercase.encode() + b"\r", ascii_lowercase.encode() + b"\n")
_JUNK = re.compile(r"\x00{2,}|[\x01-\x06\x0e-\x1a\x1c-\x1f\ufffd]")

_Window = list[tuple[int, bytes]]


def chunks(stream: BufferedReader, name: str) -> Iterator[bytes]:
    """The bytes of a log, gzipped or not. A gzip that is cut short gives what it has."""
    source = gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream
    started = False
    try:
        while chunk := source.read1(1 << 20):
            started = True
            yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        if not (started and isinstance(error, EOFError)):
            raise BadInput(f"{name} is a damaged gzip file: {error}.") from None


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks that end at a line's end, or failing that between words."""
    rest = b""
    for piece in pieces:
        rest, start = rest + piece, 0
        while (limit := start + BLOCK) <= len(rest):
            middle = start + BLOCK // 2
            end = rest.rfind(b"\n", middle, limit) + 1 or rest.rfind(b" ", middle, limit) + 1 or limit
            yield rest[start:end]
            start = end
        rest = rest[start:]
    yield rest


class _Novelty:
    """Tells which alarming words a block uses in a new phrase. Digits do not make a phrase new."""

    def __init__(self) -> None:
        self._lines: set[bytes] = set()
        self._phrases: set[bytes] = set()
        self._size = 0

    def alarms(self, block: bytes) -> list[bytes]:
        lines = set(block.translate(_FOLD, b"0123456789\0").split(b"\n")) - self._lines
        if not lines:
            return []
        text = b"\n".join(lines)
        self._size += len(text) + 100 * len(lines)
        if self._size > _REMEMBERED:
            self._lines, self._size = set(), 0
        if len(self._phrases) > 100_000:
            self._phrases = set()
        self._lines |= lines
        words = []
        for word, phrase in _ALARMS:
            if word in text and (new := set(phrase.findall(text)) - self._phrases):
                self._phrases |= new
                words.append(word)
        return words


def _is_binary(sample: bytes) -> bool:
    text = sample.decode(errors="replace")
    return bool(sample) and len(_JUNK.findall(text)) > 0.3 * (len(text) - text.count("\0")) - 1e-9


def excerpt(pieces: Iterable[bytes], name: str | None = None) -> str:
    """The text to parse. Given a name to call it by, a log that is empty or binary is refused."""
    novelty = _Novelty()
    head: _Window = []
    tail: deque[tuple[int, bytes]] = deque(maxlen=WHOLE)
    earliest: defaultdict[bytes, list[_Window]] = defaultdict(list)
    latest: defaultdict[bytes, deque[_Window]] = defaultdict(lambda: deque(maxlen=_LATEST))
    window: _Window = []
    for item in enumerate(_blocks(pieces)):
        window.append(item)  # the block after the last alarm
        window = []
        words = novelty.alarms(item[1])
        if len(head) < WHOLE:
            head.append(item)
        elif words:
            window = [tail[-1], item]
            for word in words:
                (earliest[word] if len(earliest[word]) < _EARLIEST else latest[word]).append(window)
        tail.append(item)

    kept = dict([*head, *tail])
    if name and _is_binary(b"".join(kept.values())):
        raise BadInput(f"{name} is a binary file, not a log.", hint="Give a text file, or a gzip of one.")
    for windows in (*earliest.values(), *latest.values()):
        kept.update(item for found in windows for item in found)
    data = b"".join(kept[index] + (b"" if index + 1 in kept else b"\n") for index in sorted(kept))
    text = data.decode("utf-8-sig", errors="ignore")
    if name and not text.strip():
        raise BadInput(f"{name} is empty.", hint="Keep the run's stderr too: COMMAND > run.log 2>&1")
    return text
