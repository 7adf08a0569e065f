"""Find the oras program, which does all the talking to registries."""

import functools
import re
import shutil
from pathlib import Path

from envbuilder import host
from envbuilder.install.wheel_cache import get_or_build
from envbuilder.matrix.versions import key
from envbuilder.sources.mirrors import find_sources
from envbuilder.sources.rattler_tool import call_rattler
from envbuilder.support import cache, process
from envbuilder.support.errors import Unavailable
from envbuilder.support.files import read_toml
from envbuilder.support.paths import matrices_dirs


@functools.cache
def program() -> Path:
    """The one on PATH if it is new enough, or else conda-forge's pinned build, kept in the cache."""
    pinned = read_toml(matrices_dirs()[-1] / "tools.toml")["oras"]
    if found := shutil.which("oras"):
        version = re.search(r"Version: *([\d.]+)", process.run([found, "version"]).output)
        if version and key(version[1]) >= key(pinned["oldest"]):
            return Path(found)
    hint = f"Put oras {pinned['oldest']} or newer on PATH."
    if host.conda_platform() != pinned["package"]["subdir"]:
        raise Unavailable("push and pull need the oras program.", hint=hint)

    def fetch(out: Path) -> None:
        job = {"action": "install", "packages": [pinned["package"]], "prefix": str(out / "env")}
        try:
            call_rattler(job, "fetching oras", find_sources(), cache.part("logs") / "oras.log")
        except Unavailable as error:
            raise Unavailable(error.message, hint=f"{hint} Or: {error.hint}", log=error.log) from None
        shutil.copy(out / "env/bin/oras", out)
        shutil.rmtree(out / "env")

    return get_or_build(f"oras-{pinned['package']['sha256'][:24]}", fetch, on_wait=lambda: None) / "oras"
