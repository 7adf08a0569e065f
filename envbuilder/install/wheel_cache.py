"""The cache of wheels that envbuilder builds: DeepSpeed with its ops, and the extras that come as source."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from envbuilder import host
from envbuilder.inside.manifest import sha256_of
from envbuilder.lock.model import NATIVE, CondaPackage, Lock, PythonPackage
from envbuilder.matrix.packages import load_package
from envbuilder.support import cache, process

_HASHES = "sha256.json"
# What a compile reads or runs. A newer openssl or fsspec changes no op.
_TOOLCHAIN = re.compile(
    r"python|libpython|setuptools|cuda-|libnv|gcc|gxx|libgcc|libstdcxx|libgomp|libaio|sysroot|kernel-|binutils|ld_"
)


def build_key(lock: Lock, package: PythonPackage) -> str:
    """A name for everything that affects this package's wheel."""
    build, needs = load_package(package.name).build, lock.build_needs.get(package.name)
    settings: list[object] = [package.sha256, package.subdirectory, lock.stack.gpus]
    inputs: list[CondaPackage | PythonPackage] = [p for p in lock.packages if p.name in (needs or ())]
    inputs += [p for p in lock.conda if p.group == "stack" and _TOOLCHAIN.match(p.name)]
    inputs += [p for p in lock.python if p.group in ("nvidia", "torch")]
    if needs is not None:
        settings += [build.variables, build.retarget]
    elif build.builder == "ops":
        settings += [lock.ops.recipe, lock.ops.names, lock.ops.cpu]
    else:  # a lock of format 1 does not say, so it may be any of them
        inputs, settings = list(lock.packages), [*settings, lock.ops.recipe]
    if needs is None and lock.ops.cpu == NATIVE:
        settings += [host.cpu_name(), sorted(host.cpu_flags())]
    text = json.dumps([sorted(p.sha256 for p in inputs), settings])
    return f"{package.name}-{hashlib.sha256(text.encode()).hexdigest()[:24]}"


def _hashes(folder: Path) -> dict[str, str]:
    return {path.name: sha256_of(path) for path in folder.iterdir() if path.name != _HASHES}


def cached_build(key: str) -> Path | None:
    """The folder with the wheel, if it is there and still what was built."""
    folder = cache.part("built") / key
    try:
        return folder if json.loads((folder / _HASHES).read_text()) == _hashes(folder) else None
    except (OSError, ValueError):
        return None


def get_or_build(key: str, build: Callable[[Path], None], on_wait: Callable[[], None]) -> Path:
    """Of two makes that need the same wheel, one builds it and the other waits."""
    folder = cache.part("built") / key
    guard = FileLock(f"{folder}.lock", mode=0o644 | cache.others_bits() & 0o666)
    while True:
        try:
            guard.acquire(timeout=0.5)
            break
        except Timeout:
            on_wait()
            process.checkpoint()
    try:
        if not cached_build(key):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            cache.open_to_group(folder)
            build(folder)
            (folder / _HASHES).write_text(json.dumps(_hashes(folder)))  # last: it marks the entry complete
        return folder
    finally:
        guard.release()
