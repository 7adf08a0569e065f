"""For a name that came and then went: whether the installed release is from before it, or from after."""

from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

from envbuilder.diagnose import history, needs, stated, versions, vintage
from envbuilder.diagnose.ages import Ages, sure
from envbuilder.diagnose.history import Span

Side = Literal["before", "after"]
_NEIGHBOURS = ("transformers", "accelerate", "peft", "trl", "diffusers", "vllm")
_STILL_INSTALLED = 12 * 2023 + 6  # few environments are from before a name that came earlier


def too_early(span: Span, log: str) -> bool:
    """Whether the run's Python, or its date, rules out every release that has dropped the name."""
    if not span.gone:
        return False
    minor, end = int(versions.shown(log).get("python", "").partition(".")[2] or 99), span.run[1]
    later = range(end, len(history.versions(span.package)))
    if all(history.python_floor(span.library, n) > minor for n in later):
        return True
    ran = versions.month(log)
    # A build from the library's repository is a month or two ahead of its release.
    return ran is not None and ran < history.month(span.library, end) - 2


def _of_its_first_months(span: Span, log: str, ages: Ages) -> bool:
    """Whether the libraries around it are no newer than the name. Its first releases then suit them best."""
    months = [one.month for library, one in sure(ages).items() if library in _NEIGHBOURS]
    for library in _NEIGHBOURS:
        if listed := versions.installed(log, library):
            months.append(history.month(library, history.index(library, Version(listed))))
    zoo = span.library in ("transformers", "diffusers")  # the program's model may be a later one
    return bool(months) and not zoo and max(months) <= history.month(span.library, span.run[0])


def _side(span: Span, log: str, ages: Ages) -> Side | None:
    listed = versions.installed(log, span.library)
    known = [Version(listed)] if listed else [one.version for one in ages.get(span.library, ())]
    if known:
        return "before" if known[-1] < Version(span.first) else "after"
    return "before" if too_early(span, log) or _of_its_first_months(span, log, ages) else None


def settled(span: Span, pin: Requirement, log: str, ages: Ages) -> tuple[Requirement, str]:
    """The pin for the side that the log shows. Where it shows none, a note gives the pin for the other.

    `pin` leads to the last release that has the name, which is years too far for an environment from before it came.
    """
    if not span.gone or not span.since or span.library in history.FOLLOW_TORCH:
        return pin, ""
    near = stated.merged([pin, history.capped(Requirement(f"{pin.name}>={span.first}"))])[pin.name]
    near, releases = vintage.for_its_neighbours(near, ages), history.versions(pin.name)
    if [*near.specifier.filter(releases)][-1:] in ([], [*pin.specifier.filter(releases)][-1:]):
        return pin, ""
    if side := _side(span, log, ages):
        return near if side == "before" else pin, ""
    if history.month(span.library, span.run[0]) < _STILL_INSTALLED:
        return pin, ""
    wanted = " ".join(
        repr(stated.spelled(one)) for one in stated.merged([near, *needs.ceilings(near)]).values()
    )
    return pin, f"But if your {pin.name} is older than {span.first}, install {wanted}."
