"""The conda layer: Python and the toolchain."""

from collections.abc import Sequence
from pathlib import Path

from envbuilder.lock.model import CondaPackage
from envbuilder.lock.pins import require_listed
from envbuilder.matrix.stack import Specs
from envbuilder.sources.mirrors import Sources, public
from envbuilder.sources.rattler_tool import call_rattler
from envbuilder.support.stack import Stack


def solve_conda(
    stack: Stack, specs: Specs, extras: Sequence[str], pins: Sequence[str], sources: Sources, log: Path
) -> tuple[CondaPackage, ...]:
    # The target machine is declared, never detected: the same request gives the same lock everywhere.
    virtual = {"__unix": "0", "__linux": "4.18", "__glibc": specs.glibc, "__cuda": stack.cuda}
    job = {"action": "solve", "specs": specs.conda, "extras": extras, "pins": pins}
    found = call_rattler(
        {**job, "as_of": specs.as_of, "virtual": virtual}, "solving the conda layer", sources, log
    )
    require_listed([record["unlisted"] for record in found if "unlisted" in record], stack.id)
    packages = (CondaPackage(**{**record, "url": public(record["url"])}) for record in found)
    return tuple(sorted(packages, key=lambda package: package.name))
