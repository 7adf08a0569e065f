"""The conda layer: Python and the toolchain."""

import importlib.util
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from envbuilder.lock.model import CondaPackage
from envbuilder.lock.pins import require_listed
from envbuilder.matrix.stack import Specs, Stack
from envbuilder.sources.failures import failure, is_transient
from envbuilder.sources.mirrors import Sources, login, public
from envbuilder.sources.site_settings import CHANNEL
from envbuilder.support import cache, process

CHILD = Path(__file__).with_name("conda_child.py")
_ATTEMPTS = 3  # py-rattler does not retry a connection that is cut


def channel_settings(sources: Sources) -> dict[str, Any]:
    if not sources.conda:
        return {"channel": CHANNEL}
    parts = urlsplit(sources.conda)
    with_token = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return {
        "channel": public(sources.conda),
        "channel_with_token": with_token if with_token != public(sources.conda) else None,
        "login": login(sources.conda),
        "host": parts.hostname,
    }


def call_rattler(job: Mapping[str, object], doing: str, sources: Sources, log: Path) -> Any:
    text = json.dumps({**job, **channel_settings(sources), "cache": str(cache.part("conda"))})
    # The child must import the py-rattler that this interpreter would, wherever pip put it.
    environment = {**sources.environment, "PYTHONPATH": _import_path()}
    with tempfile.TemporaryDirectory(prefix="envbuilder-") as scratch:
        result = Path(scratch, "result.json")
        for _ in range(_ATTEMPTS):
            finished = process.run([sys.executable, CHILD, result], env=environment, stdin=text, log=log)
            if result.exists() and result.stat().st_size:
                return json.loads(result.read_text())
            if not is_transient(finished.output):
                break
    raise failure(doing, finished.output, log)


def _import_path() -> str:
    spec = importlib.util.find_spec("rattler")
    return str(Path(spec.origin).parents[1]) if spec and spec.origin else ""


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
