"""The one judge of certificates: the level that one earns, whether it still counts, and what level a row has.

A recorded level is history, and stays when the check set is raised. Only a current certificate saves work.
"""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from envbuilder.certificate.levels import CHECK_SET, EARNED, Level
from envbuilder.certificate.model import Certificate, Machine, Subject
from envbuilder.certificate.model import grade as grade
from envbuilder.certificate.model import parse_certificate as parse_certificate
from envbuilder.certificate.model import read_certificate as read_certificate
from envbuilder.certificate.model import shortfalls as shortfalls
from envbuilder.support.stack import Stack, serves

UNTESTED = "untested"


def rank(outcome: str) -> int:
    """0 for anything but a pass."""
    return next((number for number, level in enumerate(EARNED, 1) if level == outcome), 0)


def meets(outcome: str, required: str) -> bool:
    return rank(outcome) >= rank(required) > 0


def best_level(machine: Machine) -> Level:
    """The highest level that the machine can give."""
    return "certified" if machine.gpu_present else "compiled"


def script_digest(script: Path) -> str:
    return hashlib.sha256(script.read_bytes()).hexdigest()


def is_current(certificate: Certificate, lock_digest: str | None, required: str = "compiled") -> bool:
    """Whether it is a pass of today's checks on that lock, wherever it was earned."""
    return (
        meets(certificate.level, required)
        and certificate.check_set == CHECK_SET
        and lock_digest is not None
        and certificate.lock_digest == lock_digest
    )


def is_current_here(
    certificate: Certificate,
    lock_digest: str,
    machine: Machine,
    scripts: Sequence[Path] = (),
    image_digest: str | None = None,
) -> bool:
    """Whether checking this environment or image again would only repeat it. Drift is not seen."""
    ran = {str(check.details.get("sha256")) for check in certificate.checks}
    subject = Subject(kind="image" if image_digest else "environment", image_digest=image_digest)
    return (
        is_current(certificate, lock_digest)
        and (certificate.subject, certificate.host) == (subject, machine)
        and all(script.is_file() and script_digest(script) in ran for script in scripts)
    )


def covers(certificate: Certificate, machine: Machine, gpus: int) -> bool:
    """Whether it ran on at least that many of the machine's kind of GPU, with its driver."""
    return (
        meets(certificate.level, best_level(machine))
        and set(certificate.tested_gpus) <= set(machine.gpus)
        and (not machine.gpus or len(certificate.tested_gpus) >= gpus)
        and certificate.host.driver == machine.driver
    )


def is_about(certificate: Certificate, stack: Stack | None = None) -> bool:
    """Whether it is a full run on a lock: with `stack`, of these very packages, compiled for these GPUs."""
    built = certificate.stack
    if not built or certificate.scope != "full" or certificate.subject.kind == "interpreter":
        return False
    return stack is None or (
        built.model_copy(update={"gpus": stack.gpus, "id": stack.id}) == stack
        and all(serves(built.gpus, target) for target in stack.gpus)
    )


def place(certificate: Certificate) -> str:
    """The kind of machine, in words: "2 x NVIDIA H100", "no GPU"."""
    names = [gpu.name for gpu in certificate.tested_gpus or certificate.host.gpus]
    counted = [
        f"{names.count(name)} x {name}" if names.count(name) > 1 else name for name in sorted(set(names))
    ]
    return ", ".join(counted) or ("a GPU that does not answer" if certificate.host.gpu_present else "no GPU")


def latest(certificates: Iterable[Certificate]) -> list[Certificate]:
    """Of one row's certificates, the last from each kind of machine, for the newest lock of each set of targets."""

    def targets(certificate: Certificate) -> tuple[str, ...]:
        return certificate.stack.gpus if certificate.stack else ()

    # Of two from the same second, the worse one is taken to be the later.
    ordered = sorted(certificates, key=lambda one: (one.date, -rank(one.level)))
    digests = {targets(one): one.lock_digest for one in ordered}
    newest = (one for one in ordered if one.lock_digest == digests[targets(one)])
    return list({(targets(one), place(one), one.subject.kind): one for one in newest}.values())


def row_level(outcomes: Sequence[str]) -> str:
    """From the latest outcomes. A failure, and then a run that left no certificate, outweigh a pass elsewhere."""
    if "failed" in outcomes:
        return "failed"
    return next((one for one in outcomes if not rank(one)), max(outcomes, key=rank, default=UNTESTED))


def recorded_level(results: Path, stack: Stack) -> str:
    """A row's level by a matrix's results/. A certificate that claims more than it shows is refused."""
    recorded = map(read_certificate, sorted((results / stack.id).glob("*.json")))
    return row_level([one.level for one in latest(one for one in recorded if is_about(one, stack))])
