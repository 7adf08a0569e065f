"""A missing module, name, attribute or argument, explained by the releases that have it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from envbuilder.diagnose import frames, history, versions
from envbuilder.diagnose.entries import Frame, LogEntry
from envbuilder.diagnose.history import Span

_NAMES = (
    re.compile(r"cannot import name '(?P<name>\w+)' from '(?P<module>[\w.]+)'"),
    re.compile(r"(?<!initialized )module '?(?P<module>[\w.]+)'? has no attribute '?(?P<name>\w+)"),
    re.compile(r"No module named '?(?P<module>[\w.]+)\.(?P<name>\w+)"),
)
_MODEL_TYPE = re.compile(r"has model type `?([\w-]+)`? but Transformers|^KeyError: '([\w-]+)'")
_ATTRIBUTE = re.compile(r"(?:'(\w+)' object|type object '(\w+)'|: (\w+)) has no attribute '?(\w+)")
_CALL = re.compile(
    r"TypeError: (?:[\w.<>]+\.(?=\w+\.))?(?:(?P<owner>\w+)\.)?(?P<function>\w+)\(\) "
    r"(?:got an unexpected keyword argument '(?P<argument>\w+)'|takes [\w ]+ positional arguments? but)"
)
_BASES = re.compile(
    r"(?<=\w)(?=((?:[A-Z]\w*)?(?:Trainer|TrainingArguments))$)"
)  # of MyGRPOTrainer: GRPOTrainer, Trainer
_FLAG = re.compile(r"not used by the HfArgumentParser: \['(?:--)?(\w+)")
_FOLLOW_TORCH = (
    "torch",
    "triton",
    "torchvision",
)  # moving one of these moves gigabytes, so the other side gives way


@dataclass(frozen=True)
class Clash:
    kind: str
    cause: str
    advice: str
    pins: tuple[str, ...]


def _side(frame: Frame | None) -> str:
    return (frame and frame.package) or "the program"


def _asker(entry: LogEntry, library: str) -> Frame | None:
    """The last frame outside the library."""
    return next((f for f in reversed(frames.callers(entry)) if f.package != library), None)


def _nearest_first(entry: LogEntry) -> Iterator[str]:
    seen = [frame.package for frame in reversed(entry.frames) if frame.package in history.libraries()]
    yield from map(str, dict.fromkeys([*seen, *history.libraries()]))


def _dotted(entry: LogEntry) -> Span | None:
    for pattern in _NAMES:
        if found := pattern.search(entry.text):
            return history.find(found["module"].partition(".")[0], f"{found['module']}.{found['name']}")
    return None


def _model(entry: LogEntry) -> Span | None:
    found = _MODEL_TYPE.search(entry.text)
    if found and (found[1] or any("configuration_auto" in frame.path for frame in entry.frames[-1:])):
        return history.find("transformers", f"transformers.models.{(found[1] or found[2]).replace('-', '_')}")
    return None


def _flag(entry: LogEntry) -> Span | None:
    found = _FLAG.search(entry.text)
    return history.find("transformers", f":TrainingArguments.__init__({found[1]}") if found else None


def _member(entry: LogEntry) -> Span | None:
    if entry.error != "AttributeError" or not (found := _ATTRIBUTE.search(entry.text)):
        return None
    owner = found[1] or found[2] or found[3]
    for name in (owner, *_BASES.findall(owner)):
        for library in _nearest_first(entry):
            span = history.find(library, f":{name}.{found[4]}")
            # Inside its own library, it is an object that was never set up, not another release.
            if span and len(span.runs) <= 2 and _side(next(reversed(frames.callers(entry)), None)) != library:
                return span
    return None


def _argument(entry: LogEntry, call: re.Match[str]) -> Span | None:
    """Before Python 3.10 the message names no class, so the traceback must."""
    owners = [call["owner"]] if call["owner"] else re.findall(r"\b[A-Z]\w+", frames.last_source(entry))
    keys = [f":{owner}.{call['function']}({call['argument']}" for owner in owners]
    keys += [] if call["owner"] else [f":{call['function']}({call['argument']}"]
    for library in _nearest_first(entry):
        if span := next(filter(None, (history.find(library, key) for key in keys)), None):
            return span
    if call["owner"] or "_" not in call["argument"] or call["function"] == "forward":
        return None
    ending = re.escape(f".{call['function']}({call['argument']}")
    spans = (
        span for library in _nearest_first(entry) for span in history.matching(library, rf":\w+{ending}")
    )
    return min(spans, key=lambda span: len(span.key), default=None)


def _override(entry: LogEntry, call: re.Match[str]) -> Clash | None:
    """A library has begun to pass an argument to a method that someone else's class overrides."""
    caller = next(reversed(frames.callers(entry)), None)
    library, function = _side(caller), call["function"]
    if function == "__init__" or library in _FOLLOW_TORCH:
        return None
    argument = call["argument"] or r"\w+"
    hooks = rf":\*\.{function}\({argument}" if call["argument"] else rf":Trainer\.{function}\(\w+"
    new = [span for span in history.matching(library, hooks) if span.before() and not span.gone]
    if not new:
        return None
    span = min(new, key=lambda one: (one.key.partition("(")[2] not in frames.last_source(entry), one.runs))
    name, lower = span.key.partition("(")[2], str(span.before())
    cause = f"{library} passes `{name}` to {function} from {span.first}, and this override does not take it."
    others = (
        history.find(one, f":{call['owner']}.{function}({name}")
        for one in history.libraries()
        if one != library
    )
    if newer := next((one for one in others if one and not one.gone), None):
        advice = f"Lower {library}, or raise {newer.library} ({newer.having()})."
    else:
        advice = f"Lower {library}, or add the argument to the override."
    return Clash("outdated-override", cause, advice, (lower,))


def _clash(span: Span, asker: str) -> Clash:
    library = span.library
    name = span.key.lstrip(":").replace(".__init__", "") + ("=...)" if "(" in span.key else "")
    if span.gone:
        held = f"had from {span.since} and dropped" if span.since else "dropped"
        cause = f"{asker} needs {name}, which {library} {held} in {span.gone}."
    else:
        cause = f"{asker} needs {name}, which {library} has from {span.first}."
    use = history.find(asker, f">{span.key}")
    other = use and (use.after() if span.gone else use.before())
    if span.gone and library in _FOLLOW_TORCH and frames.distribution(asker):
        other = other or frames.distribution(asker)  # a newer release may still name it, as a fallback
    verb, opposite = ("Lower", "raise") if span.gone else ("Raise", "lower")
    if other and library in _FOLLOW_TORCH:
        advice, pin = f"{opposite.title()} {asker}, or {verb.lower()} {library} ({span.having()}).", other
    else:
        second = "update the program" if asker == "the program" else f"{opposite} {asker}"
        second = f"another {asker}" if span.gone and span.since and asker != "the program" else second
        advice, pin = f"{verb} {library}, or {second}{f' ({other})' if other else ''}.", span.having()
        if span.gone and span.since:
            advice = (
                f"Install a release of {library} in between, or {second}{f' ({other})' if other else ''}."
            )
        elif span.gone and library in _FOLLOW_TORCH:
            advice = f"Best update the code that uses it: an older {library} means an older stack."
    kind = "removed-api" if asker == "the program" else "package-clash"
    return Clash(kind, cause.replace("the program", "The program"), advice, (pin,))


def explain(entry: LogEntry, log: str) -> Clash | None:
    """None where the name never came or went, or where the log shows a release that has it."""
    call = _CALL.search(entry.text)
    if call and (override := _override(entry, call)):
        return override
    if span := _model(entry):
        cause = f"transformers knows the model type {span.key.rpartition('.')[2]} from {span.first}."
        return Clash("version-requirement", cause, "Raise transformers.", (span.having(),))
    dotted = _dotted(entry)
    span = (
        dotted
        or _member(entry)
        or _flag(entry)
        or (_argument(entry, call) if call and call["argument"] else None)
    )
    if not span or span.includes(versions.installed(log, span.library)):
        return None
    last = next(reversed(frames.callers(entry)), None)
    if dotted and last and last.package == span.library and last.function == "<module>":
        cause = f"{span.library} cannot import its own {span.key}: files or loaded modules of two releases are mixed."
        return Clash(
            "mixed-releases",
            cause,
            "Restart Python, or the notebook's kernel. If that fails, reinstall it.",
            (),
        )
    lazy = frames.lazy_importer(entry)
    return _clash(span, lazy if lazy and lazy != span.library else _side(_asker(entry, span.library)))
