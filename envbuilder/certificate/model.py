"""A Certificate: what was checked, on what, and the level that follows. Its JSON is a stored format."""

import hashlib
import json
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import ConfigDict, Field, JsonValue, ValidationError

from envbuilder import host as this_host
from envbuilder.certificate.levels import CHECK_SET, CHECK_SETS, Level, mandatory
from envbuilder.certificate.levels import meets as meets
from envbuilder.inside.arch import PLATFORM
from envbuilder.support.errors import BadInput
from envbuilder.support.files import MEBIBYTE, read_text
from envbuilder.support.record import Record, first_problem
from envbuilder.support.stack import Gpu, Hardware, Stack

SCHEMA: Final = 2
SCHEMA_FILE = Path(__file__).with_name("certificate.schema.json")
SIZE_LIMIT = 4 * MEBIBYTE

Scope = Literal["full", "quick", "selection"]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Check(Record):
    name: str
    status: Literal["passed", "failed", "skipped"]
    seconds: Seconds
    message: str = ""  # what went wrong
    fix: str = ""
    details: dict[str, JsonValue] = Field(default_factory=dict)  # measured errors, losses, files loaded


class Subject(Record):
    """What was checked. An interpreter has no lock, and an image is named by its config digest."""

    kind: Literal["environment", "image", "interpreter"]
    image_digest: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")] | None = None


class Machine(Record):
    """The host, as it shows itself. With a broken driver, a GPU is present and has no name."""

    gpu_present: bool
    gpus: tuple[Gpu, ...]
    driver: str | None
    cpu: str
    kernel: str
    glibc: str | None


class Certificate(Record):
    """The result of one run of envbuilder's checks."""

    model_config = ConfigDict(populate_by_name=True)

    schema_version: Literal[1, 2] = Field(alias="schema")
    level: Level
    check_set: int
    scope: Scope
    subject: Subject
    lock_digest: str | None
    stack: Stack | None
    date: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$")]
    seconds: Seconds
    envbuilder: str
    platform: str = PLATFORM  # the only one that schema 1 knew
    host: Machine
    tested_gpus: tuple[Gpu, ...]  # the ones that torch ran the checks on
    targets: tuple[str, ...]  # the compute capabilities that machine code was demanded for
    world_size: Annotated[int, Field(ge=0)]  # the fewest ranks in any distributed check
    versions: dict[str, str]  # as found in the subject
    checks: tuple[Check, ...]

    def to_json(self) -> str:
        """One of an earlier schema gains no field."""
        earlier = self.schema_version < SCHEMA
        return self.model_dump_json(by_alias=True, indent=2, exclude_unset=earlier) + "\n"

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.status != "passed")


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
    missing = sorted(needed - {check.name for check in certificate.checks})
    problems = {
        f"mandatory checks did not run: {', '.join(missing)}": bool(missing),
        "the host has a GPU, and torch ran on none": gpu and not capabilities,
        "a GPU is named, and the host has none": bool(capabilities) and not gpu,
        "training covered too few ranks": certificate.world_size < (len(capabilities) or 2),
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


def describe(host: Hardware) -> Machine:
    """This machine, given its `host.hardware()`."""
    return Machine(
        gpu_present=bool(host.gpus) or this_host.gpu_present(),
        gpus=host.gpus,
        driver=host.driver,
        cpu=this_host.cpu_name(),
        kernel=platform.release(),
        glibc=host.glibc,
    )


def best_level(host: Hardware) -> Level:
    """The highest level that this machine can give."""
    return "certified" if host.gpus or this_host.gpu_present() else "compiled"


def script_digest(script: Path) -> str:
    return hashlib.sha256(script.read_bytes()).hexdigest()


def is_current(
    certificate: Certificate,
    lock: Any,
    host: Hardware,
    scripts: Sequence[Path] = (),
    image_digest: str | None = None,
) -> bool:
    """Whether this pass still speaks for the lock, this machine and these scripts. Drift is not seen."""
    ran = {str(check.details.get("sha256")) for check in certificate.checks}
    return (
        meets(certificate.level, "compiled")
        and certificate.subject
        == Subject(kind="image" if image_digest else "environment", image_digest=image_digest)
        and certificate.lock_digest == lock.digest
        and certificate.check_set == CHECK_SET
        and certificate.host == describe(host)
        and all(script.is_file() and script_digest(script) in ran for script in scripts)
    )
