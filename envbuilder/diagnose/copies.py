"""Signs that a run took its code from two places."""

import re
from itertools import pairwise

from envbuilder.diagnose.entries import Frame, LogEntry

_ORIGIN = re.compile(r"cannot import name '\w+' from '(\w+)[\w.]*' \((/[^()]{1,500}\.py)\)")
_SITE = re.compile(r"(/.*)/lib/python[\d.]+/site-packages/")
_PARTS = {"src", "examples", "scripts", "recipes", "tests", "tools"}  # of one project, and no copies of it
_WORKER = re.compile(r"of binary: (/usr/bin/python[\d.]*)")


def _split(first: str, second: str) -> tuple[str, str] | None:
    """Two roots that each hold the same folder of the same package, as /a/llava/train and /b/llava/train do."""
    one, other = first.split("/")[:-1], second.split("/")[:-1]
    same = next((n for n, (a, b) in enumerate(zip(one[::-1], other[::-1], strict=False)) if a != b), 0)
    if same < 2 or _PARTS & {one[-same - 1], other[-same - 1]}:
        return None
    return "/".join(one[:-same]), "/".join(other[:-same])


def two_clones(entry: LogEntry) -> tuple[str, str] | None:
    """The folder of the script, and the other copy of its project that Python has imported."""
    own = [frame for frame in entry.frames if frame.package is None and frame.path[:1] == "/"]
    if not own or own[0].function != "<module>":
        return None
    if (found := _ORIGIN.search(entry.text)) and Frame(found[2], None, "").package is None:
        name = "[-_]?".join(found[1].replace("_", ""))
        clones = [re.match(rf"(?i).*?/{name}(?:[-_][^/]*)?(?=/)", path) for path in (own[-1].path, found[2])]
        if clones[0] and clones[1] and not f"{clones[1][0]}/".startswith(f"{clones[0][0]}/"):
            return clones[0][0], clones[1][0]
    return next(filter(None, (_split(a.path, b.path) for a, b in pairwise(own[:2]))), None)


def note(entry: LogEntry, log: str) -> str:
    """What no pip line mends, where packages come from outside the environment."""
    homes = {found[1] for frame in entry.frames if (found := _SITE.match(frame.path))}
    if any(home.endswith("/.local") for home in homes) and any(
        not re.search(r"\.local$|^/usr", home) for home in homes
    ):
        return "Packages in ~/.local hide some of the environment's. First try PYTHONNOUSERSITE=1."
    if (worker := _WORKER.search(log)) and "/.local/bin/" in log:
        return (
            f"The launcher in ~/.local/bin ran {worker[1]}. If you meant an environment's Python, launch with its"
            " `python -m torch.distributed.run`, and install nothing."
        )
    return ""
