"""The smallest cure for a faulty environment: a line for pip, and then a `make` command."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from packaging.requirements import Requirement

from envbuilder.diagnose import (
    advice,
    ages,
    builds,
    checkouts,
    copies,
    fit,
    frames,
    history,
    holds,
    installed,
    modules,
    needs,
    refusals,
    sides,
    stated,
    subjects,
    versions,
    vintage,
)
from envbuilder.diagnose.ages import Ages
from envbuilder.diagnose.entries import LogEntry
from envbuilder.diagnose.history import Clash, Span
from envbuilder.diagnose.pip_line import Environment, Line, same_transformers
from envbuilder.diagnose.signatures import Signature

_ABSENT = ("missing-package", "no-metadata")
# Only some release or package will do, and `make` must be told which.
_NEED_A_PIN = ("removed-api", "outdated-override", "unsupported-release", "unsolvable-requirements", *_ABSENT)
_OF_A_BUILDS_TOOLS = (*_ABSENT, "setuptools-missing")
_OF_THE_TOOLKIT = (
    "extension-cuda-mismatch",
    "extension-never-built",
    "gcc-too-new",
    "missing-cuda-header",
    "nvcc-missing",
    "op-build-failed",
    "op-never-loaded",
    "op-not-built",
)
_USE_THE_HUB = ("accelerate", "datasets", "diffusers", "peft")
_OLD_PYTHONS = ("3.6", "3.7", "3.8")  # on any other, no release is so old that it lacks a basic name
# Their setup.py downloads a wheel if it finds one, which may be the one that has just failed.
_PREBUILT = {
    name: f"If the error stays, set {prefix}_FORCE_BUILD=TRUE, so that it compiles and takes no ready wheel."
    for name, prefix in (
        ("flash-attn", "FLASH_ATTENTION"),
        ("mamba-ssm", "MAMBA"),
        ("causal-conv1d", "CAUSAL_CONV1D"),
    )
}
# An upgrade of these with no bound breaks more programs than it mends.
_NO_BLIND_UPGRADE = (
    "transformers",
    "diffusers",
    "datasets",
    "accelerate",
    "peft",
    "trl",
    "vllm",
    "numpy",
    "triton",
)


@dataclass(frozen=True)
class Fault:
    signature: Signature
    entry: LogEntry
    values: Mapping[str, str]
    evidence: str
    words: str  # the evidence, the message and the frame that raised
    clash: Clash | None  # from the history of a missing name, if that explains it
    ages: Ages
    log: str  # as it was written, with its lines' times

    @property
    def pins(self) -> tuple[str, ...] | None:
        return self.clash.pins if self.clash else None

    @property
    def missing(self) -> Span | None:
        return self.clash.missing[0] if self.clash and self.clash.missing else None

    @property
    def in_place(self) -> bool:
        return not self.clash or self.clash.in_place


@dataclass(frozen=True)
class Cure:
    pip: str | None = None
    make: str | None = None
    note: str = ""  # follows the kind's own advice
    instead: str = ""  # replaces it


def _own_pins(fault: Fault) -> list[str]:
    if fault.pins is not None:
        return []
    text = fault.words.lower()
    chosen = next((pin for phrase, pin in fault.signature.pins.items() if phrase.lower() in text), "")
    if (
        chosen == "{caller}"
        and fault.values["caller"] in _NO_BLIND_UPGRADE
        and fault.signature.topic == "frames"
    ):
        return []
    return chosen.format_map(fault.values).split()


def _already_met(fault: Fault, log: str, python: str) -> str | None:
    """The installed release, if a kind's own pin holds it. The pin's ceiling would then only lower it."""
    for pin in map(Requirement, _own_pins(fault)):
        if pin.specifier and (found := versions.installed(log, pin.name)) and pin.specifier.contains(found):
            return f"{pin.name} {found}"
        if pin.specifier and ages.within(fault.ages, pin):
            return stated.spelled(pin)
        if history.met_by_any(pin, python):
            return f"Python {python}, and so {stated.spelled(pin)}"
    return None


def _with_its_names(package: str, entry: LogEntry) -> Requirement:
    """A missing package, in a release that still has what the failing line imports from it."""
    module, names = re.findall(r"^(?:from|import) ([\w.]+)(?: import (.*))?|$", frames.last_source(entry))[0]
    keys = [module, *(f"{module}.{name}" for name in re.findall(r"(?<!as )\b\w+", names))]
    spans = (history.find(history.library_of(package) or "", key) for key in keys)
    gone = [Requirement(span.having()) for span in spans if span and span.gone]
    return stated.merged([Requirement(package), *gone])[package]


def _pins(fault: Fault, demanded: dict[str, Requirement]) -> tuple[dict[str, Requirement], bool]:
    """What to install, and whether a new environment needs it too. The log's own word goes first."""
    # One package's wish for numpy 2 would break the others that were compiled for numpy 1.
    heeded = fault.signature.topic in ("packages", "frames") and fault.signature.kind != "numpy-major"
    heeded = heeded and not fault.signature.rebuild  # a notice may have run into its message
    asserted = frames.last_source(fault.entry) if fault.entry.error == "AssertionError" else ""
    said = stated.asked(f"{fault.entry.text} {asserted.partition(', ')[0]}") if heeded else {}
    if fault.signature.obey and "satisfies the requirement" not in fault.entry.text:
        said = {**said, **demanded}  # a report of a conflict also quotes the request that it rejects
    if any(one.specifier for one in said.values()) and not fault.pins:
        return {name: one for name, one in said.items() if one.specifier}, True
    if (removed := subjects.removed_in(fault.entry.text)) and fault.values["caller"] and not fault.pins:
        return stated.merged([Requirement(f"{fault.values['caller']}<{removed}")]), True
    if fault.signature.kind == "empty-package" and (package := fault.values["package"]):
        return stated.merged([_with_its_names(package, fault.entry)]), True
    if known := fault.pins or _own_pins(fault):
        return stated.merged(map(Requirement, known)), bool(fault.pins) or not fault.signature.change
    if nearest := refusals.nearest_offered(fault.entry.text):
        return stated.merged([nearest]), True
    absent = fault.signature.kind in _ABSENT
    missing = modules.distribution(fault.values["module"].replace("-", "_")) if absent else None
    return said or stated.merged([_with_its_names(missing, fault.entry)] if missing else []), True


def _with_neighbours(
    pins: dict[str, Requirement], limits: dict[str, Requirement], seen: list[str], words: str, lowered: bool
) -> tuple[dict[str, Requirement], list[Requirement]]:
    """The pins, with the limits that keep the libraries importable. Then limits on what may not be installed."""
    pinned = [limits[name] for name in pins if limits[name].specifier]
    floors = [] if lowered else [one for pin in pinned for one in needs.left_behind(pin)]
    above = stated.merged([*(one for pin in pinned for one in needs.dependents(pin)), *floors])
    below = [one for pin in pinned for one in (*needs.ceilings(pin), *needs.of_a_trainer(pin, words))]
    more = stated.merged([*below, *above.values()])
    refused = stated.contradictory(stated.merged([*limits.values(), *more.values()]))
    more = {name: one for name, one in more.items() if name not in (*refused, *pins)}
    unseen = [more.pop(name) for name in above if name in more and name not in seen]
    return pins | more, unseen


def _rebuild(binary: str, evidence: str, environment: Environment) -> Line:
    """A binary that does not suit the installed torch: compile it again, or take the release for that torch."""
    if modules.in_group(binary, "for_one_torch"):
        line = environment.for_this_torch("--upgrade", binary)
        line = same_transformers(line) if binary in ("vllm", "sglang") else line
        return Line(
            line.command, f"{line.note} If torch came from PyTorch's index, add the same --index-url.".strip()
        )
    if binary != "flash-attn" and re.search(r"(?:^|Error: )/(?!\S*-packages/)\S+\.cpython-\S+\.so", evidence):
        return Line(
            note="It was built in its source folder: delete `build` and the .so there, and build it again."
        )
    if modules.in_group(binary, "compiled"):
        line = environment.reinstall(binary, "--no-cache-dir", "--no-build-isolation")
        return replace(line, note=f"{line.note} {_PREBUILT.get(binary, '')}".strip())
    return Line()


def _line(fault: Fault, pins: dict[str, Requirement], named: list[str], environment: Environment) -> Line:
    signature = fault.signature
    if signature.kind == "mixed-releases":
        library = modules.distribution(fault.values["module"].partition(".")[0]) or "".join(named[:1])
        return environment.reinstall(library) if library else Line()
    if signature.kind == "partial-install" and pins and environment.python not in ("", *_OLD_PYTHONS):
        return environment.reinstall(next(iter(pins)))
    if signature.kind == "partial-install" and "torch" in pins:
        return Line(note="Install torch, torchvision and torchaudio together, so that they match.")
    if signature.kind == "build-isolation":
        return Line(f"pip install torch && pip install --no-build-isolation {named[0]}") if named else Line()
    if not fault.in_place:
        return Line()
    if pins:
        adding = signature.kind in (*_ABSENT, "empty-package")
        return environment.install(pins, [] if adding else signature.pip_option.split(), adding=adding)
    return _rebuild(fault.values["binary"], fault.evidence, environment) if signature.rebuild else Line()


def _make_can_help(fault: Fault) -> bool:
    """With no pin to give it, `make` mends only what is wrong between packages that it can name."""
    signature, frame = fault.signature, frames.raiser(fault.entry)
    if signature.rebuild:
        return fault.values["binary"] not in modules.groups()["elsewhere"]
    stranger = (
        frame and frame.package not in (None, "python") and not modules.distribution(str(frame.package))
    )
    return signature.kind not in _NEED_A_PIN and not (stranger and signature.topic == "frames")


def _seen(fault: Fault) -> list[str]:
    return [frame.package for frame in fault.entry.frames if frame.package]


def _installed(fault: Fault, pins: dict[str, Requirement], log: str, python: str) -> installed.Installed:
    """It is read only where there is a release to choose."""
    if not fault.in_place or not any(one.specifier for one in pins.values()):
        return installed.Installed({})
    wanted = dict.fromkeys([*fit.CORE, *_seen(fault), *filter(None, map(history.library_of, pins))])
    return installed.read(fault.entry, log, python, wanted)


def _only_the_message_says(fault: Fault, pins: Mapping[str, Requirement]) -> bool:
    known = fault.pins or _own_pins(fault) or any(one.specifier for one in pins.values())
    return not known and fault.signature.kind in ("version-requirement", "unsupported-release", *_ABSENT)


def _lowers_transformers(fault: Fault, pins: Mapping[str, Requirement]) -> bool:
    signs = {clause.operator[0] for clause in pins.get("transformers", Requirement("transformers")).specifier}
    dropped = bool(fault.missing and fault.missing.gone and fault.missing.package == "transformers")
    return signs == {"<"} or ("<" in signs and (dropped or fault.signature.obey))


def _on_the_hub(
    limits: Collection[str], pins: Mapping[str, Requirement], lowers_transformers: bool
) -> list[str]:
    """The libraries that a lower huggingface-hub, or a new major one, may leave behind. transformers moves that too."""
    hub = pins.get("huggingface-hub")
    lowered = lowers_transformers or (hub and {clause.operator[0] for clause in hub.specifier} == {"<"})
    if hub and not lowered and holds.past_a_major(hub):
        return [name for name in ("transformers", *_USE_THE_HUB) if name not in limits]
    return [name for name in _USE_THE_HUB if lowered and name not in limits]


def _unexplained_build(fault: Fault) -> bool:
    signature = fault.signature
    general = signature.topic == "frames" and signature.fix_for(fault.words) == signature.fix
    return signature.kind == "source-build-failed" and general


def _around(fault: Fault, command: str, log: str) -> Iterator[str]:
    """What to do before the line, where to run it, and what to do after it."""
    kind = fault.signature.kind
    if other := stated.in_the_way(fault.entry.text):
        yield f"First uninstall {other}, as the message says."
    if kind in (*_ABSENT, "removed-api") and (home := versions.environment(log)):
        yield f"Use the pip of {home}."
    if kind in _OF_A_BUILDS_TOOLS and "pip-build-env" in log and "--no-build-isolation" not in command:
        yield "Then repeat the install with --no-build-isolation, or pip builds with its own copies."
    if kind != "mixed-releases" and re.search(r"<ipython-input|ipykernel|Cell In ?\[|-{2,4}> *\d+ ", log):
        yield "Restart the notebook's kernel afterwards."


def cure(fault: Fault, entries: list[LogEntry], log: str, shown: Mapping[str, str], suggest: bool) -> Cure:
    signature, demanded = fault.signature, stated.demands(log)
    if signature.topic != "frames" and (met := _already_met(fault, log, shown.get("python", ""))):
        return Cure(
            note=f"But the log shows {met}, which that pin allows. Move the other side, or look for a second copy."
        )
    if _unexplained_build(fault) and (wheel := builds.way_round(log, shown.get("python", ""))):
        return Cure(instead=wheel)
    pins, lasting = _pins(fault, demanded)
    lowered = _lowers_transformers(fault, pins)
    if signature.kind == "dependency-conflict":
        harmful = refusals.of_bystanders(log)  # to the packages that the job does use
        pins = {name: one for name, one in pins.items() if name not in harmful}
    if stated.from_elsewhere(fault.entry.text) and _only_the_message_says(fault, pins):
        return Cure(
            instead="Run the `pip install` line that the message gives. PyPI's package is not that one."
        )
    python = shown.get("python", "")
    there = _installed(fault, pins, log, python) if suggest else installed.Installed({})
    asked = fault.clash.missing if fault.clash else None
    fitted = fit.choose(there, pins, asked, _seen(fault), demanded, python)
    requested = [refusals.collected(log, name) for name in pins if signature.kind in _ABSENT]
    if suggest and signature.kind in _ABSENT:
        wishes = installed.of_the_project(fault.entry, python)
        requested += [wish.requirement for wish in wishes if wish.requirement.name in pins]
    demanded = stated.merged([*demanded.values(), *requested])
    other_side = ""
    if not fitted and fault.in_place and not signature.rebuild and signature.kind != "partial-install":
        missing = fault.missing
        if missing and missing.package in pins and missing.package not in demanded:
            pins[missing.package], other_side = sides.settled(
                missing, pins[missing.package], fault.log, fault.ages
            )
        pins = vintage.suited(pins, fault.entry, missing, fault.ages, demanded)
    near = {
        name: vintage.for_torch(history.capped(one), shown.get("torch", "")) for name, one in pins.items()
    }
    if fault.missing and not fault.missing.gone and (raised := fault.missing.package) in near:
        near[raised] = vintage.for_its_neighbours(near[raised], fault.ages)
        near[raised] = near[raised] if "torch" in shown else vintage.for_any_torch(near[raised])
    pins = fitted.pins if fitted else near
    if model := vintage.lost_model(pins, fault.entry):
        name = model.key.rpartition(".")[2]
        return Cure(
            note=f"But transformers has {name} only from {model.first}, so it is the code that must change."
        )
    limits = stated.merged([*demanded.values(), *pins.values()])
    if clashing := [name for name in stated.contradictory(limits) if name in pins]:
        return Cure(instead=refusals.conflict(log, limits[clashing[0]]))
    if signature.kind == "unsolvable-requirements" and (unoffered := refusals.unoffered(log)):
        return Cure(instead=unoffered)
    named = [
        *signature.add,
        *modules.packages_named(fault.evidence),
        *frames.packages_used([fault.entry])[::-1],
    ]
    if signature.kind == "build-isolation":
        named = builds.well_known(log)

    advised = fault.clash.advice if fault.clash else ""
    pins, unseen = _with_neighbours(
        pins, limits, frames.packages_used(entries), f"{fault.words} {advised}", lowered
    )
    unseen = [one for one in unseen if not fitted or one.name not in fitted.weighed]
    limits = stated.merged([*limits.values(), *pins.values()])

    torch = shown.get("torch", "")
    allowed = torch.count(".") > 1 and ("torch" not in limits or limits["torch"].specifier.contains(torch))
    environment = Environment(torch if allowed else "", python, versions.on_windows(log), there.versions)
    unknown = signature.kind == "removed-api" and not pins and not fault.clash
    if unknown and signature.fix_for(fault.words) == signature.fix:
        dated = checkouts.of_its_time(fault.entry, fault.values["owner"], environment)
        if dated:
            return Cure(dated.command, instead=dated.note)
    line = _line(fault, {name: limits[name] for name in pins}, named, environment)
    free = [] if fitted else _on_the_hub(limits, pins, lowered)
    held = [] if lowered else holds.for_a_raise(limits[name] for name in pins)
    held = [one for one in held if one.package not in (*pins, *free)]
    line = environment.with_followers(line, unseen, free, held)
    if line.command and environment.windows:  # cmd knows no single quotes, and would take > for a redirection
        line = replace(line, command=line.command.replace("'", '"'))
    notes = [fitted.note if fitted else other_side, line.note]
    notes += [advice.toolchain(shown)] if signature.kind in _OF_THE_TOOLKIT else []
    notes += [copies.note(fault.entry, log)] if signature.kind != "stray-launcher" else []
    if line.command and lowered and not fitted:
        notes.append(vintage.later_models(pins, fault.entry))
    if signature.kind == "unsolvable-requirements" and pins:
        notes.insert(
            0, f"Change that requirement to {' '.join(stated.spelled(limits[name]) for name in pins)}."
        )
    notes += _around(fault, line.command, log) if line.command else []
    note = " ".join(filter(None, notes))
    if not signature.remake or not (pins or _make_can_help(fault)) or stated.contradictory(limits):
        return Cure(line.command, note=note)
    extras = {*named, *frames.packages_used(entries), *builds.well_known(log), *(pins if lasting else ())}
    extras |= {name for name in demanded if modules.in_group(name, "stack")}
    extras |= set(modules.packages_named(" ".join(refusals.askers(log)))) if signature.obey else set()
    change = [*signature.change, *(["python"] if line.newer_python else [])]
    shown = {**shown, "python": line.older_python} if line.older_python else shown
    make = advice.make_command(shown, change, extras, limits if lasting else demanded)
    if make and "mmcv-full" in (line.command or ""):
        make = make.replace("'mmcv", "'mmcv-full")
    return Cure(line.command, make, note)
