"""Choose the first real cause among all that went wrong in a log."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import IntEnum

from envbuilder.diagnose import cuts
from envbuilder.diagnose.entries import LogEntry
from envbuilder.diagnose.frames import IMPORT_ERRORS, library_frames, raiser
from envbuilder.diagnose.judge import judge
from envbuilder.diagnose.signatures import CASE, Hit, Signature, search, signatures

_EXIT = re.compile(
    r"(?:exits with return code|exitcode|exit(?:ed with)?(?: exit)? (?:code|status)|return ?code)"
    r"\s*[=:]?\s*(?P<status>-?\d{1,3})\b"
    r"|(?:died with <Signals\.|terminated with signal |Signal \d+ \(|(?<=\w): )(?P<name>(?-i:SIG[A-Z]+))"
    r"|(?:got signal:|(?:exited on|killed by) signal) (?P<number>\d{1,2})\b|(?<![^\s\]])(?-i:Killed)(?:$| ?: ?9\b)",
    re.IGNORECASE,
)
_ERROR_LINE = re.compile(
    r"(?i:\b(?:error|fatal) ?:)|\b(?:ERROR|FATAL|CRITICAL)\b|\bwhat\(\):|terminating (?:due to|with) uncaught|^Error "
    r"|: No module named |: command not found"
)
_SAYS_TO_INSTALL = re.compile(r"not installed\b.{0,80}\b[Pp]lease (?:run\b.{0,200})?\binstall\b")
_NO_NEWS = re.compile(r"collect2: error|ld returned \d|dependency resolver does not|^\W*ERROR\W*$")
_PROGRESS = re.compile(
    r"(?<![/_a-z])(loss|step|iter|iteration)['\"]?[ =:\[]{1,4}(\d[\d.]*)|(\|) *(\d+)/\d+ \[", re.IGNORECASE
)
_NOT_TRAINING = re.compile(r"wandb:|Loading|Download|Fetching|examples/s|B/s")
_CONTROL_FLOW = {"KeyError", "AttributeError", "Empty", "StopIteration"}
_AFTERMATH = ("frames", "model-not-found", "damaged-file", "file-system", "port-in-use")
_PROGRAMS = ("__main__.py", "launcher.py", "setup.py", "_in_process.py")
_OUTERMOST = {
    "<module>",
    "_run_module_as_main",
    "_bootstrap",
    "_wrap",
    "_worker_loop",
    "_worker",
    "<cell line",
}


class Standing(IntEnum):
    """How likely something is to be what ended the run. Within a standing, the earliest wins."""

    RAISED = 0  # an exception with its traceback
    FATAL = 1  # a crash, a scheduler's verdict, an exception without its traceback
    OUTLIVED = 2  # an exception in a thread, or one after which steps were still printed
    ECHO = 3  # what a rank says when another has failed
    PRINTED = 4  # a known error with no exception
    CUT = 5  # a traceback without its exception
    UNRECOGNISED = 6
    WARNED = 7  # a warning that is a fault in itself
    WRAPPER = 8  # a launcher's report
    HANDLED = 9  # an error that the program caught, or ran on after
    CLEAN_UP = 10
    CLUE = 11  # a warning: it can explain a failure, but is none


@dataclass(frozen=True)
class Finding:
    entry: LogEntry
    hit: Hit
    position: int  # the entry's index
    standing: Standing = Standing.CLUE
    survived: bool = False

    @property
    def signature(self) -> Signature:
        return self.hit.signature


@dataclass(frozen=True)
class Reading:
    """All that a log shows."""

    findings: list[Finding]
    harmless: list[Signature]
    progress: list[int]  # the positions of training steps


def _signal_number(found: re.Match[str]) -> int | None:
    if found["name"]:
        return getattr(signal.Signals, found["name"].upper(), None)
    if not found["status"]:
        return int(found["number"] or signal.SIGKILL)
    status = int(found["status"])
    if status < 0:
        return -status
    # A shell adds 128. A launcher that exits with a negative code wraps around 256; ssh's own 255 is no signal.
    return status - 128 if 128 < status < 160 else 256 - status if 224 < status < 254 else None


def _signal_hits(text: str) -> list[Hit]:
    for found in _EXIT.finditer(text):
        if number := _signal_number(found):
            decoded = (s for s in signatures().values() if number in s.signals)
            return [Hit(signature, *found.span(), {}) for signature in decoded]
    return []


def _applies(hit: Hit, entry: LogEntry) -> bool:
    signature, frame = hit.signature, raiser(entry)
    if signature.bare and not entry.frames:
        return True
    if signature.raised_in and not (frame and frame.package in signature.raised_in):
        return False
    if phrases := signature.inside or signature.through:
        searched = entry.frames if signature.through else library_frames(entry)
        places = [f"{f.path.rpartition('-packages/')[2]} {f.function}" for f in searched]
        context = " ".join([*places, entry.frames[-1].source if entry.frames else ""])
        return any(phrase in context for phrase in phrases)
    # The program's own `raise` may mention anything, and other output may have run into its message.
    own = frame and frame.package is None and frame.raises
    return not (own and signature.blame == "environment" and hit.start > len(entry.error or "") + 60)


def _best(entry: LogEntry, hits: list[Hit]) -> Hit | None:
    """The most specific signature of an entry, and the earliest of those."""
    hidden = [name for hit in hits for name in hit.signature.hides if not entry.frames]
    usable = [
        h
        for h in hits
        if h.signature.role != "harmless" and not h.signature.among(hidden) and _applies(h, entry)
    ]
    header = len(entry.lines[0])
    if entry.frames and not any(hit.start < header for hit in usable):
        usable = [h for h in usable if h.signature.role in ("cause", "fatal") and not h.signature.signals]

    def vagueness(hit: Hit) -> tuple[int, ...]:
        s = hit.signature
        return (
            s.role == "wrapper",
            s.topic != CASE,
            s.last,
            s.broad,
            s.role == "echo",
            not (s.inside or s.through or s.raised_in),
            hit.start,
        )

    return min(usable, key=vagueness, default=None)


def _fell_back(earlier: Finding, later: Finding) -> bool:
    """Whether an optional import failed, and the fallback then went wrong in a way of its own."""
    frame = raiser(later.entry)
    if earlier.entry.error not in IMPORT_ERRORS or later.entry.error in IMPORT_ERRORS or later.entry.explicit:
        return False
    complains = bool(frame and frame.raises and re.search("(?i)import|install|requir", later.entry.text))
    return not complains and later.signature.blame != "unknown"


def _gives_way(earlier: Finding, later: Finding) -> bool:
    """Whether an exception says less than the one that was raised while handling it."""
    first, second = earlier.signature, later.signature
    if first.role == "wrapper":
        return True
    if second.role in ("echo", "wrapper"):
        return False
    if _fell_back(earlier, later):
        return True
    known = second.topic != "frames"
    if first.topic != "frames":
        return first.broad and known and not second.broad
    if first.blame == "environment":
        return False
    # Libraries try a cache or a queue first, and catch the miss.
    frame = raiser(earlier.entry)
    expected = bool(frame and frame.package) and earlier.entry.error in _CONTROL_FLOW
    return expected or (known and (later.entry.explicit or first.blame == "unknown"))


def _standing(finding: Finding) -> Standing:
    entry, signature = finding.entry, finding.signature
    if entry.aside == "ignored":
        return Standing.CLEAN_UP
    if entry.cut:
        return Standing.CUT if signature.blame != "unknown" else Standing.CLUE
    if signature.role == "wrapper" or signal.SIGTERM in signature.signals:  # launchers stop the other ranks
        return Standing.WRAPPER
    if entry.warning and signature.role == "cause":
        return Standing.WARNED if signature.alone else Standing.CLUE
    # A traceback that was caught starts at the frame that caught it, not at the program's top.
    caught = bool(entry.error and entry.frames) and entry.frames[0].function not in _OUTERMOST
    if signature.blame == "environment" and (doubtful := _doubted(finding, caught)):
        return doubtful
    if finding.survived:
        outlived = entry.error and not caught and signature.role != "echo"
        return Standing.OUTLIVED if outlived else Standing.HANDLED
    if signature.role == "echo":
        return Standing.ECHO
    if entry.error and entry.frames and not signature.signals:
        return Standing.OUTLIVED if entry.aside else Standing.RAISED
    if entry.error or signature.role == "fatal":
        return Standing.FATAL
    return Standing.UNRECOGNISED if signature.topic == "frames" else Standing.PRINTED


def _doubted(finding: Finding, caught: bool) -> Standing | None:
    """Programs often print a failure to load something optional and go on, so such an error counts for less."""
    entry = finding.entry
    if not entry.error:
        return Standing.CLUE if finding.survived and finding.signature.topic != "toolchain" else None
    if not entry.frames:
        return Standing.PRINTED if finding.survived else Standing.OUTLIVED
    top, loading = entry.frames[0], entry.error in (*IMPORT_ERRORS, "OSError")
    # A traceback that starts in a library's module was caught there, unless that module is the program.
    in_library = top.package not in (None, "python", "envbuilder") and not top.path.endswith(_PROGRAMS)
    if top.package != "envbuilder" and (loading if caught else in_library and top.function == "<module>"):
        return Standing.CLUE if finding.survived else Standing.PRINTED
    return Standing.PRINTED if finding.survived else None


def _of_a_line(text: str) -> str:
    """The kind of an error that is printed with no exception."""
    needed = _SAYS_TO_INSTALL.search(text[:500]) and not re.search("[Ff]all(?:ing)? ?back", text)
    return "unsupported-release" if needed else "unrecognised-error"


def _hit(entry: LogEntry, hits: list[Hit]) -> Hit | None:
    if entry.cut:
        return cuts.judge(entry)
    if best := _best(entry, hits):
        return best
    if any(hit.signature.role == "harmless" for hit in hits) and not entry.frames:
        return None
    if entry.error:
        return judge(entry)
    if entry.failed_import:
        return judge(entry)
    if not entry.warning and (found := _ERROR_LINE.search(entry.text)) and not _NO_NEWS.search(entry.text):
        return Hit(signatures()[_of_a_line(entry.text)], *found.span(), {"package": "The run"})
    return None


def _one_per_chain(findings: list[Finding]) -> list[Finding]:
    """Of exceptions that were raised while handling one another, keep the one that tells most."""
    chains: dict[LogEntry, int] = {}
    kept: list[Finding] = []
    for finding in findings:
        index = chains.get(finding.entry.follows) if finding.entry.follows else None
        if index is None:
            index = len(kept)
            kept.append(finding)
        else:
            root = kept[index]
            best = finding if _gives_way(root, finding) else root
            # Only the last of a chain reaches the top of the program, so it tells whether the run ended.
            ended = _standing(replace(finding, hit=best.hit))
            kept[index] = replace(best, standing=min(ended, best.standing), position=root.position)
        chains[finding.entry] = index
    return kept


def _with_standings(findings: list[Finding]) -> list[Finding]:
    """An error that the run has survived once, raised and caught at the same places, did not end it later."""
    outlived = set()
    judged = []
    for finding in findings:
        entry = finding.entry
        shape = finding.signature, entry.error, *map(str, entry.frames[:1] + entry.frames[-1:])
        if finding.survived and (entry.frames or finding.signature.role == "cause"):
            outlived.add(shape)
        finding = replace(finding, survived=finding.survived or shape in outlived)
        judged.append(replace(finding, standing=_standing(finding)))
    return judged


def _after_a_crash(findings: list[Finding]) -> list[Finding]:
    """A job script goes on after its trainer has died, to a clean-up or a step that then lacks its input."""
    crashed = False
    judged = []
    for finding in findings:
        signature = finding.signature
        follows = crashed and finding.standing == Standing.RAISED and signature.among(_AFTERMATH)
        judged.append(replace(finding, standing=Standing.CLEAN_UP) if follows else finding)
        crashed |= finding.standing == Standing.FATAL and bool(signature.signals)
    return judged


def _is_loading(entries: list[LogEntry], position: int) -> bool:
    """Whether a line's counts are not of training steps. A progress bar's label is the entry before it."""
    text = entries[position].text
    label = entries[position - 1].text[-60:] if position and "%|" in text[:5] else ""
    return bool(_NOT_TRAINING.search(label + text[:200]))


def read(entries: list[LogEntry]) -> Reading:
    texts = list(dict.fromkeys(entry.text for entry in entries))
    hits = {text: found + _signal_hits(text) for text, found in zip(texts, search(texts), strict=True)}
    findings: list[Finding] = []
    progress: list[int] = []
    steps: defaultdict[str, set[str]] = defaultdict(
        set
    )  # what was counted later, before any launcher's report
    for position, entry in reversed(list(enumerate(entries))):
        hit = _hit(entry, hits[entry.text])
        if hit and hit.signature.role == "wrapper" and not entry.aside:
            steps.clear()
        elif (entry.error or not hit) and not _is_loading(entries, position):
            skipped = len(entry.lines[0]) if entry.error and len(entry.lines) > 1 else 0
            for found in _PROGRESS.finditer(entry.text, skipped):
                steps[(found[1] or found[3]).lower()].add(found[2] or found[4])
                progress += [] if entry.error or (found[2] or found[4]) == "0" else [position]
        if hit:
            survived = any(len(seen) >= 3 for seen in steps.values())
            findings.append(Finding(entry, hit, position, survived=survived))
    findings = _with_standings(findings[::-1])
    harmless = (hit.signature for found in hits.values() for hit in found if hit.signature.role == "harmless")
    return Reading(_after_a_crash(_one_per_chain(findings)), list(dict.fromkeys(harmless)), progress[::-1])


def _printed_import(findings: list[Finding], symptom: Finding) -> Finding | None:
    """A loader has printed why it cannot import a module, and the run then fails for want of that module's names."""
    module = symptom.hit.values.get("module")
    if not module or symptom.signature.kind not in ("unknown-import", "own-module", "swallowed-import"):
        return None
    before = [f for f in findings if symptom.position - 4 <= f.position < symptom.position]
    named = any(f"{module.partition('.')[0]}." in f.entry.text for f in before)
    printed = (f for f in before if f.entry.failed_import and f.signature.blame != "code")
    return next(printed, None) if named else None


def _yields(finding: Finding) -> bool:
    """Whether a later error of the same standing says more. pip reports a conflict and goes on."""
    vague = finding.standing == Standing.ECHO and finding.signature.last
    return vague or finding.signature.kind == "dependency-conflict"


def first_cause(findings: list[Finding]) -> list[Finding]:
    """What ended the run, preceded by what explains it, if the log has that. Empty if nothing went wrong."""
    failures = [finding for finding in findings if finding.standing < Standing.CLUE]
    if not failures:
        return []
    symptom = min(failures, key=lambda f: (f.standing, _yields(f), f.position))
    if hidden := _printed_import(findings, symptom):
        return [hidden]
    signature = symptom.signature
    # A package that had said it failed to load is the cause of an error inside it that nothing else explains.
    frame = raiser(symptom.entry)
    puzzling = frame.package if frame and signature.kind == "library-error" else None
    # After a crash or a timeout, an error that the run had long outlived explains nothing.
    explanations = [
        finding
        for finding in findings
        if (finding.signature.among(signature.because) or finding.signature.package == puzzling)
        and finding.signature.role in ("cause", "fatal")
        and finding.signature is not signature
        and (signature.role == "cause" or not finding.survived)
        and not (finding.signature.last and finding.signature.because)
    ]
    if explanations:
        return [
            min(explanations, key=lambda f: (bool(f.signature.because), f.signature.last, f.position)),
            symptom,
        ]
    if signature.role == "echo" and signature.broad:
        errors = [f for f in failures if f.standing == Standing.UNRECOGNISED]
        return [*errors[:1], symptom]
    return [symptom]
