"""What `make` and `lock` are asked to do."""

from dataclasses import dataclass
from pathlib import Path

from envbuilder.matrix import Matrix, Request


@dataclass(frozen=True)
class MakeOptions:
    matrix: Matrix
    request: Request
    out: Path | None = None  # None: a folder named after the stack, here
    lock_file: Path | None = None
    ops: tuple[str, ...] = ()
    native: bool = False
    update: bool = False
    use_pins: bool = True
    names_source: bool = False  # the request's torch source is from the flag, not from the variable
    names_extras: bool = False  # its extras were given, even if there are none

    @property
    def names_versions(self) -> bool:
        return bool(
            self.request.model_dump(exclude={"torch_source", "gpus", "driver", "extras"}, exclude_none=True)
        )
