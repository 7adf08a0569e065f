"""From a log's text to its Diagnosis."""

import re
from collections import defaultdict
from functools import cache
from typing import Any

from envbuilder.diagnose import (
    ages,
    builds,
    clashes,
    copies,
    findings,
    frames,
    imports,
    lines,
    modules,
    stated,
    versions,
)
from envbuilder.diagnose.entries import LogEntry, parse
from envbuilder.diagnose.findings import Finding, Reading, Standing
from envbuilder.diagnose.model import Diagnosis
from envbuilder.diagnose.signatures import DATA, Hit, Signature, signatures
from envbuilder.support.files import read_toml
from envbuilder.support.progress import printable

_QUOTE = 500
_NO_DIGITS = str.maketrans("", "", "0123456789")
_TRAINING = {
    "name": "during training",
    "suspects": "The usual causes there are a compiled extension, a DataLoader worker's library and faulty hardware.",
}
_NO_STAGE = {"suspects": "The usual cause is a native library built for another torch, CUDA or CPU."}
_WAITING = {"no-error", "stopped", "time-limit", "collective-timeout"}  # how a hang ends
_OVER_NAMES = {"bad-arguments", "deepspeed-config"}  # settings that another release would accept
_OF_A_BUILD = {
    "cut-traceback",
    "compile-error",
    "build-failed",
    "library-error",
    "unrecognised-error",
    "failed-silently",
}
_OF_A_SETUP = {"program-error", "unknown-import", "own-module", "missing-file"}  # its archive is incomplete
_OF_ANOTHER_CLONE = {"own-module", "unknown-import", "bad-arguments"}
_NOT_INSTALLED = {"missing-package", "missing-module", "project-not-installed"}
_QUOTED = "The message says what to do:"
_MAKE = " This makes a checked environment, near the versions that the log shows"
_OR = "\nOr make a checked environment, near the versions that the log shows"
_NOT_THE_ENVIRONMENT = "A new environment will not help."


@cache
def _stages() -> list[dict[str, Any]]:
    stages: list[dict[str, Any]] = read_toml(DATA / "stages.toml")["stage"]
    return stages


def _stage(entries: list[LogEntry], reading: Reading, end: int) -> tuple[dict[str, Any], str]:
    """How far the run had come at an entry, and the words that show it."""
    trained = max((position for position in reading.progress if position < end), default=-1)
    text = " ".join(entry.text for entry in entries[max(trained, 0) : end + 1])
    found = [(text.rfind(marker), marker, stage) for stage in _stages() for marker in stage["markers"]]
    place, marker, stage = max(found, key=lambda item: item[0])
    return (stage, marker) if place >= 0 else (_TRAINING if trained >= 0 else _NO_STAGE, "")


def _cut(line: str, start: int, end: int) -> str:
    """A long line, shortened around the part that matters."""
    if len(line) <= _QUOTE:
        return line
    line = " ".join(line.split())
    first = 0 if end < _QUOTE - 100 else max(start - 150, 0)
    return (
        ("..." if first else "")
        + line[first : first + _QUOTE]
        + ("..." if first + _QUOTE < len(line) else "")
    )


def _quote(finding: Finding) -> list[str]:
    entry, hit = finding.entry, finding.hit
    if (
        hit.signature.signals and not entry.error and len(entry.text) > 150
    ):  # leave out the job's command line
        return [entry.text[hit.start : hit.end + 60]]
    quoted, offset = [], 0
    for line in entry.lines:
        length = len(" ".join(line.split())) + 1
        if offset < max(hit.end, 1) and hit.start < offset + length:
            quoted.append(_cut(line, hit.start - offset, hit.end - offset))
        offset += length
    if not entry.error:
        return quoted
    header = _cut(entry.lines[0], 0, 0)
    source = [entry.frames[-1].source] if entry.frames and entry.frames[-1].source else []
    if not header.partition(":")[2].strip():  # with no message, the next line or the source must speak
        rest = quoted[1:] if hit.start < len(header) else quoted
        return [header, *(rest or [_cut(line, 0, 0) for line in entry.lines[1:2]] or source)]
    if hit.start >= len(entry.lines[0]):
        return [*quoted[:2], header]
    return quoted + [line for line in source if any(phrase in line for phrase in hit.signature.inside)]


def _ranks(entries: list[LogEntry], entry: LogEntry) -> tuple[int, ...]:
    shape = entry.lines[0][:60].translate(_NO_DIGITS)[:40]
    same = (other for other in entries if other.lines[0][:60].translate(_NO_DIGITS)[:40] == shape)
    return tuple(sorted({other.rank for other in same if other.rank is not None}))


def _set_aside(reading: Reading, chosen: list[Finding]) -> list[str]:
    notes = [signature.cause for signature in reading.harmless]
    if not chosen:
        return notes
    if chosen[-1].entry.cut:
        notes.insert(0, "The log ends before the exception, so this is judged by its frames alone.")
    if chosen[-1].standing in (Standing.HANDLED, Standing.WARNED):
        notes.insert(0, "Nothing shows that this ended the run.")
    others = [
        f for f in reading.findings if f.signature is not chosen[-1].signature and f.standing < Standing.CLUE
    ]
    if any(f.position > chosen[-1].position for f in others):
        notes.append("Later errors, from other ranks, the launcher or clean-up, follow from the first.")
    if any(f.survived and f.position < chosen[0].position for f in others):
        notes.append("The run went on after an earlier error.")
    return notes


def _decide(chosen: list[Finding]) -> Hit:
    """The explanation's signature, unless the symptom's says more."""
    if not chosen:
        return Hit(signatures()["no-error"], 0, 0, {})
    first = chosen[0].signature
    vague = first.topic == "frames" or (first.blame == "unknown" and chosen[-1].signature.blame != "unknown")
    return chosen[-1].hit if vague else chosen[0].hit


def _evidence(reading: Reading, chosen: list[Finding]) -> list[str]:
    """The lines of the cause, with the next one if it goes on there, and then those of the symptom."""
    after = [f for f in reading.findings if chosen and f.position == chosen[0].position + 1]
    more = [
        f for f in after if f.signature is chosen[0].signature and f.signature.package and not f.entry.error
    ]
    return [line for finding in (*chosen[:1], *more, *chosen[1:]) for line in _quote(finding)]


def _may_be_a_clash(signature: Signature) -> bool:
    about_names = signature.topic in ("frames", "packages") or signature.kind in _OVER_NAMES
    return (
        about_names
        and signature.kind not in ("own-module", "source-only", "wrong-apex", "namesake")
        and not signature.rebuild
    )


def _advice(signature: Signature, entry: LogEntry | None, own: str) -> str:
    """A kind that covers many messages knows less than the message does."""
    general = signature.topic in ("frames", "settings") or (signature.broad and signature.topic == "packages")
    if general and entry and not entry.cut and (remedy := stated.remedy(entry.text)):
        known = f" {own}" if signature.topic == "settings" and not signature.broad else ""
        return f'{_QUOTED} "{remedy}"{known}'
    return own


def _binary(entry: LogEntry | None, evidence: str, signature: Signature) -> str:
    """The package, other than torch, whose compiled code failed."""
    words = [*signature.add, *re.findall(r"[\w-]+", evidence)]
    words += [frame.package or "" for frame in reversed(entry.frames)] if entry else []
    words += re.findall(r"\w+", frames.last_source(entry)) if entry else []
    # The one binary that transformers loads with a model's code.
    words += (
        ["flash_attn"]
        if entry and re.search(r"import transformers\.models\.\w+\.modeling", entry.text)
        else []
    )
    file = re.search(r"-packages/([A-Za-z]\w*)/[\w/.+-]*\.so: undefined", evidence)
    other = file and file[1] not in ("torch", "nvidia") and (modules.distribution(file[1]) or file[1])
    importing = (
        frames.while_importing(entry) if entry and entry.frames and "undefined" not in evidence else None
    )
    other = other or (importing != "torch" and importing and (modules.distribution(importing) or importing))
    return next(filter(None, map(modules.binary, words)), other or "the package that failed to load")


def diagnose(text: str, *, suggest: bool = True) -> Diagnosis:
    found = list(lines.split(text))
    entries = parse(found)
    reading = findings.read(entries)
    chosen = findings.first_cause(reading.findings)
    hit, quotes = _decide(chosen), _evidence(reading, chosen)
    stage, marker = _stage(entries, reading, chosen[-1].position if chosen else len(entries))
    if hit.signature.kind in _WAITING and "hang" in stage:
        hit = Hit(signatures()[stage["hang"]], 0, 0, {})
        quotes = [marker, *quotes]
    plain = "\n".join(line.text for line in found)
    if (
        hit.signature.kind == "no-error"
        and "Traceback (most recent" in plain
        and any(one.cut for one in entries)
    ):
        hit = Hit(signatures()["cut-traceback"], 0, 0, {})
    entry = chosen[-1].entry if chosen else None
    raised = entry if entry and (entry.error or entry.failed_import) else None
    clash = clashes.explain(raised, plain) if raised and _may_be_a_clash(hit.signature) else None
    signature = hit.signature
    if clash and raised and signature.kind == "triton-api" and "triton.ops" in raised.text:
        clash = None  # later releases of bitsandbytes still try that module, so its history misleads
    if clash and raised and signature.broad and "'numpy'" in raised.text[hit.start : hit.end]:
        clash = None  # numpy 2 has brought one of the old aliases back, but not those that come with it
    if clash and (
        signature.topic == "frames" or signature.broad or clash.kind in ("mixed-releases", "torch-triton")
    ):
        signature = signatures()[clash.kind]

    if signature.kind == "missing-package" and hit.values["module"] == "torch" and builds.well_known(plain):
        signature = signatures()["build-isolation"]

    if entry and versions.python_2(entry, text):
        signature, clash = signatures()["python-2"], None

    in_setup = signature.kind in _OF_A_SETUP and "/pip-" in str(entry and frames.raiser(entry))
    if entry and signature.topic == "frames" and signature.blame != "environment":
        in_setup = in_setup or any(frame.package == "setuptools" for frame in entry.frames)
    if (signature.kind in _OF_A_BUILD or in_setup) and builds.failed(plain):
        signature = signatures()["source-build-failed"]
        if lacking := builds.obstacle(reading.findings):
            hit, signature, quotes = lacking.hit, lacking.signature, [*_quote(lacking), *quotes]

    values = defaultdict(str, hit.values, python=versions.interpreter(plain) or '"$(command -v python)"')
    if raised and signature.kind in _OF_ANOTHER_CLONE and (clones := copies.two_clones(raised)):
        signature, (values["folder"], values["other"]) = signatures()["other-clone"], clones
    if signature.kind in _NOT_INSTALLED and (worker := copies.stray_launcher(plain)):
        signature, values["worker"] = signatures()["stray-launcher"], worker
    if signature.kind == "namesake" and (sought := imports.missing(chosen[0].entry)):
        values["module"] = sought[1]
        if any(
            not frame.package and frame.path.endswith(f"/{sought[1]}.py") for frame in chosen[0].entry.frames
        ):
            signature = signatures()["own-module"]
    values["owner"] = values["module"].partition(".")[0] or "the package"
    values["provider"] = modules.distribution(values["owner"]) or values["owner"]
    values["suspects"] = stage["suspects"]
    values["unbuilt"] = (
        builds.package(plain) or "a package" if signature.kind == "source-build-failed" else ""
    )
    values["caller"] = frames.last_package(entry) if entry else ""
    if "{stage}" in signature.cause and "name" in stage:
        values["stage"] = f" {stage['name']}" if chosen else f", and ends {stage['name']}"
        quotes += [marker] if marker and chosen else []
    evidence = "\n".join(list(dict.fromkeys(quotes))[:3])

    dated = ages.read(entries)
    shown = ages.versions(dated) | versions.shown(plain)
    values["binary"] = _binary(entry, evidence, signature)
    words = f"{evidence} {entry.text} {frames.raiser(entry)} {values['unbuilt']}" if entry else evidence
    own_fix = signature.fix_for(words).format_map(values)
    fix = clash.advice if clash else _advice(signature, entry, own_fix)
    pip = command = None
    problems: tuple[str, ...] = ()
    if shown.keys() - {"python"}:
        from envbuilder.diagnose import advice  # loads the matrix, which most answers do not need

        problems = advice.problems(shown)
    if entry and signature.blame == "environment":
        from envbuilder.diagnose.cure import Fault, cure

        cured = cure(
            Fault(signature, entry, values, evidence, words, clash, dated, text),
            entries,
            plain,
            shown,
            suggest,
        )
        fix = cured.instead or (
            own_fix if cured.pip and fix.startswith(_QUOTED) and "pip install" in fix else fix
        )
        fix += f" {cured.note}" if cured.note else ""
        if suggest:
            pip, command = cured.pip, cured.make
            fix += f" In the environment that you have: {pip}" if pip else ""
            fix += f"{_OR if pip else _MAKE}: {command}" if command else ""
    wrong_shape = signature.kind == "tensor-shape"
    if entry and signature.blame == "code" and frames.only_the_program(entry, wrong_shape=wrong_shape):
        fix += f" {_NOT_THE_ENVIRONMENT}"

    own = [frame for frame in entry.frames if frame.package is None] if entry else []
    where = own[-1] if own and signature.blame == "code" else entry and frames.raiser(entry)
    return Diagnosis(
        blame=signature.blame,
        kind=signature.kind,
        cause=printable(clash.cause if clash else signature.cause.format_map(values)),
        evidence=printable(evidence),
        fix=printable(fix),
        pip=pip,
        command=command,
        where=printable(str(where)) if where else None,
        ranks=_ranks(entries, entry) if entry else (),
        versions=shown,
        problems=problems,
        set_aside=tuple(_set_aside(reading, chosen)),
    )
