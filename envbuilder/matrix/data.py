"""The files in matrices/, as validated records."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, ValidationError

from envbuilder.matrix.versions import VERSION
from envbuilder.support.errors import BadInput
from envbuilder.support.files import read_toml
from envbuilder.support.record import Record, first_problem
from envbuilder.support.stack import TorchSource

Version = Annotated[str, Field(pattern=VERSION)]
Minor = Annotated[str, Field(pattern=r"^\d+\.\d+$")]
Text = Annotated[str, Field(min_length=1)]
Tables = dict[str, dict[str, dict[str, str]]]  # package, version, column
R = TypeVar("R", bound=Record)


class Row(Record):
    """What is left out comes from versions.toml, or for `gpus` from the rules."""

    torch: Version
    cuda: Minor
    python: Minor
    deepspeed: Version
    bitsandbytes: Version
    numpy: Version
    torch_cuda: Minor | None = None
    torch_source: TorchSource | None = None
    gcc: Version | None = None
    triton: Version | None = None
    gpus: tuple[Minor, ...] | None = None


class SpecList(Record):
    when: dict[str, str] = Field(default_factory=dict)
    conda: tuple[str, ...] = ()
    wheels: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    preferences: tuple[str, ...] = ()


class StacksFile(Record):
    as_of: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$")]
    glibc: Minor
    targets: Annotated[tuple[Minor, ...], Field(min_length=1)]
    rows: Annotated[tuple[Row, ...], Field(min_length=1)]
    specs: tuple[SpecList, ...]


class VersionsFile(Record):
    torch: dict[Version, dict[str, str]] = Field(default_factory=dict)
    cuda: dict[Minor, dict[str, str]] = Field(default_factory=dict)
    python: dict[Minor, dict[str, str]] = Field(default_factory=dict)
    deepspeed: dict[Version, dict[str, str]] = Field(default_factory=dict)
    triton: dict[Version, dict[str, str]] = Field(default_factory=dict)
    bitsandbytes: dict[Version, dict[str, str]] = Field(default_factory=dict)
    numpy: dict[Version, dict[str, str]] = Field(default_factory=dict)


class Case(Record):
    when: dict[str, str] = Field(default_factory=dict)
    needs: dict[str, str] = Field(default_factory=dict)  # spans that the stack or the machine must be within
    limits: dict[str, str] = Field(default_factory=dict)  # PEP 440 limits on packages that a solver picks


class Rule(Record):
    id: Text
    reason: Text
    source: Text
    warning: bool = False
    cases: Annotated[tuple[Case, ...], Field(min_length=1)]


class RulesFile(Record):
    rule: tuple[Rule, ...] = ()


class GpusFile(Record):
    arm_only: tuple[Text, ...] = ()  # names and capabilities
    gpus: dict[Minor, tuple[Text, ...]] = Field(default_factory=dict)


def read(model: type[R], path: Path, *, optional: bool = False) -> R:
    document: dict[str, Any] = {} if optional and not path.exists() else read_toml(path)
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise BadInput(f"{path}: {first_problem(error)}.") from None
