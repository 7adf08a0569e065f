"""Compile the bytecode of the Python that runs this, so that a user who cannot write there starts as fast.

With a cache, each source file is compiled once for all environments.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import marshal
import os
import re
import struct
import sys
import traceback
import warnings

from . import manifest

_RARELY_IMPORTED = re.compile("/(tests?|idlelib|lib2to3|tkinter|turtledemo)/")


def _write(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = f"{path}.{os.urandom(4).hex()}"
    with open(partial, "wb") as file:
        file.write(data)
    os.replace(partial, path)


def _read(path: str, size: int = -1) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(size)
    return b""


def _compile(name: str, status: os.stat_result, cache: str) -> None:
    path = f"{sys.prefix}/lib/{name}"
    target = importlib.util.cache_from_source(path)
    header = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, int(status.st_mtime), status.st_size)
    if _read(target, len(header)) == header:
        return
    source = _read(path)
    kept = f"{cache}/{hashlib.sha256(header[:4] + os.fsencode(name) + source).hexdigest()}"
    code = _read(kept) if cache else b""
    if not code:
        try:  # an import puts the real path in place of `name`
            code = marshal.dumps(compile(source, name, "exec", dont_inherit=True, optimize=0))
        except (SyntaxError, ValueError, RecursionError):  # packages hold files for other Pythons
            return
        if cache:
            _write(kept, code)
    _write(target, header + code)


def main(jobs: str, cache: str = "") -> int:
    warnings.simplefilter("ignore")
    sources = [
        (name, status)
        for name, status in manifest.walk(f"{sys.prefix}/lib")
        if name.startswith("python3") and name.endswith(".py") and not _RARELY_IMPORTED.search(name)
    ]
    count = min(int(jobs), 1 + len(sources) // 100)
    for number in range(count):
        if not os.fork():  # multiprocessing would need a /dev/shm
            try:
                for name, status in sources[number::count]:
                    _compile(name, status, cache)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    return int(any([os.wait()[1] for _ in range(count)]))  # noqa: C419 - it waits for them all
