"""The levels that the certificates in matrices/results/ have earned."""

import json
from pathlib import Path
from typing import Any

from envbuilder.matrix.gpus import serves
from envbuilder.matrix.rules import PACKAGES
from envbuilder.matrix.stack import Stack
from envbuilder.support.errors import BadInput
from envbuilder.support.files import MEBIBYTE, read_text

LEVELS = ("untested", "failed", "compiled", "certified")  # worst to best


def _certificate(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path, limit=16 * MEBIBYTE))
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("level") not in LEVELS[1:]:
        raise BadInput(f"{path} is not a certificate: it has no level.")
    return document


def _is_about(certificate: dict[str, Any], stack: Stack) -> bool:
    """Whether it is a full run on a lock of these very packages, compiled for these GPUs."""
    subject, built = certificate.get("subject"), certificate.get("stack")
    return (
        isinstance(subject, dict)
        and subject.get("kind") in ("environment", "image")
        and certificate.get("scope", "full") == "full"
        and bool(certificate.get("lock_digest"))
        and isinstance(built, dict)
        and all(built.get(field) == getattr(stack, field) for field in PACKAGES)
        and all(serves(built.get("gpus") or (), target) for target in stack.gpus)
    )


def level(results: Path, stack: Stack) -> str:
    certificates = map(_certificate, (results / stack.id).glob("*.json"))
    earned = [str(certificate["level"]) for certificate in certificates if _is_about(certificate, stack)]
    return max(earned, key=LEVELS.index, default="untested")
