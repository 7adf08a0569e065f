"""What every step of one installation works with."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from envbuilder.inside import build as recipe
from envbuilder.install.activation import activated
from envbuilder.lock.model import Lock
from envbuilder.sources.mirrors import Sources
from envbuilder.support import process
from envbuilder.support.progress import Reporter

RECIPE = Path(recipe.__file__).parent
METADATA = "share/envbuilder"


@dataclass(frozen=True)
class Installation:
    lock: Lock
    prefix: Path
    work: Path  # scratch space beside the prefix
    logs: Path
    sources: Sources
    reporter: Reporter

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    def run_python(
        self,
        arguments: process.Command,
        log: Path,
        *,
        variables: Mapping[str, str] | None = None,
        on_line: Callable[[str], None] | None = None,
    ) -> process.Finished:
        """Run the environment's Python, with `recipe` importable and none of the user's build settings."""
        if not (self.work / "recipe").exists():
            shutil.copytree(RECIPE, self.work / "recipe", ignore=shutil.ignore_patterns("__pycache__"))
        clean = {"PATH": os.defpath, "HOME": str(self.work), "TMPDIR": str(self.work), "LANG": "C.UTF-8"}
        environment = activated(self.prefix, {**clean, **(variables or {})})
        return process.run(
            [self.python, *arguments], env=environment, cwd=self.work, log=log, on_line=on_line
        )
