"""Which packages a failure points at."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from envbuilder.diagnose import explain

_TRACEBACK = re.compile(r"Traceback \(most recent call last\)")
_FRAME = re.compile(r'File "[^"\n]*-packages/(\w+)')
_RAISED = re.compile(r"(?m)^(?:\[rank\d+\]: )?[\w.]*(?:Error|Exception)\b.*")
# No other version of a package cures these, when it is the user's own code that raises them.
_OWN_FAULT = re.compile(r"(?:Syntax|Indentation|Tab|Name|UnboundLocal|FileNotFound|Permission)Error")
# Nor these, wherever they are raised. A run that timed out would take as long at each try.
_OUTSIDE = re.compile(
    r"OutOfMemory|out of memory|ConnectionError|ConnectError|\[Errno 28\]|: timed out after \d|: SIGKILL"
)
_NO_MODULE = re.compile(r"No module named '(\w+)")


@dataclass(frozen=True)
class Suspects:
    raising: tuple[str, ...]  # whose code was running, innermost first
    named: tuple[str, ...]  # in the error's own words


def suspects(log: str, owners: Mapping[str, str]) -> Suspects | None:
    """`owners` gives the package of each top-level module, in lower case. None: no package is to blame."""
    if _OUTSIDE.search(log) or explain(log, suggest=False).blame == "host":
        return None
    # A later traceback most often only wraps or echoes the first.
    frames = [module for part in _TRACEBACK.split(log) for module in reversed(_FRAME.findall(part))]
    errors = " ".join(_RAISED.findall(log)[:5])
    absent = any(module.lower() not in owners for module in _NO_MODULE.findall(errors))
    if not frames and (absent or _OWN_FAULT.match(errors)):
        return None

    def packages(modules: list[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(owners[one.lower()] for one in modules if one.lower() in owners))

    return Suspects(packages(frames), packages(re.findall(r"\w+", errors)))
