"""Where envbuilder's own files are in a prefix."""

from __future__ import annotations

import json
import os
import pkgutil
from pathlib import Path
from typing import Any

from .activation import IMAGE_PREFIX as IMAGE_PREFIX
from .activation import METADATA

IMAGE_RDMA = f"{IMAGE_PREFIX}/rdma"  # a prefix of its own, since it is no part of the lock
LOCK_NAME = "conda-lock.yml"
LOCK = f"{METADATA}/{LOCK_NAME}"
MANIFEST = f"{METADATA}/manifest.json"
OPS_NAME = "ops.json"  # where each prebuilt op is. It lies beside the built wheel too.
OPS = f"{METADATA}/{OPS_NAME}"
ORIGIN = f"{METADATA}/origin.json"  # the path it was installed at, and the keys of its built wheels


def site_packages(prefix: Path) -> Path:
    """conda's Python also has a link named lib/python3.1."""
    return next(path for path in prefix.glob("lib/python3*/site-packages") if not path.parent.is_symlink())


def hidden_by_pythonpath(prefix: Path) -> dict[str, str]:
    """Each of the environment's modules that PYTHONPATH has too, with the folder that holds it."""
    if not os.environ.get("PYTHONPATH"):
        return {}
    site = site_packages(prefix).resolve()
    own = {name.partition(".")[0] for folder in (site, site.parent) for name in os.listdir(folder)}
    folders = [os.path.realpath(folder) for folder in reversed(os.environ["PYTHONPATH"].split(":"))]
    theirs = [folder for folder in folders if folder not in (str(site), str(site.parent))]
    return {
        found.name: folder
        for folder in theirs
        for found in pkgutil.iter_modules([folder])
        if found.name in own
    }


def origin(prefix: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((prefix / ORIGIN).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def was_moved(prefix: Path) -> bool:
    """Scripts and conda's binaries hold the path that they were installed at."""
    made_at = Path(str(origin(prefix).get("prefix", prefix)))
    return not (made_at.exists() and made_at.samefile(prefix))
