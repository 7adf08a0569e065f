"""Run a setup.py as far as its call of setup(), and write down what it gave: `describe PROJECT OUT [TORCH CUDA]`.

With TORCH and CUDA there is no environment yet, so torch, nvcc and whatever else is missing are stand-ins.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

_METADATA = ("name", "version", "install_requires", "extras_require")


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, given: dict[str, dict[str, object]], only: str = "") -> None:
        self.given, self.only = given, only

    def find_spec(
        self, name: str, path: object, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        top = name.partition(".")[0]
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):
            frame = frame.f_back
        # A library that tries an optional import must still find it missing.
        by_project = Path(frame.f_code.co_filename).absolute().is_relative_to(Path.cwd())
        wanted = top == self.only if self.only else by_project
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        module = MagicMock(
            __name__=spec.name, __path__=[spec.name], __file__=f"{spec.name}/__init__.py", __spec__=spec
        )
        module.configure_mock(**self.given.get(spec.name, {}))
        return module

    def exec_module(self, module: object) -> None:
        pass


def stand_in(torch: str, cuda: str, home: Path) -> None:
    from setuptools.command.build_ext import build_ext

    (home / "bin").mkdir(parents=True)
    (home / "bin/nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {cuda}, V{cuda}.0'\n")
    (home / "bin/nvcc").chmod(0o755)
    os.environ.update(CUDA_HOME=str(home), PATH=f"{home}/bin:{os.environ['PATH']}")
    build = type("BuildExtension", (build_ext,), {"with_options": classmethod(lambda cls, **_: cls)})
    extension: dict[str, object] = {
        "CUDA_HOME": str(home),
        "BuildExtension": build,
        "IS_HIP_EXTENSION": False,
    }
    extension.update(ROCM_HOME=None, HIP_HOME=None)
    version = {"cuda": cuda, "hip": None, "__version__": torch}
    top = {
        "__version__": torch,
        "version": SimpleNamespace(**version),
        "cuda.is_available.return_value": False,
    }
    top["utils.cpp_extension"] = MagicMock(**extension)
    given = {"torch": top, "torch.version": version, "torch.utils.cpp_extension": extension}
    sys.meta_path[:] = [_StandIns(given, "torch"), *sys.meta_path, _StandIns(given)]  # type: ignore[arg-type]


def main(project: str, out: str, *versions: str) -> None:
    import setuptools

    def setup(**given: Any) -> None:
        found = setuptools.Distribution({key: given[key] for key in _METADATA if key in given})
        found.parse_config_files()
        if versions and not found.metadata.version:
            sys.exit("its version comes from a setuptools plug-in")
        extensions = given.get("ext_modules") or ()
        facts = {
            "version": str(found.get_version()),
            "needs": list(map(str, found.install_requires or ())),
            "extras": {name: list(map(str, needs)) for name, needs in (found.extras_require or {}).items()},
            "build_needs": list(given.get("setup_requires", ())),
            "sources": [str(source) for extension in extensions for source in extension.sources],
        }
        Path(out).write_text(json.dumps(facts), "utf-8")
        sys.exit(0)

    setuptools.setup = setup
    os.chdir(project)
    if versions:
        stand_in(*versions, Path(out).with_name("cuda"))  # type: ignore[call-arg, arg-type]
    sys.path.insert(0, os.getcwd())
    sys.argv = ["setup.py", "egg_info"]
    runpy.run_path(os.path.abspath("setup.py"), run_name="__main__")
    sys.exit("setup.py never calls setuptools.setup()")
