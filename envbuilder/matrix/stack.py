"""What a user asks for, and what the solvers are then asked for."""

from pydantic import Field

from envbuilder.support.record import Record
from envbuilder.support.stack import TorchSource


class Editable(Record):
    """A local folder that is installed in place. The lock covers what it needs, not its code."""

    name: str
    path: str  # absolute


class Origin(Record):
    """Where a requirement was written."""

    name: str  # a package, or a field of the request
    text: str  # "torch==2.0.1"
    where: str  # "requirements.txt:3", "--with"

    def __str__(self) -> str:
        return f"{self.text} ({self.where})"


class Extras(Record):
    """A user's own packages, solved into the same lock as the stack."""

    wheels: tuple[str, ...] = ()  # PEP 508 requirements
    constraints: tuple[str, ...] = ()  # PEP 508, binding only if something needs the package
    conda: tuple[str, ...] = ()  # conda-forge match specs
    indexes: tuple[str, ...] = ()  # further package indexes, searched for extras only
    forced: tuple[str, ...] = ()  # PEP 508, in place of whatever any package says: uv's override-dependencies
    exported: tuple[str, ...] = ()  # from `conda env export`: taken as nearly as conda-forge has them
    editables: tuple[Editable, ...] = ()
    as_of: str = ""  # the day that unpinned extras are taken from


class Request(Record):
    """The stack flags, as the user wrote them. Anything may be left out."""

    id: str | None = None
    torch: str | None = None
    cuda: str | None = None
    python: str | None = None
    deepspeed: str | None = None
    triton: str | None = None
    bitsandbytes: str | None = None
    torch_source: TorchSource | None = None
    gpus: tuple[str, ...] = ()
    driver: str | None = None
    extras: Extras = Extras()
    # For refusals only: where each requirement came from, and the flags that make this request again.
    origins: tuple[Origin, ...] = Field(default=(), exclude=True)
    arguments: tuple[str, ...] = Field(default=(), exclude=True)

    def origins_of(self, name: str) -> list[Origin]:
        return [origin for origin in self.origins if origin.name == name]


class Specs(Record):
    """What the solvers are asked for, to get a Stack."""

    conda: tuple[str, ...]  # match specs: Python, pip, setuptools, wheel, the toolchain, libaio
    wheels: tuple[str, ...]  # PEP 508, besides torch and DeepSpeed: triton, bitsandbytes, ninja, cuRAND
    constraints: tuple[str, ...]  # PEP 508, hard limits: numpy<2, the torchvision that suits torch
    preferences: tuple[str, ...]  # name==version, kept unless an extra needs another: numpy
    as_of: str  # the matrix's date, "2026-12-31"
    glibc: str  # the oldest glibc that the environment must run on
