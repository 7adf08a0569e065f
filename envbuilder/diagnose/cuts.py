"""Judge a traceback that a paste has cut before its exception, by where it had got to."""

import re

from envbuilder.diagnose import frames
from envbuilder.diagnose.entries import LogEntry
from envbuilder.diagnose.signatures import Hit, signatures

_PARSERS = re.compile(r"/(?:hf_argparser|argparse)\.py$")


def _kind(entry: LogEntry, importing: str | None) -> str:
    below = frames.library_frames(entry)
    if any(frame.path.endswith("/file_baton.py") for frame in below):
        return "stale-extension-lock"
    if any(frame.function == "jit_load" and frame.package == "deepspeed" for frame in below):
        return "op-not-built"
    if any(frame.function == "_jit_compile" and frame.package == "torch" for frame in below):
        return "extension-never-built"
    if importing and importing.startswith("unsloth"):
        return "unsloth-clash"
    if importing:
        return "cut-import"
    return "bad-arguments" if any(_PARSERS.search(frame.path) for frame in below[-2:]) else "cut-traceback"


def judge(entry: LogEntry) -> Hit:
    importing = frames.while_importing(entry) if len(entry.frames) > 1 else None
    values = {"package": importing or "", "error": "An exception"}
    return Hit(signatures()[_kind(entry, importing)], 0, 0, values)
