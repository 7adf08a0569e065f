"""Which releases of a library have a line of source, and at which number. scripts/line_history.py writes the data.

Each library has one file. Its first row lists every release, as VERSION@MONTH. A module's row has every line that the
module ever had, in order, as runs of FIRST-END:MARKS, so a release's line numbers count the runs that hold its index.
A line's mark is two characters of its function's checksum and three of its own, or a dot if no traceback quotes it.

    trainer.py 0-12:.ffAAA 3-5:ffbbb
"""

import base64
import lzma
import re
import zlib
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from packaging.version import Version

FOLDER = Path(__file__).with_name("sources")
UNQUOTED = "."
_MARK = re.compile(r"\.|.....")


@dataclass(frozen=True, order=True)
class Release:
    version: Version
    month: int  # since the year 0
    index: int


def _checksum(text: str) -> str:
    """Blanks do not count, since a log may have lost them."""
    return base64.b64encode(zlib.crc32("".join(text.split()).encode(errors="replace")).to_bytes(4)).decode()


def mark(function: str, source: str) -> str:
    """A dot stands for what is not given."""
    return (_checksum(function)[:2] if function else "..") + (_checksum(source)[:3] if source else "...")


@cache
def libraries() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in FOLDER.glob("*.xz")))


@cache
def _text(library: str) -> str:
    return lzma.decompress((FOLDER / f"{library}.xz").read_bytes()).decode()


@cache
def releases(library: str) -> list[Release]:
    text = _text(library) if library in libraries() else ""
    listed = re.findall(r"(\S+)@(\d+)-(\d+)", text.partition("\n")[0])
    return [Release(Version(one), 12 * int(y) + int(m), n) for n, (one, y, m) in enumerate(listed)]


@cache
def _modules(library: str) -> frozenset[str]:
    return frozenset(re.findall(r"\n(\S+\.py) ", _text(library)))


def has(library: str, module: str) -> bool:
    return library in libraries() and module in _modules(library)


@lru_cache(64)
def _runs(library: str, module: str) -> list[tuple[int, int, list[str]]]:
    row = re.search(rf"\n{re.escape(module)} (.*)", _text(library))
    runs = re.findall(r"(\d+)-(\d+):(\S+)", row[1] if row else "")
    return [(int(first), int(end), _MARK.findall(marks)) for first, end, marks in runs]


@lru_cache(1024)
def numbers(library: str, module: str, function: str, source: str) -> dict[int, list[int]]:
    """For the index of each release that has such lines, the numbers at which they stand."""
    if not function and not source:
        return {}
    wanted, found = re.compile(mark(function, source).replace("+", r"\+")), dict[int, list[int]]()
    above = [0] * len(releases(library))
    for first, end, marks in _runs(library, module):
        places = [n for n, one in enumerate(marks, 1) if wanted.match(one)]
        for release in range(first, end):
            if places:
                found.setdefault(release, []).extend(above[release] + place for place in places)
            above[release] += len(marks)
    return found
