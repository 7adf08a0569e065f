"""Undo what terminals, launchers and paste sites do to a log's lines."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from envbuilder.diagnose.modules import is_package

_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|\u241b)\[[0-?]{0,40}[ -/]?[@-~]|\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)"
    r"|\[\d\d?(?:;\d{1,3}){0,5}m(?![s\]])"  # a colour code whose ESC was lost in pasting
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2066-\u2069\ufeff]"
)
_WRAPPED_IN_BOX = re.compile(r"(?<=[^\s│]) │\s│ (?=[^\s│])")  # rich breaks long paths at its box's edge
_WRAPPED_FRAME = re.compile(
    r'\n(?<=\.py",\n) {0,2}(?=line \d)'
)  # by a terminal, between its file and its line
_LEADING_NUMBER = re.compile(r"\d{1,7}")
_AFTER_NUMBER = re.compile(r"(?:[.:)]|\s*[|│](?=\s|$))?")
_INLINE_NUMBER = re.compile(r"(?<!\S)(\d{1,6})(?:[.:|]| \|)?(?!\S)")
_LINE_OPENING = re.compile(r'\s*(?:Traceback|File "|\[)')
_RANK = re.compile(r"\[(?:rank|default|trainer|\d{1,5},) ?(\d{1,5})\](?:<std(?:err|out)>)?:")
_TASK = re.compile(r"(\d{1,5}):(?:\s|$)")  # srun --label
_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d"
_STAMP = re.compile(
    rf"(?:\[?(?:{_TIME}|\d\d:\d\d:\d\d)[.,\d]{{0,10}}(?:Z|[+-]\d\d:?\d\d)?\]?:?\s*|\([^()]{{0,60}}pid=[^()]{{1,40}}\)\s*"
    r"|#\d{1,3} \d+\.\d+\s*){1,9}"  # Ray's and BuildKit's
)
# What only ever begins a log record, and so ends the message of an exception before it.
RECORD = (
    r"\[(?:WARNING|INFO|ERROR)[]|]|(?:ERROR|WARNING|INFO):[a-z_]|\[?[WEIF]\d{4} \d\d:|\[[WE]\d{0,4} "
    r"|\d\d/\d\d/\d{4} \d\d:|\d{1,3}%\||\{'loss'|FAILED: |ninja: |nvcc (?:fatal|error) |terminate called|wandb: "
    r"|Fatal Python error|NOTE: If your import|Exception ignored|Exception in thread|Error in atexit|--- Logging error"
    r"|[\w./+-]{1,300}(?:\.py:\d+: \w+Warning|\.cu:\d+: |:\d+:\d+ \[\d+\] |/ld: "
    r"|(?:[:(]\d+\)?){0,2}(?<!Error)(?<!nvrtc): (?:fatal )?error ?:)"
)
_STARTS = re.compile(
    r'Original Traceback \(|(?<!Original )Traceback \(most recent|File "[^"]{0,500}", line \d|Cell In ?\['
    r"|During handling of the above|The above exception was|Segmentation fault \(core"
    rf"|\[{_TIME}|(?<![^\s])(?:{_TIME}|File [~/]|{RECORD})"
)
# Where line ends were deleted, these openings of a line stick to the word before them.
_GLUED = re.compile(
    r"(?<=\w)(?:(?:WARNING|ERROR):torch\.|Exception ignored in|collect2: error|/usr/bin/ld: |ninja: build stopped"
    r"|s(?:run|lurmstepd): error)"
)
# A quotation's marks, bold type around an error or a path, and the escapes of an editor.
_MARKDOWN = re.compile(
    r"(?m)^(?:> )+|\*\*(\w+Error: [^*\n]{1,500}|[\w\\/.]{1,200}\.py)\*\*|(?<=[ (])\\([_*])"
)
_TYPOGRAPHIC = re.compile(
    r"(?:\w(?:Error|Exception): |File \u201c|\bname \u2018).{0,500}"
)  # as a forum sets quotation marks
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
# Hydra names the class apart from the error of its constructor.
_BY_HYDRA = re.compile(
    r"(?:\w{1,40}Error: )?Error (?:in call to target|instantiating) '(\w+)[\w.]{0,200}\.(\w+)' ?:\s{1,9}"
    r"(?:TypeError\([\"'])?(?:\w{1,80}\.)?__init__\(\) "
)
_BOLD_INIT = re.compile(r"(TypeError: (?:\w{1,80}\.)?)init\(")  # Markdown ate its underscores
# Ranks that fail at once write each piece of the exception in turn.
_IN_UNISON = re.compile(r"\b(\w{1,40}?Error)\1+(?:: ){2,}(.{0,600})")
_REPEATED = re.compile(r"(.{10,300}?)\1+")
_FLATTENED = 500


@dataclass(frozen=True)
class Line:
    text: str
    rank: int | None
    flattened: bool  # cut from a line that held several, so it may still run on into the next


def _numbered_runs(lines: list[str]) -> list[list[tuple[int, str]]]:
    """Runs of lines that begin with consecutive numbers, as indices and those numbers."""
    runs: list[list[tuple[int, str]]] = []
    before = -1  # the last line that was not blank
    for index, line in enumerate(lines):
        if not line:
            continue
        last, number = runs[-1][-1] if runs else (None, "")
        # Some tools count the blank lines that they leave unnumbered.
        following = [str(int(number) + step) for step in (1, index - before)] if last == before else []
        if expected := next(filter(line.startswith, following), None):
            runs[-1].append((index, expected))
        elif found := _LEADING_NUMBER.match(line):
            runs.append([(index, found[0])])
        before = index
    return [run for run in runs if len(run) >= 3]


def _without_numbers(lines: list[str]) -> list[str]:
    runs = _numbered_runs(lines)
    numbers = [number for run in runs for _, number in run]
    spanned = sum(map(bool, lines[runs[0][0][0] : runs[-1][-1][0]])) if runs else 0
    # Ranks that take turns count upwards too, but repeat. A notebook's listings have gaps between them.
    if len(set(numbers)) == len(numbers) >= 0.8 * spanned:
        for run in runs:
            for index, number in run:
                lines[index] = _AFTER_NUMBER.sub("", lines[index][len(number) :], count=1).strip()
    return lines


def _break_at_numbers(text: str) -> str:
    """Restore the lines of a log that was numbered first and flattened afterwards."""
    chain: list[re.Match[str]] = []
    for found in _INLINE_NUMBER.finditer(text):
        if found[1] == "1" and len(chain) < 3:
            chain = [found]
        elif int(found[1]) == len(chain) + 1:
            chain.append(found)
    inline = [found for found in chain if text[found.start() - 1 : found.start()] == " "]
    if sum(bool(_LINE_OPENING.match(text, found.end())) for found in inline) < 2:
        return text
    edges = [0, *(edge for found in chain for edge in found.span()), len(text)]
    return "\n".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _plain(text: str) -> list[str]:
    if "call last):\\n" in text:  # a traceback inside a JSON record
        text = text.replace("\\n", "\n").replace('\\"', '"')
    if "&quot;" in text:
        text = html.unescape(text)
    text = _ESCAPES.sub("", text).replace("\r\n", "\n").replace("\t", " ").replace("\xa0", " ")
    if ".py](https://" in text or ">](https://" in text:  # a notebook's links to a frame's file
        text = re.sub(r"(?:\[|(?<![^\s\"]))([^\[\]\s]{1,500})\]\(https://[^)\s]{0,500}\)?", r"\1", text)
    if (
        "because of the following error" in text
    ):  # a lazy import's error, which a program has caught and printed
        text = re.sub(
            r"(?<!RuntimeError: )(?=Failed to import \S{1,200} because of the f)", "RuntimeError: ", text
        )
    text = _MARKDOWN.sub(lambda found: found[1] or found[2] or "", text)
    text = _BOLD_INIT.sub(r"\1__init__(", text).replace("**init**", "__init__")
    text = text.replace("Error\uff1a", "Error: ")
    if "\u2019" in text or "\u201c" in text:
        text = _TYPOGRAPHIC.sub(lambda found: found[0].translate(_STRAIGHT), text)
    text = text.replace("named `'", "named '")
    if "Error: \\'" in text:  # the repr of a message
        text = text.replace("\\'", "'")
    if "Error in call to target" in text or "Error instantiating" in text:
        text = _BY_HYDRA.sub(
            lambda found: f"TypeError: {found[2]}.__init__() " if is_package(found[1]) else found[0], text
        )
    if "Error: : " in text:
        text = _IN_UNISON.sub(lambda found: found[1] + ": " + _REPEATED.sub(r"\1", found[2]), text)
    text = _WRAPPED_FRAME.sub(" ", text)
    text = _GLUED.sub(r" \g<0>", text)
    lines = _without_numbers([line.strip() for line in _WRAPPED_IN_BOX.sub("", text).split("\n")])
    return [line.strip() for line in _break_at_numbers("\n".join(lines)).replace("\r", "\n").split("\n")]


def _unstamped(text: str) -> str:
    text = text.strip()
    found = _STAMP.match(text)
    return text[found.end() :] if found else text


def _pieces(text: str) -> Iterator[str]:
    start = 0
    for found in _STARTS.finditer(text):
        yield text[start : found.start()]
        start = found.start()
    yield text[start:]


def split(text: str) -> Iterator[Line]:
    """The log's own lines, without prefixes, each with the rank that printed it."""
    lines = [_unstamped(line) for line in _plain(text) if line]
    tasks = Counter(found[1] for line in lines if (found := _TASK.match(line)))
    if (
        len(lines) > 1
        and (prefix := _RANK.match(lines[1]))
        and not _RANK.match(lines[0])
        and ('File "' in lines[0] or "Error: " in lines[0])
    ):
        lines[0] = prefix[0] + lines[0]  # a paste that begins in the middle of a line
    for line in lines:
        flattened = len(lines) == 1 or (len(line) > _FLATTENED and bool(_STARTS.search(line, 100)))
        task = None
        if found := _TASK.match(line):
            task, line = int(found[1]) if tasks[found[1]] > 1 else None, line[found.end() :]
        parts = _RANK.split(line)
        for rank, part in zip([task, *map(int, parts[1::2])], parts[::2], strict=True):
            for piece in map(_unstamped, _pieces(part)):
                # Nothing is left of a gutter's number, or of a host's name before a rank.
                if (
                    piece
                    and not piece.isdigit()
                    and not (len(parts) > 1 and re.fullmatch(r"[a-z\d._-]+:", piece))
                ):
                    yield Line(piece, rank, flattened)
