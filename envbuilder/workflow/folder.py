"""The --out folder. Only files that envbuilder wrote are ever replaced.

Each environment is installed at its final path, under .envbuilder/, and `env` is a link to the one in service. So
the previous one keeps working until the next is complete, whatever happens to the make.
"""

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from envbuilder.lock.file import LOCK_NAME, read_lock
from envbuilder.lock.model import Lock
from envbuilder.support.errors import BadInput
from envbuilder.support.files import write_text
from envbuilder.support.progress import Reporter

_STAMP = "# Written by envbuilder, which never replaces it once edited. Checksum: "
_OTHER_OUT = "Move it away, or choose another --out."


def _checksum(text: str) -> str:
    return hashlib.sha256(text.rstrip().encode()).hexdigest()[:16]


def _stamped(text: str) -> str:
    """The stamp travels with the file, so a fresh clone of a committed folder is recognised too."""
    return f"{text}{_STAMP}{_checksum(text)}\n"


def _is_untouched(path: Path) -> bool:
    if not path.is_file() or path.is_symlink():
        return False
    text, _, checksum = path.read_text("utf-8-sig", "replace").rpartition(_STAMP)
    return checksum.strip() == _checksum(text)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self.env = self.path / "env"
        self.lock_file = self.path / LOCK_NAME
        self.certificate = self.path / "certificate.json"
        self._own = self.path / ".envbuilder"
        self._current = self._own / "current"
        self.work = self._own / "work"
        self.logs = self.path / "logs" / time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}")
        self.next_prefix = self._own / f"env-{os.urandom(3).hex()}"

    def read_lock(self) -> Lock | None:
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise BadInput(f"{self.path} is a file, not a folder.", hint="Choose another --out.")
        return read_lock(self.lock_file) if os.path.lexists(self.lock_file) else None

    def lock_bytes(self) -> bytes | None:
        return self.lock_file.read_bytes() if self.lock_file.is_file() else None

    @property
    def prefix(self) -> Path | None:
        """The environment in service."""
        return self._current.resolve() if self._current.is_dir() else None

    def _env_is_ours(self) -> bool:
        return self.env.is_symlink() and Path(os.readlink(self.env)).parent == Path(self._own.name)

    def refuse_foreign(self, generated: Iterable[str], *, environment: bool) -> None:
        paths = [self.path / name for name in generated]
        foreign = [path for path in paths if os.path.lexists(path) and not _is_untouched(path)]
        foreign += [
            path for path in (self.logs.parent, self._own) if os.path.lexists(path) and not path.is_dir()
        ]
        if environment and os.path.lexists(self.env) and not self._env_is_ours():
            foreign.append(self.env)
        if os.path.lexists(self.certificate) and not self._certificate_is_ours():
            foreign.append(self.certificate)
        if foreign:
            raise BadInput(f"{foreign[0]} was not written by envbuilder, or was edited.", hint=_OTHER_OUT)

    def _certificate_is_ours(self) -> bool:
        return self.certificate.is_file() and b'"check_set"' in self.certificate.read_bytes()

    @contextlib.contextmanager
    def held(self, reporter: Reporter) -> Iterator[None]:
        """One make at a time. Whatever an earlier one left half done is cleared away."""
        self._own.mkdir(parents=True, exist_ok=True)
        guard = FileLock(self._own / "lock")
        try:
            guard.acquire(timeout=0)
        except Timeout:
            with reporter.step(f"Wait for another envbuilder to finish with {self.path}"):
                guard.acquire()
        try:
            self._tidy()
            if not (self._own / ".gitignore").exists():
                write_text(self._own / ".gitignore", "*\n")
            yield
        finally:
            self._tidy()
            guard.release()

    def _tidy(self) -> None:
        in_service = self.prefix.name if self.prefix else None
        for path in self._own.iterdir():
            if path == self.work or (re.fullmatch(r"env-[0-9a-f]{6}", path.name) and path.name != in_service):
                shutil.rmtree(path, ignore_errors=True)

    def write(self, generated: Mapping[str, str]) -> None:
        for name, text in generated.items():
            _write_if_new(self.path / name, _stamped(text))

    def write_lock(self, lock: Lock, text: str) -> None:
        """A replaced lock is kept among the logs, and so is the certificate that spoke for it."""
        old = self.read_lock()
        if old and old != lock:
            self.logs.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.lock_file, self.logs / f"previous-{LOCK_NAME}")
        if not old or old.digest != lock.digest:
            self.withdraw_certificate()
        if old != lock:
            write_text(self.lock_file, text)

    def withdraw_certificate(self) -> None:
        if self.certificate.exists():
            self.logs.mkdir(parents=True, exist_ok=True)
            shutil.move(self.certificate, self.logs / "previous-certificate.json")

    def rescue(self, names: Iterable[str]) -> Path:
        """Keep files that someone put into the environment in service, before it is replaced."""
        kept = self.path / f"saved-{self.logs.name}"
        for name in names:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self._current / name, kept / name, follow_symlinks=False)
        return kept

    def put_in_service(self, prefix: Path) -> None:
        if prefix != self.prefix:
            link = self._own / "next"
            link.unlink(missing_ok=True)
            link.symlink_to(prefix.name)
            link.replace(self._current)
        if not self.env.is_symlink():
            self.env.symlink_to(self._current.relative_to(self.path))


def _write_if_new(path: Path, text: str) -> None:
    if not (path.is_file() and path.read_bytes() == text.encode()):
        write_text(path, text)
