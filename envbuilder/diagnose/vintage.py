"""Keep a pin to the time of the code around it, where the environment's own files cannot be read."""

import re
from collections import Counter
from collections.abc import Mapping

from packaging.requirements import Requirement
from packaging.version import Version

from envbuilder.diagnose import ages, frames, history, lookup, needs, stated
from envbuilder.diagnose.ages import Ages
from envbuilder.diagnose.entries import LogEntry
from envbuilder.diagnose.history import Span
from envbuilder.diagnose.listings import Release
from envbuilder.diagnose.modules import distribution, in_group

_DEPRECATED_FOR = 6  # months
_TORCH_LAGS = 6  # months by which an environment's torch is often older than its libraries
_NEIGHBOURS_LAG = 2  # and by which its libraries are older than a name that it lacks
_MANY_ARGUMENTS = 6  # and of a long signature, one in so many
_KEPT_NEW = ("transformers", *history.FOLLOW_TORCH)  # an older one loses models, or GPUs
# With no bound these come in today's release, which seldom suits older libraries, or an older torch.
_WITH_EACH_OTHER = ("accelerate", "datasets", "diffusers", "liger_kernel", "peft", "transformers", "trl")
_KEPT_UP_WITH = ("accelerate", "datasets", "peft")  # the others are tried with their newest releases alone
_WITH_TORCH = ("deepspeed", "flash_attn", "torchao")
_MONTHS_AFTER_A_LIBRARY, _MONTHS_AFTER_TORCH = 3, 9


def of_the_caller(span: Span) -> Span:
    """The releases that suit code which uses a dropped name.

    Code that takes a name from its old address is from before the move. A call stops at its first dropped argument.
    It will fail again where the function, shortly before it dropped this one, dropped many others or began to require
    a new one. A member that has got a private twin is only a stand-in.
    """
    function, bracket, _ = span.key.partition("(")
    if not span.gone:
        return span
    if span.key[0] != ":":
        return span if span.library in _KEPT_NEW else lookup.before_its_move(span)
    start, end = span.run
    others = history.matching(span.library, rf"{re.escape(function)}\(!?\w+") if bracket else []
    dropped = Counter(run[1] for one in others if "!" not in one.key for run in one.runs)
    many = max(_MANY_ARGUMENTS, sum(end - 1 in one.indices for one in others) // _MANY_ARGUMENTS)
    breaks = [release for release, count in dropped.items() if count >= many]
    breaks += [one.run[0] for one in others if "!" in one.key]
    if not bracket and (twin := history.find(span.library, span.key.replace(".", "._"))):
        breaks.append(twin.run[0])
    since = history.month(span.library, end) - _DEPRECATED_FOR
    late = [one for one in breaks if start < one < end and history.month(span.library, one) >= since]
    return Span(span.library, span.key, ((start, min(late, default=end)),))


def of_the_asker(span: Span, use: Span) -> Span:
    """The releases that have a new name, from the time at which another library began to use it.

    That library was never tried with the earlier ones, and often declares a floor above them.
    """
    start, end = span.run
    began = history.month(use.library, use.runs[0][0])
    major = [one.partition(".")[0] for one in history.versions(span.package)]
    then = [
        n for n in range(start, end) if history.month(span.library, n) < began and major[n] == major[start]
    ]
    return Span(span.library, span.key, ((max(then, default=start), end),))


def _of_the_time(name: str, dated: Mapping[str, Release]) -> Requirement | None:
    library = history.library_of(name) or ""
    others = _WITH_EACH_OTHER if library in (*_WITH_EACH_OTHER, "deepspeed") else ()
    time = max((dated[one].month for one in others if one in dated and one != library), default=None)
    months = _MONTHS_AFTER_A_LIBRARY
    if library in _WITH_TORCH and "torch" in dated and dated["torch"].month > (time or 0):
        time, months = dated["torch"].month, _MONTHS_AFTER_TORCH
    if not time or (library in dated and dated[library].month >= time):
        return None
    releases = history.versions(name)
    within = [n for n in range(len(releases)) if 0 <= history.month(library, n) - time <= months]
    if not within or within[-1] == len(releases) - 1:
        return None
    return Requirement(f"{name}>={releases[within[0]]},<={releases[within[-1]]}")


def _with_its_module(name: str, entry: LogEntry) -> Requirement | None:
    """The releases up to the last that has the module through which the program entered the library."""
    library, entered = history.library_of(name), frames.library_frames(entry)[:1]
    if not library or [frame.package for frame in entered] != [library]:
        return None
    module = ages.module_of(entered[0]).removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    span = history.find(library, f"{library}.{module}")
    return Requirement(f"{name}=={history.versions(name)[span.run[1] - 1]}") if span and span.gone else None


def _nearest_above(pin: Requirement, dated: Mapping[str, Release]) -> Requirement:
    """Where the library is from before a range, the range's last release is too far."""
    release = dated.get(history.library_of(pin.name) or "")
    floors = [one for one in pin.specifier if one.operator == ">=" and release and release.version not in one]
    if not floors:
        return pin
    return stated.merged([pin, history.capped(Requirement(f"{pin.name}{floors[0]}"))])[pin.name]


def _for_its_asker(pin: Requirement, dated: Mapping[str, Release]) -> Requirement:
    """A floor that a message states, up to the time of the library that states it.

    Libraries keep a floor long after they have outgrown it, and a ceiling near it would lower a release that works.
    """
    library = history.library_of(pin.name) or ""
    if library not in _KEPT_UP_WITH or {one.operator for one in pin.specifier} != {">="}:
        return pin
    others = [one for one in _WITH_EACH_OTHER if one != library]
    rows = (row for one in others for row in history.matching(one, f"[=~]{re.escape(stated.spelled(pin))}"))
    stated_until = min((history.month(row.library, max(row.indices)) for row in rows), default=0)
    time = max((dated[one].month for one in others if one in dated), default=stated_until)
    near = history.capped(pin).specifier
    then = [one for n, one in enumerate(history.versions(pin.name)) if history.month(library, n) <= time]
    far = then and then[-1] in pin.specifier and then[-1] not in near
    return Requirement(f"{pin},<={then[-1]}") if far else pin


def _accepts(library: str, release: int, other: str, at: int, *, of_extras: bool = False) -> bool:
    """Whether a library's release allows that release of the other, and can be imported with it."""
    package = str(distribution(other))
    limits = (
        one for one in history.requirements(library, release, of_extras=of_extras) if one.name == package
    )
    version = history.versions(package)[at]
    return all(version in one.specifier for one in limits) and not needs.unmet(library, other, release, at)


def _refused(other: str, release: Release, library: str) -> set[int]:
    """The releases of a library that another's release, with its extras, does not accept."""
    at, releases = history.index(other, release.version), history.versions(str(distribution(library)))
    return {n for n in range(len(releases)) if not _accepts(other, at, library, n, of_extras=True)}


def _accepted(pin: Requirement, span: Span | None, known: Ages) -> list[Requirement]:
    """The nearest cure that the others accept. If there is none, pip is given those that must follow."""
    if not (taken := needs.newest(history.capped(pin))) or taken[0] in history.FOLLOW_TORCH:
        return [pin]
    library, release = taken
    others = {other: found for other, found in known.items() if other != library}
    objections = {
        other: _refused(other, found[0], library) & _refused(other, found[-1], library)
        for other, found in others.items()
    }
    releases = history.versions(pin.name)
    cures = {n for n, version in enumerate(releases) if version in pin.specifier}
    missed = span if span and span.library == library else None
    if not (good := (cures | missed.indices if missed else cures).difference(*objections.values())):
        objectors = (other for other in needs.FOLLOWERS if release in objections.get(other, ()))
        return [pin, *(Requirement(str(distribution(one))) for one in objectors)]
    best = min(good, key=lambda n: abs(n - release))
    if (
        missed and not missed.gone
    ):  # the library lags, and the others were tried with its releases of their time
        time = max((found[0].month for other, found in others.items() if other != "torch"), default=0)
        major = (n for n in good if releases[n].partition(".")[0] == releases[best].partition(".")[0])
        best = max([best, *(n for n in major if history.month(library, n) < time)])
    if best == release:
        return [pin]
    first = min(n for n in good if good.issuperset(range(n, best))) if best > release else best
    within = f">={releases[first]},<={releases[best]}" if first < best else f"=={releases[best]}"
    return [Requirement(pin.name + within)]


def suited(
    pins: Mapping[str, Requirement],
    entry: LogEntry,
    span: Span | None,
    known: Ages,
    demanded: Mapping[str, Requirement],
) -> dict[str, Requirement]:
    """The pins, moved to suit the releases that a traceback shows. `span` is the name that was missing."""
    dated, found = ages.sure(known), list[Requirement]()
    for name, pin in pins.items():
        if name in demanded or pin.extras:
            found.append(_for_its_asker(pin, dated))
        elif pin.specifier:
            found += _accepted(_for_its_asker(_nearest_above(pin, dated), dated), span, known)
        elif in_group(name, "for_one_torch"):
            found.append(pin)  # the installed torch picks its release
        else:
            found.append(_of_the_time(name, dated) or _with_its_module(name, entry) or pin)
    return stated.merged(found)


def lost_model(pins: Mapping[str, Requirement], entry: LogEntry) -> Span | None:
    """A model in the traceback that came after every release which the pin of transformers allows."""
    taken = needs.newest(pins["transformers"]) if "transformers" in pins else None
    names = [name for frame in entry.frames for name in re.findall(r"transformers/models/(\w+)/", frame.path)]
    names += re.findall(r"Failed to import transformers\.models\.(\w+)\.", entry.text)
    spans = (history.find("transformers", f"transformers.models.{name}") for name in names)
    return next((span for span in spans if span and taken and span.runs[0][0] > taken[1]), None)


def later_models(pins: Mapping[str, Requirement], entry: LogEntry) -> str:
    """A warning for pins that lower transformers, where the traceback does not show the model."""
    shown = any(re.search(r"transformers(?:/models|_modules)/", frame.path) for frame in entry.frames)
    if shown or not (taken := needs.newest(pins["transformers"])):
        return ""
    year, month = divmod(history.month(*taken) - 1, 12)
    return f"That transformers has no model from after {year}-{month + 1:02}: for a later one, update the code instead."


def for_torch(pin: Requirement, torch: str) -> Requirement:
    """Without the last releases of a range, if they could not be imported with the log's torch and others could."""
    library = history.library_of(pin.name)
    if not torch or not library or library in history.FOLLOW_TORCH or not pin.specifier:
        return pin
    releases, at = history.versions(pin.name), history.index("torch", Version(torch))
    within = [n for n, version in enumerate(releases) if version in pin.specifier]
    good = [n for n in within if not needs.unmet(library, "torch", n, at)]
    if not good or good[-1] == within[-1]:
        return pin
    return stated.merged([pin, Requirement(f"{pin.name}<={releases[good[-1]]}")])[pin.name]


def for_any_torch(pin: Requirement) -> Requirement:
    """An upgrade without its last releases, if they need a newer torch than is likely. The log shows none."""
    library, releases = history.library_of(pin.name) or "", history.versions(pin.name)
    within = [n for n, version in enumerate(releases) if version in pin.specifier]
    if not within or library in (*history.FOLLOW_TORCH, "vllm"):  # that brings its own
        return pin
    likely = history.month(library, within[0]) - _TORCH_LAGS
    torches = (
        version
        for at, version in enumerate(history.versions("torch"))
        if history.month("torch", at) >= likely and not needs.unmet(library, "torch", within[0], at)
    )
    return for_torch(pin, next(torches, ""))


def for_its_neighbours(pin: Requirement, known: Ages) -> Requirement:
    """An upgrade without its last releases, if they need newer libraries than an environment from before it has.

    Such a release fails to import, or has pip take today's release of what it needs.
    """
    library, releases = history.library_of(pin.name) or "", history.versions(pin.name)
    within = good = [n for n, version in enumerate(releases) if version in pin.specifier]
    if not within or library not in _WITH_EACH_OTHER:
        return pin
    for other in (one for one in _WITH_EACH_OTHER if one != library and one not in known):
        recent = (
            at
            for at in range(len(history.versions(str(distribution(other)))))
            if history.month(other, at) >= history.month(library, within[0]) - _NEIGHBOURS_LAG
        )
        if (at := next((at for at in recent if _accepts(library, within[0], other, at)), None)) is not None:
            good = [n for n in good if _accepts(library, n, other, at)]
    if good[-1] == within[-1]:
        return pin
    ceiling = Span(library, "", ((good[0], good[-1] + 1),)).until()
    return stated.merged([pin, Requirement(ceiling)])[pin.name]


def torch_with(triton: Span) -> str | None:
    """A requirement for the first releases of torch that bring a triton with that name."""
    releases = history.versions("triton")
    for at, version in enumerate(history.versions("torch")):
        wanted = (one for one in history.requirements("torch", at) if one.name == "triton")
        if any(releases[n] in one.specifier for one in wanted for n in triton.indices):
            return f"torch>={version}"
    return None
