"""What a shared library needs and offers, read from the file without loading it."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .context import Failure

_NEEDED, _GLOBAL = 1, 1  # DT_NEEDED and STB_GLOBAL
# These have CUDA's own major in their names. auditwheel adds a hash to a copy that it bundles.
_CUDA_LIBRARY = re.compile(r"lib(?:cudart|cublas|cublasLt|nvrtc)(?:[-.][0-9a-f]{8})?\.so\.(\d+)")
_TORCH_SYMBOL = re.compile(r"_Z(T[VIS]|GV)?NK?(3c10|2at|5torch|6caffe2)|aoti_torch_")


class Linkage(NamedTuple):
    needed: list[str]
    undefined: set[str]  # without the weak ones, which may stay so
    defined: set[str]
    glibc: tuple[int, ...]  # the oldest that it runs on

    @property
    def cuda_majors(self) -> set[str]:
        return {found[1] for found in map(_CUDA_LIBRARY.match, self.needed) if found}

    @property
    def from_torch(self) -> set[str]:
        return set(filter(_TORCH_SYMBOL.match, self.undefined))


def unpack(file: BinaryIO, offset: int, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, os.pread(file.fileno(), struct.calcsize(layout), offset))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, dict[bytes, tuple[int, int]]]]:
    """The file, and the offset and size of each section."""
    try:
        with path.open("rb") as file:
            if file.read(5) != b"\x7fELF\x02":
                raise ValueError
            table, entry_size, count, names_index = unpack(file, 0x28, "<Q10xHHH")
            headers = [unpack(file, table + number * entry_size, "<I20xQQ") for number in range(count)]
            _, names_offset, names_size = headers[names_index]
            names = os.pread(file.fileno(), min(names_size, 1 << 24), names_offset)
            yield file, {names[name : names.index(b"\0", name)]: (at, size) for name, at, size in headers}
    except (struct.error, ValueError, IndexError, OverflowError):
        raise Failure(f"{path} is truncated or is not a shared library (invalid ELF header)") from None


def linkage(path: Path) -> Linkage:
    with opened(path) as (file, sections):
        places = [sections.get(name, (0, 0)) for name in (b".dynstr", b".dynamic", b".dynsym")]
        raw, dynamic, table = (os.pread(file.fileno(), min(size, 1 << 28), at) for at, size in places)
        strings = raw.decode("latin-1")

        def text(start: int) -> str:
            return strings[start : strings.index("\0", start)]

        symbols = [
            (text(name), info >> 4, where) for name, info, where in struct.iter_unpack("<IBxH16x", table)
        ]
        versions = re.findall(r"\0GLIBC_(\d+)\.(\d+)", strings)
        return Linkage(
            needed=[text(value) for tag, value in struct.iter_unpack("<qQ", dynamic) if tag == _NEEDED],
            undefined={name for name, binding, where in symbols if not where and binding == _GLOBAL},
            defined={name for name, _, where in symbols if where},
            glibc=max((tuple(map(int, version)) for version in versions), default=()),
        )
