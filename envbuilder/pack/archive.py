"""Write a pack, and read its files back.

The script's second line has the `cksum` of all that follows, which any machine can test before it writes a byte.
The zip is not compressed, as its files already are:

    conda/SUBDIR/FILENAME    files/NAME/FILENAME    built/NAME/FILENAME    sha256.json, of each of those
"""

import functools
import hashlib
import json
import os
import shutil
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

from envbuilder.inside.arch import MACHINE
from envbuilder.inside.manifest import sha256_of
from envbuilder.lock.model import Lock
from envbuilder.pack.runtime import MAIN, PYTHON
from envbuilder.support import process
from envbuilder.support.errors import Refused, Unavailable
from envbuilder.support.templates import render

START = b"#!/bin/sh\nsum='"
RUNTIMES = ".envbuilder/runtime-"
_HASHES = "sha256.json"
_SUM_WIDTH, _SCRIPT_BYTES, _CHUNK = 32, 8192, 1 << 20


def write(out: Path, lock: Lock, runtime: Path, files: Mapping[str, tuple[Path, str]]) -> None:
    """`files` has each member's source and SHA-256."""
    places = {"runtime": RUNTIMES + sha256_of(runtime)[:12], "python": PYTHON, "main": MAIN}
    facts = {"stack_id": lock.stack.id, "digest": lock.digest, "machine": MACHINE}
    script = render("pack/header.sh.j2", start=_SCRIPT_BYTES, size=runtime.stat().st_size, **places, **facts)
    with out.open("w+b") as pack:
        pack.write((START + b" " * _SUM_WIDTH + b"'\n" + script.encode()).ljust(_SCRIPT_BYTES, b"\n"))
        with runtime.open("rb") as source:
            shutil.copyfileobj(source, pack, _CHUNK)
        with zipfile.ZipFile(pack, "w") as archive:
            for name, (path, _) in sorted(files.items()):
                process.checkpoint()
                with (
                    path.open("rb") as source,
                    archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member,
                ):
                    shutil.copyfileobj(source, member, _CHUNK)
            hashes = {name: sha256 for name, (_, sha256) in files.items()}
            archive.writestr(zipfile.ZipInfo(_HASHES), json.dumps(hashes, sort_keys=True))
    seal(out)
    out.chmod(out.stat().st_mode | (out.stat().st_mode & 0o444) >> 2)


def seal(pack: Path) -> None:
    summed = process.run(["sh", "-c", '{ read -r _ && read -r _ && cksum; } <"$0"', pack], capture=True)
    if not summed.ok:
        raise Unavailable(f"cksum failed: {summed.output.strip()}")
    checksum, size = summed.stdout.split()
    with pack.open("r+b") as file:
        file.write(START + f"{checksum} {size:>{_SUM_WIDTH - len(checksum) - 1}}".encode())
        os.fsync(file.fileno())


def extract(pack: Path, folder: Path, wheels: Collection[str], workers: int) -> None:
    """Each file is held to its hash: `wheels` by the installer, and the rest here. Source archives stay behind."""
    with zipfile.ZipFile(pack) as archive:
        hashes = json.loads(archive.read(_HASHES))

    def copy(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        try:
            with zipfile.ZipFile(pack) as own, own.open(name) as member, (folder / name).open("wb") as file:
                while chunk := member.read(_CHUNK):
                    process.checkpoint()
                    file.write(chunk)
                    digest.update(b"" if name in wheels else chunk)
            intact = name in wheels or digest.hexdigest() == hashes[name]
        except zipfile.BadZipFile:
            intact = False
        if not intact:
            raise Refused(f"{name} in {pack} is not the file that was packed.", hint="Copy the pack again.")

    names = [name for name in hashes if name in wheels or not name.startswith("files/")]
    process.together([functools.partial(copy, name) for name in names], workers=workers)
