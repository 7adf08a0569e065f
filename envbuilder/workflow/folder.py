"""The --out folder. Only files that envbuilder wrote are ever replaced.

Each environment is installed at its final path, under .envbuilder/, and `env` is a link to the current one. So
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
from typing import TYPE_CHECKING

from envbuilder.inside.layout import LOCK_NAME
from envbuilder.support.errors import BadInput
from envbuilder.support.files import write_text
from envbuilder.support.progress import Reporter

if TYPE_CHECKING:  # `run` starts from here, and must not wait for these
    from envbuilder.certificate.model import Certificate
    from envbuilder.lock.model import Lock

ACTIVATE = "activate"
CERTIFICATE = "certificate.json"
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
        self.certificate_file = self.path / CERTIFICATE
        self._own = self.path / ".envbuilder"
        self._current = self._own / "current"
        self.work = self._own / "work"
        self.logs = self.path / "logs"
        self.run_logs = self.logs / time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}")
        self.next_prefix = self._own / f"env-{os.urandom(3).hex()}"

    def read_lock(self) -> "Lock | None":
        from envbuilder.lock.file import read_lock

        if os.path.lexists(self.path) and not self.path.is_dir():
            raise BadInput(f"{self.path} is a file, not a folder.", hint="Choose another --out.")
        return read_lock(self.lock_file) if os.path.lexists(self.lock_file) else None

    def lock_bytes(self) -> bytes | None:
        return self.lock_file.read_bytes() if self.lock_file.is_file() else None

    @property
    def prefix(self) -> Path | None:
        """The current environment."""
        return self._current.resolve() if self._current.is_dir() else None

    def _env_is_ours(self) -> bool:
        return self.env.is_symlink() and Path(os.readlink(self.env)).parent == Path(self._own.name)

    def refuse_foreign(self, generated: Iterable[str], *, environment: bool) -> None:
        paths = [self.path / name for name in generated]
        foreign = [path for path in paths if os.path.lexists(path) and not _is_untouched(path)]
        foreign += [path for path in (self.logs, self._own) if os.path.lexists(path) and not path.is_dir()]
        if environment and os.path.lexists(self.env) and not self._env_is_ours():
            foreign.append(self.env)
        if foreign:
            raise BadInput(f"{foreign[0]} was not written by envbuilder, or was edited.", hint=_OTHER_OUT)
        self._has_certificate()

    def _has_certificate(self) -> bool:
        """Refuses another program's file of that name."""
        path = self.certificate_file
        if os.path.lexists(path) and not (path.is_file() and b'"check_set"' in _head(path)):
            raise BadInput(f"{path} was not written by envbuilder.", hint=_OTHER_OUT)
        return path.exists()

    @contextlib.contextmanager
    def exclusive(self, reporter: Reporter) -> Iterator[None]:
        """One make at a time. Whatever an earlier one left half done is cleared away."""
        from filelock import FileLock, Timeout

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
        current = self.prefix.name if self.prefix else None
        for path in self._own.iterdir():
            if path == self.work or (re.fullmatch(r"env-[0-9a-f]{6}", path.name) and path.name != current):
                shutil.rmtree(path, ignore_errors=True)

    def write_generated(self, generated: Mapping[str, str]) -> None:
        """Also removes the untouched scripts that an older envbuilder wrote in the same subfolders."""
        for top in {name.partition("/")[0] for name in generated if "/" in name}:
            for path in list((self.path / top).rglob("*")):
                if path.relative_to(self.path).as_posix() not in generated and _is_untouched(path):
                    path.unlink()
                    with contextlib.suppress(OSError):
                        path.parent.rmdir()
        for name, text in generated.items():
            _write_if_new(self.path / name, _stamped(text))

    def write_lock(self, lock: "Lock", text: str) -> None:
        """A replaced lock is kept among the logs, and so is its certificate."""
        old = self.read_lock()
        if old and old != lock:
            self.run_logs.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.lock_file, self.run_logs / f"previous-{self.lock_file.name}")
        if not old or old.digest != lock.digest:
            self.withdraw_certificate()
        if old != lock:
            write_text(self.lock_file, text)

    def certificate(self) -> "Certificate | None":
        from envbuilder.certificate.evidence import read_certificate

        return read_certificate(self.certificate_file) if self.certificate_file.exists() else None

    def save_certificate(self, certificate: "Certificate") -> None:
        write_text(self.certificate_file, certificate.to_json())

    def withdraw_certificate(self) -> None:
        """Done before any run of the checks, so that one which never ends leaves no older pass behind."""
        if self._has_certificate():
            self.logs.mkdir(parents=True, exist_ok=True)
            shutil.move(self.certificate_file, self.logs / f"previous-{CERTIFICATE}")

    def rescue(self, names: Iterable[str]) -> Path:
        """Keep files that someone put into the current environment, before it is replaced."""
        kept = self.path / f"saved-{self.run_logs.name}"
        for name in names:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self._current / name, kept / name, follow_symlinks=False)
        return kept

    def switch_to(self, prefix: Path) -> None:
        if prefix != self.prefix:
            link = self._own / "next"
            link.unlink(missing_ok=True)
            link.symlink_to(prefix.name)
            link.replace(self._current)
        if not self.env.is_symlink():
            self.env.symlink_to(self._current.relative_to(self.path))

    def delete_environment(self) -> None:
        if self.env.is_symlink():
            self.env.unlink(missing_ok=True)
        (self.path / ACTIVATE).unlink(missing_ok=True)
        shutil.rmtree(self._own, ignore_errors=True)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 22)


def _write_if_new(path: Path, text: str) -> None:
    if not (path.is_file() and path.read_bytes() == text.encode()):
        write_text(path, text)
