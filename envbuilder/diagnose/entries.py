"""Group a log's lines into entries: exceptions with their frames, and single lines."""

import builtins
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from envbuilder.diagnose.lines import RECORD, Line
from envbuilder.diagnose.modules import is_package

_PATH = r"(?P<path>(?:\w:)?[\w./\\~+-]{1,500}\.py|<ipython-input[\w-]{1,40}>)"
_FRAMES = [
    re.compile(  # a web page drops "<module>" as if it were markup
        r'(?:File "|^(?=[\w./~:\\-]{1,500}\.py"))(?P<path>[^"]{0,500})", line (?P<line>\d+)'
        r"(?:,? in\b(?: (?!import |from )(?P<function><module>|[\w<>.]+(?![\w<>.(])))?)?"
    ),
    re.compile(r"File (?P<path>[^\s:]{1,500}):(?P<line>\d+)(?:, in (?P<function>[\w.<>]+))?"),  # IPython
    re.compile(r"(?P<path>Cell In ?\[\d+\]), line (?P<line>\d+)(?:, in (?P<function>\w+))?"),
    re.compile(rf"(?:│ |^){_PATH}:(?P<line>\d+) +in +(?P<function>[\w<>]+)"),  # rich
    re.compile(rf"(?<!\S){_PATH}:(?P<line>\d+): in (?P<function>[\w<>]+)"),  # pytest
    re.compile(rf"(?<!\S){_PATH}(?P<line>) in (?P<function><module>|<cell line|\w*(?=\())"),  # older IPython
]
_CLASS = (
    r"(?:\w{1,60}\.){0,9}(?:_?[A-Z]\w{0,80}(?:Error|Exception|Exit|Interrupt|Iteration)|Exception(?:Group)?"
    r"|ArrowInvalid)"
)
_NOT_RAISED = r"(?<![\w.\"'(`])(?<!except )(?<!raise )(?<!import )(?<!Caught )"
_HEADER = re.compile(
    rf"{_NOT_RAISED}(?P<name>{_CLASS}(?=:|\s*$|\s(?!as |from ))"
    r"|(?<!\S)(?:[a-z_]\w{0,60}\.){1,9}(?:[A-Z]\w{0,80}|\w{0,9}error|timeout)(?=: |:$))"
)
_OTHER_HEADER = re.compile(r"(?<!\S)(?<!raise )(?P<name>(?:\w{1,60}\.){0,9}[A-Z]\w{0,80})(?=: |:$|$)")
_BARE_HEADER = re.compile(rf"{_NOT_RAISED}(?P<name>{_CLASS})(?=:)")
# Where line ends were deleted, not made spaces, only a class that is known by name can be told from the source.
_BUILT_IN = "|".join(name for name in dir(builtins) if name.endswith(("Error", "Exception")))
_GLUED_HEADER = re.compile(rf"(?P<name>{_BUILT_IN})(?=: )")
_LISTING = re.compile(r"-*>? *\d+ |[│╭╰]|\(\.\.\.\)|[~^\s]+$")
_POINTED_AT = re.compile(r"(?:-> *|❱ *)\d+ [ │]*([^│]{1,200}?)(?=\s+\d+ |\s*│|$)")
_RECORD = re.compile(rf"{RECORD}|Segmentation fault|Killed$|.{{0,40}}\b(?:INFO|WARNING|ERROR)\b")
_WARNING = re.compile(r"\bWARN(?:ING)?\b|Warning\b|\bwarning[:\]]|\[W\d{0,4} |\bW\d{4} |\bW \w+/|NCCL INFO")
_ASIDES = re.compile(r"Exception ignored|Error in atexit|--- Logging error|Error processing line \d")
_LIBRARY = re.compile(
    r".*(?:site|dist)-packages/(?:[^/]+\.egg/)?(\w+)|.*/(?:DeepSpeed|src|pytorch|python)/"
    r"(deepspeed|transformers|accelerate|diffusers|peft|trl|torch|triton)/|.*/(envbuilder)/"
    r"|(?:src/)?(\w+)/[\w/]+\.(?:pyx|pxi)$"  # Cython gives a path from the package's top
    r"|.*/(unsloth)_compiled_cache/|.*/(transformers)/(?:models/\w+/\w+|modeling_utils)\.py"
    r"|.*/(deepspeed)(?:-\d[\w.]*|_[0-9a-f]{32})/"  # its source, while it is being built
    r"|(?:\.\.\.|…)[^/]*/(?:[^/]+/)*?(torch|triton|xformers|deepspeed|transformers|accelerate|peft|trl|bitsandbytes)/(?!examples)"
)
_STANDARD = re.compile(
    r"<frozen |<pip-|.*/[lL]ib(?:64)?/python[\d.]+t?/|.*/Lib/\w|.*/Python\d+/lib/\w"
    rf"|\w:/.*/lib/(?:{'|'.join(sys.stdlib_module_names)})[/.]"  # conda's, on Windows
)
# A program that catches a failed import, or Python itself under -m, prints the message with no class.
_BARE_IMPORT = re.compile(
    r"(?:^|(?:python[\d.]*|(?i:error|fail|exception)[^:]{0,80}): '?|Error\(\")"
    r"(?=No module named ['\w]|cannot import name ')"
)
# A message that was pasted, or printed, without its class.
_CLASSLESS = {
    "TypeError": r"[\w.]+\(\)(?: got an unexpected keyword| takes \d| missing \d+ required|: incompatible function)",
    "AttributeError": r"(?:'\w+' object|(?:module )?'[\w.]+'|type object '\w+') has no attribute '",
    "NameError": r"name '\w+' is not defined",
    "ValueError": r"Some specified arguments are not used",
}
_BY_ITS_WORDS = re.compile("|".join(f"(?P<{name}>{words})" for name, words in _CLASSLESS.items()))
_CAUGHT = re.compile(
    r"(?i)(?:error|exception)[^:]{0,80}: '?(?=module |'\w+' object|[\w.]+\(\) )|(?<=^TypeError)\(\""
)
_LAST_WORDS = re.compile(r"(?:raise (?:\w+\.)*(?P<name>[A-Z]\w+)\(f?[\"']?|assert )(?P<message>.*)")
_CUT_QUOTE = re.compile(r" (?:from|named|attribute|argument) '[\w.]+$")
_CUT_MODULE = re.compile(r"(ImportError: cannot import name '\w+' from) ?'?([\w.]*)$")
_NO_MODULE = "ModuleNotFoundError: No module named '"
_ONE_LINE = {"KeyError", "IndexError", "NameError", "ZeroDivisionError", "TypeError", "UnboundLocalError"}
_MESSAGE_LINES = 24
_FRAGMENT = 5  # entries. In a longer log, a message with no class was more likely caught, unless it is first.
_AFTER_A_CUT = 3  # lines: the source, its carets, and the start of the next
_PATIENCE = 40  # the lines of other output that may come between a frame and its exception


@dataclass
class Frame:
    path: str
    line: str | None
    function: str
    source: str = ""
    generated: bool = False  # code from a string, such as a dataclass's __init__: its caller answers for it

    @cached_property
    def package(self) -> str | None:
        """Whose file this is: a package's, `python`'s, or None for the user's own."""
        if found := _LIBRARY.match(self.path):
            return next(filter(None, found.groups()))
        return "python" if self.generated or _STANDARD.match(self.path) else None

    @property
    def raises(self) -> bool:
        return bool(re.search(r"(?<!\S)(?:raise|assert)\b", self.source))

    def __str__(self) -> str:
        parts = (self.path, self.line and f"line {self.line}", self.function and f"in {self.function}")
        return ", ".join(filter(None, parts))


@dataclass(eq=False)
class LogEntry:
    lines: list[str]
    rank: int | None
    error: str | None = None  # an exception's class, without its module
    frames: list[Frame] = field(default_factory=list)
    warning: bool = False
    failed_import: bool = False  # it has an ImportError's words, and no class
    cut: bool = False  # the log ends in its frames
    aside: Literal["ignored", "thread"] | None = None  # an exception that cannot have ended the process
    follows: "LogEntry | None" = None  # the exception that was being handled
    explicit: bool = False  # raised `from` that one

    @cached_property
    def text(self) -> str:
        """Its words, as signatures see them."""
        text = " ".join(" ".join(self.lines).split())
        origin = self.frames and re.match(r"from ([\w.]+) import", self.frames[-1].source)
        if origin and (short := re.fullmatch(r"ImportError: cannot import name '(\w+)(')?", self.lines[0])):
            # It was cut, or is from before Python 3.7.
            names = re.findall(rf"\b{short[1]}\w*", self.frames[-1].source.partition(" import ")[2])
            whole = short[1] if short[2] or short[1] in names or len(names) != 1 else names[0]
            return f"ImportError: cannot import name '{whole}' from '{origin[1]}'"
        if (
            origin
            and self.error == "ImportError"
            and (cut := _CUT_MODULE.match(text))
            and origin[1].startswith(cut[2])
        ):
            return f"{cut[1]} '{origin[1]}'"
        needed = self.frames and re.match(r"(?:from|import) (\w+)(?:(\.)|$| )", self.frames[-1].source)
        needed = needed if needed and not (needed[2] and is_package(needed[1])) else None  # or only a part
        if needed and self.error == "ModuleNotFoundError" and _NO_MODULE.startswith(text):
            return f"{_NO_MODULE}{needed[1]}'"
        return f"{text}'" if self.error and _CUT_QUOTE.search(text[-200:]) else text


class _Stream:
    """The lines of one rank."""

    def __init__(self, entries: list[LogEntry]) -> None:
        self._entries = entries
        self._frames: list[Frame] = []
        self._since_frame = 0
        self._listing = False  # frames are followed by numbered source lines, not by one
        self._open: LogEntry | None = None  # the exception whose message may go on
        self._raised: LogEntry | None = None
        self._link: str | None = None
        self._aside: Literal["ignored", "thread"] | None = None
        self._crash: LogEntry | None = None  # the fault handler's report, until its first frame
        self._crashed_thread = False

    def feed(self, line: Line) -> None:
        text = line.text
        if "Traceback (most recent" in text:
            self._frames, self._open = [], None
            text = text.partition("call last)")[2].lstrip(":─╮ ")
        elif text.startswith(("During handling of the above", "The above exception was")):
            self._link, self._open = text, None
            return
        elif _ASIDES.match(text) or text.startswith("Exception in thread"):
            self._aside, self._open = "ignored" if _ASIDES.match(text) else "thread", None
            return
        if (rest := self._take_frames(text)) and not (self._frames and self._in_traceback(rest, line)):
            self._other(rest, line)

    def _take_frames(self, text: str) -> str:
        """Record the frames in a text, and return what follows the last."""
        if " in " not in text and "File " not in text and "Cell In" not in text:
            return text
        for pattern in _FRAMES:
            end = 0
            for found in pattern.finditer(text):
                if self._listing and end:  # the listing of the frame before, in a flattened log
                    self._point(text[end : found.start()])
                function = (found["function"] or "<module>").rpartition("<locals>.")[2]
                frame = Frame(re.sub(r"\\+", "/", found["path"]), found["line"], function)
                inner = bool(self._frames) or frame.function != "<module>"  # not `python -c`
                frame.generated = frame.path.startswith(("<string>", "<eval_with_key>")) and inner
                end = found.end()
                if pattern is not _FRAMES[0] or not found["function"] or ", in" in found[0]:
                    self._frames.append(frame)
                    self._since_frame, self._listing, self._open = 0, pattern is not _FRAMES[0], None
                elif self._crash and self._crashed_thread:  # the fault handler writes no comma
                    self._crash.frames, self._crash = [frame], None
            if end:
                return text[end:].strip()
        return text

    def _point(self, listing: str) -> None:
        if found := _POINTED_AT.search(listing):
            self._frames[-1].source = found[1]

    def _header(self, text: str, flattened: bool) -> re.Match[str] | None:
        glued = _GLUED_HEADER.search(text) if flattened and not self._listing else None
        glued = glued or (
            _GLUED_HEADER.search(text) if "import (" in text[:200] and not self._listing else None
        )
        if glued and text.count('"', 0, glued.start()) % 2:
            glued = None
        for found in _HEADER.finditer(text):
            # Classes end in other built-in names, as OutOfMemoryError does, but none ends in this one.
            if glued and glued.end() - (glued["name"] == "ModuleNotFoundError") < found.end():
                break
            worded = text[found.end() : found.end() + 1] == ":"
            listed = self._listing and found.start() and not re.fullmatch(_CLASS, found["name"])
            listed = listed or (
                not worded and text[: found.start()].endswith(", ")
            )  # one of an import's names
            if not listed and (worded or text.count('"', 0, found.start()) % 2 == 0):
                return found
        if glued:
            return glued
        # A class with any name at all, if the frame is seen to raise it.
        source = self._frames[-1].source or text[:300]
        if raised := re.search(r"\braise (?:\w+\.)*([A-Z]\w*)", source):
            return next((x for x in _OTHER_HEADER.finditer(text) if x["name"].endswith(raised[1])), None)
        return _OTHER_HEADER.fullmatch(text) if self._since_frame > 1 and "." in text else None

    def _in_traceback(self, text: str, line: Line) -> bool:
        """Take a line that follows a frame, unless it is other output that came in between."""
        self._since_frame += 1
        header = None if _RECORD.match(text) and _WARNING.search(text) else self._header(text, line.flattened)
        frame, code = self._frames[-1], text[: header.start()].strip() if header else text
        if self._listing:
            taken = self._since_frame == 1 or bool(_LISTING.match(text))
            self._since_frame = 1 if taken else self._since_frame
            self._point(code)
        elif taken := self._since_frame == 1 and not re.match(RECORD, text):
            frame.source = code[:300].rstrip("^~ ")
        if header:
            self._raise(header, line)
        elif self._since_frame > _PATIENCE:
            self._frames = []
        return bool(header or taken or not text.strip("^~ "))

    def _raise(self, header: re.Match[str], line: Line) -> None:
        name, rest = header["name"], header.string[header.end() :]
        worded = rest.startswith(":")
        error = name.rpartition(".")[2].replace("ModuleAttributeError", "AttributeError")
        entry = LogEntry([name + rest if worded else name], line.rank, error, self._frames)
        at_exit = bool(self._frames) and self._frames[0].function.endswith(("__del__", "_autotune_table"))
        entry.aside = "ignored" if at_exit else self._aside
        if self._link and self._raised:
            entry.follows, entry.explicit = self._raised, "direct cause" in self._link
            entry.aside = entry.aside or self._raised.aside
        self._entries.append(entry)
        self._frames, self._link, self._aside, self._raised = [], None, None, entry
        # Unless a terminal has wrapped it, or it announces a list, as pybind11's do.
        whole = entry.error in _ONE_LINE and not rest.endswith(
            ("keyword argument", "supported:", "arguments:")
        )
        self._open = entry if worded and not whole else None
        if not worded and rest.strip():
            self._other(rest.strip(), line)

    def close(self, rank: int | None) -> None:
        """A paste that ends at a `raise` or an `assert` still shows its exception."""
        if self._frames and (found := _LAST_WORDS.match(self._frames[-1].source)):
            name = found["name"] or "AssertionError"
            self._entries.append(LogEntry([f"{name}: {found['message']}"], rank, name, self._frames))

    def cut(self, rank: int | None) -> None:
        """Record a traceback that the log ends in."""
        if self._frames and self._since_frame <= _AFTER_A_CUT and not self._aside:
            self._entries.append(LogEntry([str(self._frames[-1])], rank, frames=self._frames, cut=True))

    def _end_warning(self, rank: int | None) -> None:
        """Python prints the call after a warning's text. Only the first line of that text says that it is one."""
        last = [entry for entry in self._entries[-_MESSAGE_LINES:] if entry.rank == rank]
        ends = [
            n
            for n, entry in enumerate(last)
            if entry.error or entry.warning or "warnings.warn(" in entry.text
        ]
        if ends and last[ends[-1]].warning and "Warning:" in last[ends[-1]].text:
            for entry in last[ends[-1] :]:
                entry.warning, entry.failed_import = True, False

    def _other(self, text: str, line: Line) -> None:
        if self._open and len(self._open.lines) < _MESSAGE_LINES and not _RECORD.match(text):
            self._open.lines.append(text)
            return
        self._open = None
        if text.startswith("warnings.warn("):
            self._end_warning(line.rank)
        warning = _WARNING.search(text, 0, 400)
        header = None if self._frames else _BARE_HEADER.search(text)
        if header and (not warning or warning.start() > header.start() or line.flattened):
            if before := text[: header.start()].strip():
                self._entries.append(LogEntry([before], line.rank, warning=bool(_WARNING.search(before))))
            self._raise(header, line)
            return
        entry = LogEntry([text], line.rank, warning=bool(warning))
        entry.warning &= "command error: " not in text  # mmengine's last words
        entry.failed_import = not entry.warning and " name" in text and bool(_BARE_IMPORT.search(text))
        self._entries.append(entry)
        if text.startswith("Fatal Python error"):
            self._crash, self._crashed_thread = entry, False
        self._crashed_thread |= "Current thread" in text


def _with_its_class(entry: LogEntry) -> LogEntry:
    caught = (
        None if entry.warning or "ignor" in entry.text[:40].lower() else _CAUGHT.search(entry.text, 0, 300)
    )
    words = entry.text[caught.end() :] if caught else entry.text
    found = _BY_ITS_WORDS.match(entry.text) or _BY_ITS_WORDS.match(words)
    return LogEntry([f"{found.lastgroup}: {found.string}"], entry.rank, found.lastgroup) if found else entry


def parse(lines: Iterable[Line]) -> list[LogEntry]:
    """Entries in the log's order. Each rank is read on its own, so ranks may interleave."""
    entries: list[LogEntry] = []
    streams: defaultdict[int | None, _Stream] = defaultdict(lambda: _Stream(entries))
    last = None
    for last in lines:
        streams[last.rank].feed(last)
    if not any(entry.frames for entry in entries):
        for rank, stream in streams.items():
            stream.close(rank)
    if any(entry.error for entry in entries):
        return entries
    whole = len(entries) <= _FRAGMENT
    if last:
        streams[last.rank].cut(last.rank)
    return [
        _with_its_class(entry)
        if whole or "command error: " in entry.text or (not n and _BY_ITS_WORDS.match(entry.text))
        else entry
        for n, entry in enumerate(entries)
    ]
