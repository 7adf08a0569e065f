"""What is needed to use a made prefix: its variables, and that it is still where it was made."""

import json
from collections.abc import Mapping
from pathlib import Path

from envbuilder.inside.build import hook

ORIGIN = "share/envbuilder/origin.json"


def activated(prefix: Path, environ: Mapping[str, str]) -> dict[str, str]:
    merged = {**environ, **hook.variables(str(prefix.absolute()), dict(environ))}
    return {name: value for name, value in merged.items() if value is not None}


def origin(prefix: Path) -> dict[str, object]:
    try:
        return dict(json.loads((prefix / ORIGIN).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def was_moved(prefix: Path) -> bool:
    """Scripts and conda's binaries hold the path that they were installed at."""
    made_at = Path(str(origin(prefix).get("prefix", prefix)))
    return not (made_at.exists() and made_at.samefile(prefix))
