"""Write envbuilder/diagnose/standalone.txt: python scripts/standalone_packages.py INDEX_URL

It lists the well-known packages whose newest wheel requires nothing, so that pip can move nothing else for them.
"""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from released_files import releases, sources

from envbuilder.diagnose.holds import STANDALONE
from envbuilder.diagnose.modules import distribution, well_known


def stands_alone(index: str, module: str) -> bool:
    newest = [*releases(index, module, "2000").values()][-1:]
    wheels = [file for file in newest if file["filename"].endswith(".whl")]
    for path, _, read in (member for wheel in wheels for member in sources(wheel)):
        if re.fullmatch(r"[^/]+\.dist-info/METADATA", path):
            return not re.search(rb"(?m)^Requires-Dist: (?!.*(?:extra ==|win32|Windows))", read())
    return False


def main(index: str) -> None:
    modules = {package: module for module in well_known() if (package := distribution(module))}
    with ProcessPoolExecutor(4) as pool:
        alone = dict(zip(modules, pool.map(partial(stands_alone, index), modules.values()), strict=True))
    STANDALONE.write_text("".join(f"{package}\n" for package in sorted(alone) if alone[package]))


if __name__ == "__main__":
    main(*sys.argv[1:])
