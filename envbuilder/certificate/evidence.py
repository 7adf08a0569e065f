"""The one judge of certificates: the level that one earns, whether it still counts, and what level a row has.

A recorded level is history, and stays when the check set is raised. Only a current certificate saves work.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import ValidationError

from envbuilder.certificate.levels import (
    ACROSS_NODES,
    CHECK_SET,
    CHECK_SETS,
    EARNED,
    NODE_JOB,
    Level,
    mandatory,
)
from envbuilder.certificate.model import SCHEMA, SIZE_LIMIT, Certificate, Machine, Subject
from envbuilder.support.errors import BadInput
from envbuilder.support.files import MEBIBYTE, read_text
from envbuilder.support.record import first_problem
from envbuilder.support.stack import Stack, serves

UNTESTED = "untested"
STAND_IN = "Stand-in"  # how the names of the tests' make-believe GPUs begin


def is_rehearsal(certificate: Certificate) -> bool:
    return any(gpu.name.startswith(STAND_IN) for gpu in (*certificate.tested_gpus, *certificate.host.gpus))


def shortfalls(certificate: Certificate) -> list[str]:
    """What keeps a full run from a level, besides the checks that did not pass."""
    host, subject, stack = certificate.host, certificate.subject, certificate.stack
    gpu = host.gpu_present or bool(host.gpus)
    capabilities = [tested.capability for tested in certificate.tested_gpus]
    if not all(re.fullmatch(r"[0-9]{1,3}\.[0-9]", capability) for capability in capabilities):
        return ["a tested GPU has no compute capability"]
    locked = certificate.lock_digest is not None
    needed = mandatory(
        certificate.check_set,
        gpu=gpu,
        locked=locked,
        capabilities=capabilities,
        packages=certificate.versions,
    )
    nodes = certificate.nodes
    needed |= set(ACROSS_NODES if nodes else ())
    met = {
        check.details.get("world_size") == (nodes and nodes.ranks)
        for check in certificate.checks
        if check.name in NODE_JOB
    }
    missing = sorted(needed - {check.name for check in certificate.checks})
    problems = {
        f"mandatory checks did not run: {', '.join(missing)}": bool(missing),
        "the host has a GPU, and torch ran on none": gpu and not capabilities,
        "a GPU is named, and the host has none": bool(capabilities) and not gpu,
        "training covered too few ranks": certificate.world_size < (len(capabilities) or 2),
        "the GPU is a stand-in, so this was a rehearsal": is_rehearsal(certificate),
        "the job across nodes covered other ranks than are named": False in met
        or bool(nodes and nodes.ranks < nodes.count),
        "no GPU target is named": not certificate.targets,
        "the environment has no lock digest": subject.kind == "environment" and not locked,
        "an interpreter cannot have a lock digest": subject.kind == "interpreter" and locked,
        "a stack and a lock digest go together": locked != (stack is not None),
        "the stack is for another platform": bool(stack and stack.platform != certificate.platform),
        "an image and an image digest go together": (subject.kind == "image") != bool(subject.image_digest),
    }
    return [problem for problem, found in problems.items() if found]


def grade(certificate: Certificate) -> Level:
    """The level that follows from the checks and the hardware, whatever the certificate claims."""
    if certificate.failures or not certificate.checks:
        return "failed"
    if certificate.scope != "full":
        return "none"
    if shortfalls(certificate):
        return "failed"
    return "certified" if certificate.tested_gpus else "compiled"


def _refuse_newer(text: str, source: str) -> None:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{source} is not valid JSON: {error}.") from None
    for key, newest in (("schema", SCHEMA), ("check_set", CHECK_SET)):
        found = document.get(key) if isinstance(document, dict) else None
        if isinstance(found, int) and found > newest:
            raise BadInput(
                f"{source} is from a newer envbuilder ({key} {found}).", hint="Upgrade envbuilder."
            )


def parse_certificate(text: str, *, source: str = "The certificate") -> Certificate:
    if len(text) > SIZE_LIMIT:
        raise BadInput(f"{source} is over the limit of {SIZE_LIMIT // MEBIBYTE} MiB.")
    text = text.removeprefix("\ufeff")
    try:
        certificate = Certificate.model_validate_json(text)
    except ValidationError as error:
        _refuse_newer(text, source)
        raise BadInput(f"{source} is not a certificate: {first_problem(error)}.") from None
    if certificate.check_set not in CHECK_SETS:
        _refuse_newer(text, source)
        raise BadInput(f"{source} names the unknown check set {certificate.check_set}.")
    if certificate.level != (earned := grade(certificate)):
        raise BadInput(
            f"{source} claims the level {certificate.level}, but its checks and hardware give {earned}.",
            hint="Run `envbuilder certify` again.",
        )
    return certificate


def read_certificate(path: Path) -> Certificate:
    return parse_certificate(read_text(path, limit=SIZE_LIMIT), source=str(path))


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
    image_digest: str | None = None,
) -> bool:
    """Whether checking this environment or image again would only repeat it. Drift is not seen."""
    subject = Subject(kind="image" if image_digest else "environment", image_digest=image_digest)
    return is_current(certificate, lock_digest) and (certificate.subject, certificate.host) == (
        subject,
        machine,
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
    if is_rehearsal(certificate):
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
    """A row's level by a matrix's results/. A damaged or edited file is no evidence; the report names it."""
    recorded = []
    for path in sorted((results / stack.id).glob("*.json")):
        with contextlib.suppress(BadInput):
            recorded.append(read_certificate(path))
    return row_level([one.level for one in latest(one for one in recorded if is_about(one, stack))])
