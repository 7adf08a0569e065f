"""Run py-rattler in a process of its own, with no configuration but ours."""

import importlib.util
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from envbuilder.sources.failures import failure, is_transient
from envbuilder.sources.mirrors import Sources, login, public
from envbuilder.sources.site_settings import CHANNEL
from envbuilder.support import cache, process
from envbuilder.support.paths import PACKAGE

CHILD = PACKAGE / "lock/conda_child.py"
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
