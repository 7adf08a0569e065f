"""Which GPUs a shared library holds machine code for, read from the file itself.

cuobjdump says the same, but a foreign interpreter may not have it, and it takes seconds over torch's library.
"""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO, NamedTuple

from .elf import opened, unpack

_FATBIN_MAGIC = 0xBA55ED50
_PTX, _MACHINE_CODE = 1, 2
_ONE_GPU_ONLY = 1 << 20  # the `a` of sm_90a


class Cubin(NamedTuple):
    major: int
    minor: int
    exact: bool = False
    ptx: bool = False  # the driver compiles it, for any GPU that is not older

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.major}{self.minor}{'a' * self.exact}"

    def serves(self, capability: str) -> bool:
        major, minor = map(int, capability.split("."))
        if self.ptx and not self.exact:
            return (self.major, self.minor) <= (major, minor)
        return self.major == major and (self.minor == minor if self.exact else self.minor <= minor)


def _fatbins(file: BinaryIO, offset: int, end: int, kinds: tuple[int, ...]) -> list[set[Cubin]]:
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
            if kind in kinds:
                cubins.add(
                    Cubin(architecture // 10, architecture % 10, bool(flags & _ONE_GPU_ONLY), kind == _PTX)
                )
            entry += max(entry_header, 48) + entry_size
        found.append(cubins)
    return found


def read(path: Path, *, ptx: bool = False) -> list[set[Cubin]]:
    """One set for each CUDA source file that was linked in. PTX counts only if asked: a driver may refuse it."""
    with opened(path) as (file, sections):
        offset, size = sections.get(b".nv_fatbin", (0, 0))
        return _fatbins(file, offset, offset + size, (_PTX, _MACHINE_CODE) if ptx else (_MACHINE_CODE,))
