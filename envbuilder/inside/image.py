"""One step of an image build: `python THIS_FOLDER image STEP`, with that step's plan beside the folder."""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import events, layout
from .install import INSIDE, alone

PREFIX = Path(layout.IMAGE_PREFIX)
HERE = INSIDE.parent
GIVEN = HERE / "given"  # what envbuilder already has: built wheels, and files that only its host can fetch
BUILT = Path("/run/built")


def split_plans() -> None:
    """Give each step a folder with the installer, and only what it needs of the rest."""
    plans = json.JSONDecoder().raw_decode((HERE / "plans.json").read_text("utf-8"))[0]  # a comment follows
    lock = (HERE.parent / layout.LOCK_NAME).read_text("utf-8-sig")
    for script in INSIDE.glob("*.py"):  # some are installed, so without the stamp
        script.write_text(
            script.read_text("utf-8-sig").partition("\n# Written by envbuilder")[0].rstrip() + "\n", "utf-8"
        )
    for name, plan in plans.items():
        folder = Path("/plan", name)
        shutil.copytree(INSIDE, folder / INSIDE.name)
        if "record" in plan:
            plan["record"]["lock"] = lock
        (folder / "plan.json").write_text(json.dumps(plan))
        for package in (*plan["conda"], *plan["wheels"], *plan["sources"]):
            if package["sha256"] not in lock:
                raise events.stop(f"the lock has another {package['name']}: run `envbuilder lock` here again")
        for package in (*plan["wheels"], *(plan["sources"] if name.startswith("compile-") else ())):
            if (given := GIVEN / package["name"]).is_dir():
                shutil.copytree(given, folder / GIVEN.name / package["name"], symlinks=True)
            elif package.get("url", "").startswith("file:"):
                raise events.stop(f"{package['name']} is a local file, which only `make --image` can bring")


def run_step(name: str, plan: dict[str, Any]) -> None:
    with alone(PREFIX, Path("/run/tools/site"), GIVEN, BUILT) as installer:
        if name.startswith("compile-"):  # it leaves wheels in BUILT, and nothing else of it is shipped
            BUILT.mkdir(exist_ok=True)
            installer.objects = Path("/run/objects")
            for folder in GIVEN.glob("*/built"):
                shutil.copytree(folder, BUILT / folder.parent.name)
            wanted = [package for package in plan["sources"] if not installer.is_built(package)]
            clones = any(p["source"] == "git" and not (GIVEN / p["name"]).exists() for p in wanted)
            if clones and not shutil.which("git") and shutil.which("apt-get"):
                apt = "apt-get -qq update && apt-get -qq install --no-install-recommends git ca-certificates"
                subprocess.run(["sh", "-c", apt], check=True)
            if wanted:
                installer.install(plan)
            return
        if plan.get("rdma") and not _has_rdma():
            replace(installer, prefix=Path(layout.IMAGE_RDMA)).install_conda({**plan, "conda": plan["rdma"]})
        installer.install(plan)


def _has_rdma() -> bool:
    """An OS image with a vendor's own libraries keeps them."""
    try:
        return bool(ctypes.CDLL("libibverbs.so.1"))
    except OSError:
        return False


def main(step: str) -> None:
    os.umask(0o022)
    split_plans() if step == "plan" else run_step(step, json.loads((HERE / "plan.json").read_bytes()))
