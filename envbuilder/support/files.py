"""Read the files that users give us, and write files whole or not at all."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Any

from envbuilder.support.errors import BadInput

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MEBIBYTE = 1 << 20


def read_text(path: Path, *, limit: int = MEBIBYTE) -> str:
    """Text with any BOM dropped and newlines made uniform. PowerShell's `>` writes UTF-16."""
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))
            text = file.read(limit + 1)
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 text.", hint="Save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > limit:
        raise BadInput(f"{path} is over the limit of {limit / MEBIBYTE:g} MiB.")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, limit=16 * MEBIBYTE))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not valid TOML: {error}.") from None


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, so that a crash or a full disk leaves the old one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", newline="\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
