"""Take this machine's paths out of what a pack carries. No locked file changes, and so neither does the digest."""

import base64
import csv
import hashlib
import io
import re
import zipfile
from pathlib import Path

from envbuilder.lock.model import Asked, Lock
from envbuilder.sources.mirrors import public

_ADDRESS = re.compile(r"\b[a-z][a-z+]*://[^\s;]+")
# Every build runs in a folder's env-*/ and work/, whose path preflight.check_prefix holds to these characters.
_STORE_END = re.compile(rb"(?:\.envbuilder|-[0-9a-f]{12})/(?:env-[0-9a-f]{6}|work)/")
_STORE_START = re.compile(rb"/[\w./+@=\x80-\xff-]*\Z")
_LONGEST_STORE = 255


def _address(url: str, kept: int = 1) -> str:
    if "file:" not in url.partition("//")[0]:
        return public(url)
    return "/".join([f"{url.partition('//')[0]}///pack", *url.rstrip("/").split("/")[-kept:]])


def portable(lock: Lock) -> Lock:
    """With no local folder, and nothing of the project that it was solved for."""
    lists = {
        name: tuple(_ADDRESS.sub(lambda url: _address(url[0]), text) for text in getattr(lock.extras, name))
        for name in ("wheels", "constraints", "indexes", "forced")
    }
    return lock.model_copy(
        update={
            "extras": lock.extras.model_copy(update={**lists, "editables": ()}),
            "asked": Asked(),
            "conda": tuple(one.model_copy(update={"url": _address(one.url, 2)}) for one in lock.conda),
            "python": tuple(one.model_copy(update={"url": _address(one.url)}) for one in lock.python),
        }
    )


def without_build_paths(data: bytes) -> bytes:
    """Compilers write their files' paths into error messages and debug data. Each keeps its length, for binaries."""
    cleaned = bytearray(data)
    for end in _STORE_END.finditer(data):
        if start := _STORE_START.search(data, max(0, end.start() - _LONGEST_STORE), end.start()):
            cleaned[start.start() + 1 : end.start()] = b"_" * (len(start[0]) - 1)
    return bytes(cleaned)


def copy_built_wheel(source: Path, out: Path) -> None:
    """Not compressed again, since zlib's bytes differ from one machine to the next."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(out, "w") as new:
        rows = io.StringIO()
        record = csv.writer(rows, lineterminator="\n")
        for member in sorted(
            old.infolist(), key=lambda member: member.filename.endswith(".dist-info/RECORD")
        ):
            entry = zipfile.ZipInfo(member.filename)
            entry.external_attr, data = member.external_attr, without_build_paths(old.read(member))
            if re.fullmatch(r"[^/]+\.dist-info/RECORD", member.filename):
                record.writerow([member.filename, "", ""])
                data = rows.getvalue().encode()
            elif not member.is_dir():
                digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
                record.writerow([member.filename, f"sha256={digest}", len(data)])
            new.writestr(entry, data)
