"""Ask a project's build backend for its metadata, as pip does: `project_metadata JOB`, in its folder.

JOB is a JSON file, which is replaced by the answer: `missing` build requirements, or the `metadata` and the
project's files that were `read` for it. This runs beside nothing but the backend.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
import zipfile
from pathlib import Path
from typing import Any


def _stand_in_for_torch(torch: str, cuda: str, scratch: Path) -> None:
    """A setup.py that builds CUDA extensions imports torch, and there is no environment yet."""
    import setuptools

    from .build.describe import stand_in

    stand_in(torch, cuda, scratch / "cuda")
    setup = setuptools.setup
    setuptools.setup = lambda **given: setup(**{**given, "ext_modules": [], "cmdclass": {}})


def answer(job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    opened: set[str] = set()
    sys.addaudithook(lambda event, arguments: opened.add(str(arguments[0])) if event == "open" else None)
    sys.path[:0] = map(os.path.abspath, job["backend-path"])
    if job["torch"]:
        _stand_in_for_torch(job["torch"], job["cuda"], scratch)
    module, _, attributes = job["build-backend"].partition(":")
    backend: Any = functools.reduce(
        getattr, filter(None, attributes.split(".")), importlib.import_module(module)
    )
    needs: list[str] = getattr(backend, "get_requires_for_build_wheel", list)()
    if missing := [need for need in needs if need not in job["requires"]]:
        return {"missing": missing}
    if hasattr(backend, "prepare_metadata_for_build_wheel"):
        metadata = (
            scratch / backend.prepare_metadata_for_build_wheel(str(scratch)) / "METADATA"
        ).read_bytes()
    else:
        with zipfile.ZipFile(scratch / backend.build_wheel(str(scratch))) as wheel:
            metadata = wheel.read(next(n for n in wheel.namelist() if n.endswith(".dist-info/METADATA")))
    paths = [Path(os.path.abspath(name)) for name in list(opened)]
    read = [str(path.relative_to(Path.cwd())) for path in paths if path.is_relative_to(Path.cwd())]
    return {"metadata": metadata.decode("utf-8"), "read": read}


def main(path: str) -> None:
    file = Path(path)
    file.write_text(json.dumps(answer(json.loads(file.read_text()), file.parent)))
