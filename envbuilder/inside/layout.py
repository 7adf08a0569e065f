"""Where envbuilder's own files are in a prefix."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .activation import METADATA

IMAGE_PREFIX = "/opt/envbuilder"
LOCK_NAME = "conda-lock.yml"
LOCK = f"{METADATA}/{LOCK_NAME}"
MANIFEST = f"{METADATA}/manifest.json"
OPS_NAME = "ops.json"  # where each prebuilt op is. It lies beside the built wheel too.
OPS = f"{METADATA}/{OPS_NAME}"
ORIGIN = f"{METADATA}/origin.json"  # the path it was installed at, and the keys of its built wheels


def site_packages(prefix: Path) -> Path:
    """conda's Python also has a link named lib/python3.1."""
    return next(path for path in prefix.glob("lib/python3*/site-packages") if not path.parent.is_symlink())


def origin(prefix: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((prefix / ORIGIN).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def was_moved(prefix: Path) -> bool:
    """Scripts and conda's binaries hold the path that they were installed at."""
    made_at = Path(str(origin(prefix).get("prefix", prefix)))
    return not (made_at.exists() and made_at.samefile(prefix))
