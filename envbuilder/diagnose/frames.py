"""Whose code a traceback passes through, and which frame answers for its exception."""

import re
from itertools import pairwise

from envbuilder.diagnose.entries import Frame, LogEntry
from envbuilder.diagnose.modules import distribution, groups

IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")
# These packages import their parts on first use, and report a failure without its frames.
_LAZY_IMPORT = re.compile(r"RuntimeError: Failed to import (\w+)\.\S+ because of")
_RELAY = re.compile(
    r"_?(?:wrap(?!_model)|inner|decorat|new_f)\w*|\w*_wrapper|_call_impl|_get_module|__getattr(?:ibute)?__|getattr|__call__|_fn|_run_ddp_forward"
)
_CONTAINER = re.compile(
    r"/(?:(?:feature_extraction|tokenization)_utils(?:_base)?|generic|dataset_dict|formatting|frame)\.py$"
)
_SCRIPT = re.compile(r"main|script|cli|launch|run|train|tools")
# What is installed can change the keys and length of these, and of a member of any object but `self`.
_FROM_A_LIBRARY = re.compile(
    r"config\.|outputs?\b|past_key|cache|state_dict|(?<!\bself)\.(?!shape|argv)\w+\["
)
# Any other error can come from a library's compiled code, which has no frame, from what it returned, or from Python.
_SAME_IN_EVERY_RELEASE = (
    "UnboundLocalError",
    "KeyError",
    "IndexError",
    "ZeroDivisionError",
    "FileNotFoundError",
    "IndentationError",
    "TabError",
)


def packages_used(entries: list[LogEntry]) -> list[str]:
    """The well-known distributions that tracebacks pass through."""
    modules = (frame.package or "" for entry in entries for frame in entry.frames)
    return list(dict.fromkeys(filter(None, map(distribution, modules))))


def last_package(entry: LogEntry) -> str:
    """The last well-known one, other than torch and triton. Past a build from source, none would help."""
    for frame in reversed(callers(entry)):
        if frame.package in groups()["elsewhere"]:
            break
        if (name := distribution(frame.package or "")) and name not in ("torch", "triton"):
            return name
    return ""


def callers(entry: LogEntry) -> list[Frame]:
    """The frames that do something of their own: not the standard library's, a decorator's or a lazy import's."""
    return [
        f
        for f in entry.frames
        if f.package is None or (f.package != "python" and not _RELAY.fullmatch(f.function))
    ]


def last_source(entry: LogEntry) -> str:
    return "".join(frame.source for frame in callers(entry)[-1:])


def lazy_importer(entry: LogEntry) -> str | None:
    found = _LAZY_IMPORT.match(entry.text)
    return found[1] if found and distribution(found[1]) else None


def only_lazy(entry: LogEntry) -> str | None:
    """The package whose lazy import is all that a notebook shows of a traceback."""
    return entry.frames[0].package if [f.function for f in entry.frames] == ["_get_module"] else None


def only_the_program(entry: LogEntry, *, wrong_shape: bool) -> bool:
    """Whether no other release of a package could have changed the outcome."""
    same = entry.error in _SAME_IN_EVERY_RELEASE or (wrong_shape and entry.error == "RuntimeError")
    below = {frame.package for frame in library_frames(entry)}
    looked_up = entry.error in ("KeyError", "IndexError") and _FROM_A_LIBRARY.search(last_source(entry))
    # As a package is imported, it fills its tables from what is installed.
    importing = any(f.function == "<module>" and f.path.endswith("/__init__.py") for f in entry.frames[-1:])
    from_the_hub = any("transformers_modules/" in f.path for f in entry.frames[-1:])  # transformers calls it
    depends = looked_up or importing or from_the_hub
    return bool(entry.frames) and below <= {"torch", "python"} and same and not depends


def library_frames(entry: LogEntry) -> list[Frame]:
    """The frames below the user's last one."""
    own = [index for index, frame in enumerate(entry.frames) if frame.package is None]
    return entry.frames[own[-1] + 1 :] if own else entry.frames


def raiser(entry: LogEntry) -> Frame | None:
    """The last frame that is not the standard library's, or a library's container or wrapper."""

    def passes_on(frame: Frame) -> bool:
        missed = (
            entry.error in ("KeyError", "IndexError")
            and frame.function == "__getitem__"
            and _CONTAINER.search(frame.path)
        )
        wrapped = entry.error == "TypeError" and _RELAY.fullmatch(frame.function)
        return (
            frame.package == "python"
            or frame.function in ("__getattr__", "__getattribute__")
            or bool(frame.package and (missed or wrapped))
        )

    return next(
        (f for f in reversed(entry.frames) if not passes_on(f)), entry.frames[-1] if entry.frames else None
    )


def while_importing(entry: LogEntry) -> str | None:
    """The package whose module was being run by an import, with none of the user's code below."""
    below = library_frames(entry)
    above = entry.frames[len(entry.frames) - len(below) - 1 :] if len(below) < len(entry.frames) else below
    for caller, frame in pairwise(above):
        imported = re.search(r"\bimport\b", caller.source) or "importlib" in caller.path
        imported = imported or (not caller.source and frame.path.endswith("/__init__.py"))
        if imported and frame.function == "<module>" and frame.package not in (None, "python"):
            last = next(f for f in reversed(below) if f.package != "python" and f.function != "__getattr__")
            return last.package
    hidden = len(above) > len(below) and re.fullmatch(r"(?:from [\w.]+ )?import [^;]+", above[0].source)
    if hidden and (running := [f.package for f in below if f.package != "python"]):
        return running[-1]  # a notebook leaves out the frames in between
    last = entry.frames[-1]
    alone = len(entry.frames) == 1 and last.function == "<module>" and not _SCRIPT.search(last.path)
    alone = alone and "args." not in last.source
    return last.package if alone and "-packages/" in last.path else None
