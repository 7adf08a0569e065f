"""A Certificate: what was checked, on what, and the level that evidence.py gave it. Its JSON is a stored format."""

from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import ConfigDict, Field, JsonValue

from envbuilder.certificate.levels import Level
from envbuilder.inside.arch import PLATFORM
from envbuilder.support.files import MEBIBYTE
from envbuilder.support.record import Record
from envbuilder.support.stack import Gpu, Stack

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


class Nodes(Record):
    """What a run across nodes covered. `host` and `tested_gpus` are then the first node's."""

    count: Annotated[int, Field(ge=2)]
    ranks: Annotated[int, Field(ge=0)]
    via: Literal["ssh", "srun"]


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
    nodes: Nodes | None = None  # None for one machine
    versions: dict[str, str]  # as found in the subject
    editable: tuple[str, ...] = ()  # local packages, whose code the lock and its digest do not cover
    checks: tuple[Check, ...]

    def to_json(self) -> str:
        """One of an earlier schema gains no field."""
        earlier = self.schema_version < SCHEMA
        return self.model_dump_json(by_alias=True, indent=2, exclude_unset=earlier) + "\n"

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.status != "passed")
