"""Which GPUs a shared library holds machine code for, read from the file itself.

cuobjdump says the same, but a foreign interpreter may not have it, and it takes seconds over torch's library.
"""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO, NamedTuple

from .elf import opened, unpack

_FATBIN_MAGIC = 0xBA55ED50
_MACHINE_CODE = 2  # 1 is PTX
_ONE_GPU_ONLY = 1 << 20  # the `a` of sm_90a


class Cubin(NamedTuple):
    major: int
    minor: int
    exact: bool = False

    def __str__(self) -> str:
        return f"sm_{self.major}{self.minor}{'a' * self.exact}"

    def serves(self, capability: str) -> bool:
        major, minor = map(int, capability.split("."))
        return self.major == major and (self.minor == minor if self.exact else self.minor <= minor)


def _fatbins(file: BinaryIO, offset: int, end: int) -> list[set[Cubin]]:
    found = []
    while offset + 16 <= end:
        magic, header_size, size = unpack(file, offset, "<I2xHQ")
        if magic != _FATBIN_MAGIC or header_size < 16:  # padding
            offset += 8
            continue
        entry, offset = offset + header_size, offset + header_size + size
        cubins = set()
        while entry < offset:
            kind, entry_header, entry_size, architecture, flags = unpack(file, entry, "<H2xIQ12xI8xQ")
            if kind == _MACHINE_CODE:
                cubins.add(Cubin(architecture // 10, architecture % 10, bool(flags & _ONE_GPU_ONLY)))
            entry += max(entry_header, 48) + entry_size
        found.append(cubins)
    return found


def read(path: Path) -> list[set[Cubin]]:
    """One set for each CUDA source file that was linked in. PTX does not count: a driver may refuse it."""
    with opened(path) as (file, sections):
        offset, size = sections.get(b".nv_fatbin", (0, 0))
        return _fatbins(file, offset, offset + size)
