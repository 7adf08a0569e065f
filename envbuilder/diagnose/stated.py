"""What a log says itself: the versions that it demands, and the remedy in an error's own message."""

import re
from collections.abc import Iterable
from itertools import combinations

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from envbuilder.diagnose import modules
from envbuilder.diagnose.signatures import folded, places

_NAME = r"[A-Za-z][\w.-]{0,60}(?:\[[\w,-]{1,60}\])?"
_VERSION = r"v?\d{1,4}(?:\.\d{1,4}){0,3}(?:\.\*|\.?(?:post|rc|dev|a|b)\d{1,4})?"
_CLAUSE = rf"(?:[<>=!~]=|[<>]) ?{_VERSION}"
_RANGE = rf"{_CLAUSE}(?:(?:, ?| and ){_CLAUSE}){{0,5}}"
_MARKER = r"(?:\{[^{}]{1,200}\})?"  # as uv writes one
_LIMITED = rf"(?P<name>{_NAME}){_MARKER}`? ?\(?(?P<range>{_RANGE})"
# For each word, what demands a version wherever in a log it stands.
_DEMANDS = {
    "is required for a normal": rf"(?<![\w.-]){_LIMITED} is required for a normal",
    "but you have": rf"(?:requires|has requirement) {_LIMITED}(?:\+\w+)?(?:;[^,]{{0,200}})?, but you have",
    "depends on": rf"depends\son\s{_LIMITED}",
}
_ASKS = re.compile(
    rf"(?i)(?:requires?|required:?|install|upgrade|needs?|use|to|have|with|and)\W{{1,3}}{_LIMITED}"
)
_AT_LEAST = (
    rf"upgrade (?P<name>{_NAME}) to (?:at least |version |>= ?)*(?P<version>{_VERSION})",
    rf"incompatible version of (?P<name>{_NAME}?)\. .{{0,80}}?only versions? (?:above|>=?) ?(?P<version>{_VERSION})",
    rf"(?P<name>{_NAME})`? (?:version )?(?P<version>\d+\.\d+[.\d]*) or (?:higher|later|newer|above)",
    rf"(?P<name>{_NAME})`? (?:version )?(?:must be|should be|to be|of) (?:at least |>= ?)(?P<version>{_VERSION})",
)
_RANGED = re.compile(rf"(?i)(?:requires|needs) (?P<name>{_NAME}) version (?P<range>{_RANGE})")
_SUPPORTED = re.compile(
    rf"(?P<name>{_NAME}) version (?P<found>{_VERSION})\S* (?:is )?not supported\. "
    r".{0,20}supported versions are (?P<listed>[\d., and]+)"
)
_ASSERTED = re.compile(
    rf"assert (?:[\w.]+\()?(?P<name>\w+)\.__version__\)? (?P<sign>[<>=]=|[<>]) "
    rf"(?:[\w.]+\()?[\"'](?P<version>{_VERSION})[\"']"
)
_INSTALL = re.compile(
    rf"pip3? install ((?:(?:-U|--upgrade|--no-cache-dir|--no-deps|--force-reinstall|-i \S+) )*"
    rf"(?:['\"]?{_NAME}(?:{_RANGE})?['\"]?)(?![\w+:/])(?: -U| --upgrade)?)"
)
_NOT_OFFERED = re.compile(
    rf"satisfies the requirement (?P<name>{_NAME})==(?P<version>\d{{1,4}}(?:\.\d{{1,4}}){{0,3}}).{{0,200}}? "
    r"\(from versions:(?P<offered>[^)]*)"
)
_NOT_FOUND = re.compile(
    rf"(?:The |Requirement\.parse\()'(?P<name>{_NAME})(?P<range>(?:{_RANGE})?)'(?: distribution was not found|\))"
)
_SENTENCE = re.compile(r"(?<=[.!?]) (?=[A-Z])")
_REMEDY = re.compile(
    r"(?i)^(?:please|try|consider|set|use|pass|either|to (?:fix|avoid|use)|make sure|ensure)\b"
    r"|\byou (?:should|must|can|need to|have to)\b|\bplease\b|\b(?:valid|supported|allowed|available) [\w ]{1,40} are\b"
)
_NO_REMEDY = re.compile(
    r"(?i)issue|report|CUDA_LAUNCH_BLOCKING|TORCH_USE_CUDA_DSA|TORCH_LOGS|https?:|traceback"
)
_ALIASES = {"pytorch": "torch", "flash-attention": "flash-attn"}
_MOST = 40


def _requirement(name: str, within: str = "") -> Requirement | None:
    try:
        found = Requirement(
            name.rstrip(".") + within.replace(" and ", ",").replace("v", "", within.count("=v"))
        )
    except InvalidRequirement:
        return None
    found.name = _ALIASES.get(found.name.lower(), canonicalize_name(found.name))
    return None if found.name == "python" else found


def _possible(within: SpecifierSet) -> bool:
    """Whether any version is within it: one of the bounds, or one just beside a bound."""
    bounds = [clause.version.removesuffix(".*") for clause in within]
    tried = ["0", *bounds, *(f"{bound}.0.0.1" for bound in bounds if bound.replace(".", "").isdigit())]
    return any(within.contains(version, prereleases=True) for version in tried)


def merged(requirements: Iterable[Requirement | None]) -> dict[str, Requirement]:
    """One for each package, with every limit on it. The limits may leave no version."""
    found: dict[str, Requirement] = {}
    for one in filter(None, requirements):
        both = found.setdefault(canonicalize_name(one.name), Requirement(str(one)))
        both.specifier &= one.specifier
        both.extras |= one.extras
    return found


def spelled(requirement: Requirement) -> str:
    """As people write it: an exact version alone, or the floor and then the ceiling."""
    clauses = sorted(set(map(str, requirement.specifier)), reverse=True)
    for sign, strictest in ((">", max), ("<", min)):
        bounds = [clause for clause in clauses if clause[0] == sign]
        kept = strictest(
            bounds, key=lambda c: (Version(c.lstrip("<>=")), ("=" in c) == (sign == "<")), default=""
        )
        clauses = [clause for clause in clauses if clause[0] != sign or clause == kept]
    exact = [clause for clause in clauses if clause.startswith("==") and "*" not in clause]
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return requirement.name + extras + ",".join(exact[:1] or clauses)


def contradictory(requirements: dict[str, Requirement]) -> list[str]:
    return [name for name, one in requirements.items() if not _possible(one.specifier)]


def demands(log: str) -> dict[str, Requirement]:
    """From failed version checks, and from pip's and uv's reports of a conflict."""
    lower, found = folded(log), dict[tuple[str, str], None]()
    for word, expression in _DEMANDS.items():
        for place in places(lower, word.encode()):
            near = " ".join(log[max(place - 300, 0) : place + 200].split())
            for one in re.finditer(expression, near):
                if (one.start() and one.end() < len(near)) or len(log) < place + 200 or place < 300:
                    found[one["name"], one["range"]] = None
    return merged(_requirement(*pair) for pair in list(found)[:_MOST])


def asked(message: str) -> dict[str, Requirement]:
    """What an error tells its reader to install. A name with no `pip install` before it must be a known package's."""
    message = message[:5000]
    message = message.partition("Cannot install ")[0]  # pip lists there what it has tried
    wanted = (*_ASKS.finditer(message), *_NOT_FOUND.finditer(message), *_RANGED.finditer(message))
    named = [_requirement(one["name"], one["range"]) for one in wanted]
    for expression in _AT_LEAST:
        named += [
            _requirement(one["name"], f">={one['version']}") for one in re.finditer(expression, message)
        ]
    named += [_requirement(one["name"], one["sign"] + one["version"]) for one in _ASSERTED.finditer(message)]
    for one in _SUPPORTED.finditer(message):
        listed = sorted(map(Version, re.findall(r"\d+(?:\.\d+)+", one["listed"])))
        older = [version for version in listed if version < Version(one["found"].removesuffix(".*"))]
        named += [_requirement(one["name"], f"=={nearest}") for nearest in older[-1:] or listed[:1]]
    named += [_requirement(name) for name in re.findall(r"[Pp]lease install (?:the )?[`']?([\w-]+)", message)]
    named = [one for one in named if one and modules.distribution(one.name.replace("-", "_"))]
    for line in _INSTALL.findall(message):
        word = next(word for word in line.replace(", ", ",").split() if word[0] != "-" and "://" not in word)
        named.append(_requirement(word.strip("'\"")))
    return merged(named)


def in_the_way(message: str) -> str | None:
    """The package that an error says to uninstall before another is installed."""
    found = re.search(rf"pip3? uninstall (?:-y )?({_NAME})\W.{{0,40}}pip3? install ({_NAME})", message[:5000])
    return found[1] if found and found[1] != found[2] and not found[2].startswith("-") else None


def collected(log: str, name: str) -> Requirement | None:
    """The range in which an install that has failed was asked for a package."""
    near = (log[place : place + 200] for place in places(folded(log), f"collecting {name}".encode()))
    found = (re.match(rf"Collecting {_LIMITED}", text) for text in near)
    return merged(_requirement(one["name"], one["range"]) for one in found if one).get(name)


def nearest_offered(message: str) -> Requirement | None:
    """Where pip has no such release, and lists those that it has: the next one of them."""
    found = _NOT_OFFERED.search(message[:20_000])
    if not found:
        return None
    listed = re.findall(r"(?<= )\d+(?:\.\d+)*(?=,|$)", found["offered"])
    wanted = Version(found["version"])
    later = [version for version in listed if Version(version) >= wanted]
    return _requirement(found["name"], f"=={later[0]}") if later else None


def unoffered(log: str) -> str | None:
    """The way out where the trouble is no pin of the user's."""
    if found := re.search(
        rf"the requirement ({_NAME})[^\n(]{{0,200}}\(from ({_NAME})[^\n()]{{0,200}}\) \(from versions: \d",
        log,
    ):
        return (
            f"{found[2]} pins a {found[1]} that has no wheel for this Python and platform."
            f" Use another release of {found[2]}, or another Python."
        )
    bare = re.search(rf"the requirement ({_NAME}).{{0,200}}\(from versions: none\)", log)
    # pip has tried release after release of one package, and each wanted only some release of one other.
    tried = re.findall(rf"depends on ({_NAME})(?:>=\S+)?(?:\s|$)", log)
    alone = len(set(tried)) == 1 and len(tried) == log.count("depends on") > 2 and len(set(askers(log))) == 1
    if name := (bare and bare[1]) or (alone and tried[0]):
        return (
            f"The index has no {name} for this Python and platform. Use a Python for which it has wheels, most often an"
            " older one, on 64-bit Linux. If you gave an index, check its URL: PyTorch's are like"
            " https://download.pytorch.org/whl/cu126."
        )
    return None


def remedy(message: str) -> str | None:
    """The sentences in which an error says what to do, unless that is to debug or to report it."""
    sentences = _SENTENCE.split(message.partition(": ")[2][:2000])
    kept = [one for one in sentences if _REMEDY.search(one) and not _NO_REMEDY.search(one) and len(one) < 300]
    return " ".join(kept[:2]) or None


def askers(log: str) -> list[str]:
    """The packages that make the demands in a report of a conflict."""
    lower = folded(log)
    near = (
        log[max(place - 100, 0) : place]
        for word in (b" requires ", b" depends on ")
        for place in places(lower, word)
    )
    return [found[1] for text in near if (found := re.search(rf"({_NAME})(?: |==){_VERSION}$", text))]


def conflict(log: str, limits: Requirement) -> str:
    """The way out of limits that leave no version, with the two packages that disagree if the log names them."""
    demand = re.compile(
        rf"({_NAME})(?: |[>=]=)(\d\S{{0,30}}) (?:requires|depends on) {re.escape(limits.name)}{_MARKER}({_RANGE})"
    )
    near = (log[max(place - 100, 0) : place + 150] for place in places(folded(log), limits.name.encode()))
    sides = list(dict.fromkeys(side for text in near for side in demand.findall(text)))[:_MOST]
    for first, second in combinations(sides, 2):
        both = merged(_requirement(limits.name, side[2]) for side in (first, second))
        if contradictory(both):
            needs = " and ".join(
                f"{name} {version} needs {limits.name}{within}" for name, version, within in (first, second)
            )
            return f"{needs}. Unpin or drop one of the two, so that it can follow the other's {limits.name}."
    return f"No {limits.name} meets all of {limits.specifier}: move a package that asks for it."
