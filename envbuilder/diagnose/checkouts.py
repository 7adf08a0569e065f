"""Take a package with no known history from the day when the program's file last changed, as its git clone tells."""

import re
import shlex
from pathlib import PurePosixPath

from envbuilder.diagnose import frames, history, modules
from envbuilder.diagnose.entries import LogEntry
from envbuilder.diagnose.pip_line import Environment, Line

_WITHOUT_PIP_26 = ("2.7", "3.5", "3.6", "3.7", "3.8")
_A_FILE = re.compile(r"(?!.*(?:ipykernel|ipython-input|transformers_modules))(?:\w:)?[\w./ +-]{1,300}\.py")


def _can_move_alone(module: str) -> bool:
    """Not one that is built for a torch or may be a stranger, nor one whose known releases explain nothing."""
    elsewhere = module in (*modules.groups()["elsewhere"], *modules.groups()["own"])
    return module.isidentifier() and not (
        elsewhere or modules.binary(module) or module in history.libraries()
    )


def of_its_time(entry: LogEntry, module: str, environment: Environment) -> Line | None:
    """The line changes nothing without a clone, or where the package did not come from an index under that name."""
    asker = next(reversed(frames.callers(entry)), None)
    installed = f"-packages/{module}/" in entry.text.replace("\\", "/") or modules.distribution(module)
    if not asker or asker.package or not _A_FILE.fullmatch(asker.path):
        return None
    if not installed or not _can_move_alone(module):
        return None
    file, package = PurePosixPath(asker.path), modules.distribution(module) or module
    note = (
        f"Install the package that provides {module} in the release that the project pins."
        f" If it pins none, take the newest release of the day when {file.name} last changed"
    )
    if environment.windows or environment.python in _WITHOUT_PIP_26:
        how = "uv pip install --reinstall --no-deps --exclude-newer DAY PACKAGE"
        return Line(note=f"{note}, which `git log -1` shows for that file: `{how}`.")
    day = shlex.join(["git", "-C", str(file.parent), "log", "-1", "--format=%cI", "--", file.name])
    name = re.sub("[-_]", "[-_.]", package)
    return Line(
        f'pip install --force-reinstall --no-deps --uploaded-prior-to "$({day})"'
        f" $(pip freeze | grep -iE '^{name}==' | cut -d= -f1)",
        f"{note}. The line asks the project's git clone for that day, and needs pip 26. Run `pip check` after it.",
    )
