"""A project and the local folders that it names, installed in place (PEP 660). Their code is not locked."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from envbuilder.inside.activation import METADATA, activated
from envbuilder.inside.install import Failed, Installer, Task, uv_variables
from envbuilder.lock.model import Lock
from envbuilder.support.errors import BadInput, Refused
from envbuilder.support.files import read_toml

RECORD = f"{METADATA}/editables.json"
_BACKENDS = ("setuptools", "hatch", "flit", "poetry", "pdm", "scikit-build", "maturin", "meson-python")
_QUOTED = 12  # of a failed build's last lines
_DEFAULT_REQUIRES = ["setuptools>=64"]  # the first that can install in place


def _pyproject(folder: Path) -> dict[str, Any]:
    return read_toml(folder / "pyproject.toml") if (folder / "pyproject.toml").is_file() else {}


def _packaging(folder: Path) -> str:
    """A digest of what says how it is installed: its scripts and packages, but not a linter's settings."""
    document = _pyproject(folder)
    tables = [
        document.get("project"),
        document.get("build-system"),
        *map(document.get("tool", {}).get, _BACKENDS),
    ]
    files = [path.read_bytes() for name in ("setup.py", "setup.cfg") if (path := folder / name).is_file()]
    return hashlib.sha256(b"\0".join([json.dumps(tables, default=str).encode(), *files])).hexdigest()


def state(lock: Lock) -> dict[str, list[str]]:
    return {local.name: [local.path, _packaging(Path(local.path))] for local in lock.extras.editables}


def problems(prefix: Path, lock: Lock) -> list[str]:
    """Why the prefix's local packages must be installed again."""
    try:
        had = json.loads((prefix / RECORD).read_bytes())
    except (OSError, ValueError):
        had = {}
    wanted = state(lock)
    changed = (name for name in sorted({*had, *wanted}) if had.get(name) != wanted.get(name))
    return [f"the packaging of the local package {name} has changed" for name in changed]


def _lacking(folder: Path, lock: Lock) -> tuple[list[str], bool]:
    """What its build needs and the environment lacks, and whether that build may need the environment's torch."""
    versions = {package.name: package.version for package in lock.packages}
    texts = _pyproject(folder).get("build-system", {}).get("requires")
    try:
        needs = [Requirement(text) for text in (_DEFAULT_REQUIRES if texts is None else texts)]
    except InvalidRequirement:
        return texts, False  # uv will say what is wrong with it
    if any(need.name == "setuptools" for need in needs):
        needs += map(Requirement, _DEFAULT_REQUIRES)

    def has(need: Requirement) -> bool:
        version = versions.get(canonicalize_name(need.name))
        return version is not None and (
            need.name == "torch" or need.specifier.contains(version, prereleases=True)
        )

    missing = [str(need) for need in needs if not has(need) and (not need.marker or need.marker.evaluate())]
    if texts is None or any(need.name == "torch" for need in needs):
        return missing, True
    # Any backend but setuptools may ask for more once it runs, and only an isolated build gives it that.
    return missing or [str(need) for need in needs if need.name not in ("setuptools", "wheel")], False


def import_roots(lock: Lock) -> list[Path]:
    """For an image, which holds no local code: the folders that make it importable once it is mounted."""
    folders = (Path(local.path) for local in lock.extras.editables)
    return [
        path / "src" if (path / "src").is_dir() and not (path / "src/__init__.py").exists() else path
        for path in folders
    ]


def require_present(lock: Lock) -> None:
    for local in lock.extras.editables:
        if not any(Path(local.path, name).is_file() for name in ("pyproject.toml", "setup.py", "setup.cfg")):
            raise BadInput(
                f"The lock installs {local.name} from {local.path}, and there is no package there.",
                hint="A project's lock belongs in its project. Run `envbuilder make .` there.",
            )


def install(installer: Installer, lock: Lock) -> None:
    if not problems(installer.prefix, lock):
        return
    wanted = state(lock)
    for local in lock.extras.editables:
        try:
            with installer.step(f"Install {local.name}, editable"):
                _install(installer, local.name, Path(local.path), lock)
        except Refused as error:
            log = error.log.read_text("utf-8", "replace") if error.log else error.message
            said = [
                line.strip() for line in log.splitlines() if line.strip() and not line.startswith("hint:")
            ]
            raise Refused(
                "\n  ".join([f"{local.name} cannot be installed from {local.path}:", *said[-_QUOTED:]]),
                hint=f"{error.hint or ''} To install only what it needs, add --without {local.name}.".strip(),
                log=error.log,
            ) from None
    (installer.prefix / RECORD).write_text(json.dumps(wanted))


def _install(installer: Installer, name: str, folder: Path, lock: Lock) -> None:
    """With the environment's own build tools where they will do, which is quick and needs no network."""
    scratch = installer.work / f"editable-{name}"
    scratch.mkdir(exist_ok=True)
    (scratch / "setup.cfg").write_text(f"[egg_info]\negg_base = {scratch}\n")  # or it goes into the project
    variables = {
        **activated(installer.prefix, installer.environ),
        **uv_variables(installer.caches["wheels"], installer.environ.get("ENVBUILDER_PYPI_INDEX")),
        "UV_NO_CONFIG": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONPATH": str(scratch / "tools"),
        "TMPDIR": str(installer.work),
        "DIST_EXTRA_CONFIG": str(scratch / "setup.cfg"),
    }
    task = Task(f"installing {name}", f"build-{name}", {"name": name, "version": f"in {folder}"})

    def pip_install(*arguments: str | Path, try_offline: bool) -> None:
        command: list[str | Path] = [
            installer.uv,
            "pip",
            "install",
            "--python",
            installer.python,
            "--link-mode=copy",
            "--no-sources",
        ]
        if try_offline:
            with contextlib.suppress(Failed):
                return installer.run(task, [*command, *arguments, "--offline"], variables)
        return installer.run(task, [*command, *arguments], variables)

    missing, needs_torch = _lacking(folder, lock)
    if missing and not needs_torch:
        return pip_install("--no-deps", "--editable", folder, try_offline=True)
    if missing:
        pip_install("--target", scratch / "tools", *missing, try_offline=True)
    return pip_install(
        "--no-deps", "--no-build-isolation", "--no-cache", "--editable", folder, try_offline=False
    )
