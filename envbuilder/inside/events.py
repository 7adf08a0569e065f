"""What a build tells whoever started it: marked lines of JSON among its output, which pass through Docker too."""

from __future__ import annotations

import json

_MARK = "@envbuilder "


def emit(**fields: str) -> None:
    """`progress` is how far it is, and `error` why it stops."""
    print(_MARK + json.dumps(fields), flush=True)


def stop(error: str) -> SystemExit:
    emit(error=error)
    return SystemExit(1)


def last(field: str, output: str) -> str | None:
    for line in reversed(output.splitlines()):
        if _MARK in line:
            try:
                return str(json.loads(line.partition(_MARK)[2])[field])
            except (ValueError, KeyError):
                continue
    return None
