"""One file to attach to a bug report: a failed certificate, and the end of each failed check's log."""

import re
from collections.abc import Mapping
from pathlib import Path

from envbuilder.certificate.model import Certificate
from envbuilder.certify.privacy import Anonymiser
from envbuilder.support.files import write_text

NAME = "bug-report.txt"
_LOG_LINES = 150
_IDENTIFYING = re.compile(
    r"\b(?:GPU|MIG)-[0-9a-f-]{8,}|\b\d{1,3}(?:\.\d{1,3}){3}(?=[:<]\d)|\b[\w.+-]+@[\w-]+(?:\.[a-z]+)+\b"
)


def write(folder: Path, certificate: Certificate, logs: Mapping[str, Path], hide: Anonymiser) -> None:
    """`logs` has envbuilder's own checks. A user's scripts, and whatever they print, are left out."""
    own = tuple(check for check in certificate.checks if check.name in logs)
    if not (failed := [check for check in own if check.status != "passed"]):
        return
    parts = [f"{check.name}: {check.message}" for check in failed]
    for check in {check.message: check for check in reversed(failed)}.values():  # one log for each cause
        lines = logs[check.name].read_text("utf-8").splitlines()[-_LOG_LINES:]
        parts += [f"\n== {check.name}", *(hide.text(line[:1000]) for line in lines)]
    shown = certificate.model_copy(update={"checks": own, "editable": ()})
    write_text(
        folder / NAME, _IDENTIFYING.sub("HIDDEN", "\n".join([*parts, "\n== certificate", shown.to_json()]))
    )
