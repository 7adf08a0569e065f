"""A subclass that was written for another release of its parent's library."""

import re

from envbuilder.diagnose import ages, frames, history, lookup
from envbuilder.diagnose.entries import LogEntry
from envbuilder.diagnose.history import Clash, Span

_LIGHTNING_HOOK = re.compile(r"(?:on|configure)_\w+|(?:optimizer|lr_scheduler|training)_step")
_MODEL_FILE = re.compile(r"transformers/models/\w+/modeling_(\w+)\.py")
_SLIPS = ("AttributeError", "KeyError", "TypeError")


def _outgrown(entry: LogEntry) -> Clash | None:
    """A library misses an attribute of its own: someone's subclass or copy of its class dates from before that."""
    found = lookup.ATTRIBUTE.search(entry.text) if entry.error == "AttributeError" else None
    library = lookup.side(next(reversed(frames.callers(entry)), None))
    if not found:
        return None
    owner = found[1] or found[2] or found[3]
    # A model's methods set these for transformers' own use.
    own_value = found[4].count("_") > 2 and history.find("transformers", f":PreTrainedModel.{found[4]}=")
    library = "transformers" if own_value and not entry.frames else library
    if library not in ("transformers", "trl"):
        return None
    bases = [
        name
        for name in (owner, *lookup.BASES.findall(owner))
        if name.endswith(("Trainer", "TrainingArguments"))
    ]
    bases += (
        ["PreTrainedModel"] if own_value or re.search(r"(?:Model|ForCausalLM|Generation)$", owner) else []
    )
    if owner.endswith("Config") and (model := _MODEL_FILE.search(str(frames.raiser(entry)))):
        bases += [
            one.key[1:]
            for one in history.matching(library, rf":(?i:{model[1]})Config")
            if one.key[1:] != owner
        ]
    spans = (history.find(library, f":{name}.{found[4]}") for name in bases)
    span = next((one for one in spans if one and one.since), None)
    if (
        span
        and span.key.startswith(":PreTrainedModel")
        and f"self.{found[4]}" not in frames.last_source(entry)
        and not own_value
    ):
        return None  # it may be no PreTrainedModel at all
    if not span or not (lower := span.before()):
        return None
    cause = (
        f"{library} sets `{found[4]}` from {span.first}, and this {owner} was written for an older release."
    )
    return Clash("outdated-override", cause, f"Lower {library}, or update that class.", (lower,))


def _saved_earlier(entry: LogEntry) -> Clash | None:
    """An object of a library's own class lacks an attribute that its constructor sets: an older release made it."""
    found = lookup.ATTRIBUTE.search(entry.text) if entry.error == "AttributeError" else None
    library = lookup.side(next(reversed(frames.callers(entry)), None))
    if not found or library in history.FOLLOW_TORCH or f"self.{found[4]}" not in frames.last_source(entry):
        return None
    span = history.find(library, f":{found[1]}.{found[4]}")
    if (
        not span
        or not span.since
        or not (lower := span.before())
        or frames.callers(entry)[-1].function != "forward"
    ):
        return None
    cause = (
        f"{library} sets `{found[4]}` from {span.first}, and this {found[1]} was made by an older release."
    )
    return Clash(
        "outdated-override", cause, f"Lower {library}, or build the object anew and load its state.", (lower,)
    )


def _ahead(library: str, call: re.Match[str]) -> Clash | None:
    """An override no longer takes an argument that the installed library still passes."""
    span = history.find(library, f":Trainer.{call['function']}({call['argument']}")
    subclass = lookup.BASES.search(call["owner"] or "") and not history.find(library, f":{call['owner']}")
    if not subclass or not span or not span.gone or not (later := span.after()):
        return None
    name, function = call["argument"], call["function"]
    cause = f"{library} passes `{name}` to {function} before {span.gone}, and this override is newer."
    return Clash(
        "outdated-override", cause, f"Raise {library}, or add the argument to the override.", (later,)
    )


def _override(entry: LogEntry, call: re.Match[str]) -> Clash | None:
    """A library has begun to pass an argument to a method that someone else's class overrides."""
    caller = next(reversed(frames.callers(entry)), None)
    library, function = lookup.side(caller), call["function"]
    if caller and call["argument"] and entry.frames[-1].function == "_call_impl":
        function = "forward"  # a layer's, under the name of the function that was patched in
    owner = call["owner"] or ""
    generating = owner.endswith("ForCausalLM") and call["argument"] in ("cache_position", "logits_to_keep")
    hook = owner.endswith(("Trainer", "Tokenizer")) or bool(re.match("_[^_]", function) and call["argument"])
    if not caller and (generating or hook):
        hooked = (
            one for one in history.libraries() if history.find(one, f":*.{function}({call['argument']}")
        )
        library = (
            "transformers"
            if generating or function[0] != "_" or owner.endswith("Trainer")
            else max(hooked, key="transformers".__eq__, default="")
        )
    spelled_out = f"{call['argument']}=" in frames.last_source(entry)
    if not library or function == "__init__" or (library in history.FOLLOW_TORCH and not spelled_out):
        return None
    argument = call["argument"] or r"\w+"
    hooks = rf":\*\.{function}\({argument}" if call["argument"] else rf":Trainer\.{function}\(\w+"
    new = [span for span in history.matching(library, hooks) if span.before() and not span.gone]
    new = new or [span for span in history.matching(library, hooks) if span.since and not call["argument"]]
    if not new:
        return _ahead(library, call)
    span = min(new, key=lambda one: (one.key.partition("(")[2] not in frames.last_source(entry), one.runs))
    name, lower = span.key.partition("(")[2], str(span.before())
    cause = f"{library} passes `{name}` to {function} from {span.first}, and this override does not take it."
    if library in history.FOLLOW_TORCH:
        return Clash("outdated-override", cause, f"Add `{name}` to the override's arguments.", ())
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


def _demanding(entry: LogEntry) -> Clash | None:
    """An override requires an argument that the installed library does not pass."""
    if not (call := lookup.REQUIRED.search(entry.text)) or call["function"] in ("__init__", "forward"):
        return None
    caller, function = next(reversed(frames.callers(entry)), None), call["function"]
    library = (
        caller.package if caller else "pytorch_lightning" if _LIGHTNING_HOOK.fullmatch(function) else None
    )
    name = re.findall(r"\w+|$", call["names"])[0]
    if not library or library in history.FOLLOW_TORCH or history.find(library, f":{call['owner']}"):
        return None
    span = history.find(library, f":*.{function}({name}")
    if not span or not (span.gone or span.since):
        return None
    when, verb = (f"before {span.gone}", "Lower") if span.gone else (f"from {span.first}", "Raise")
    cause = f"{library} passes `{name}` to {function} {when}, and this override requires it."
    advice = f"{verb} {library}, or give the argument a default."
    return Clash("outdated-override", cause, advice, (span.having(),))


def either_way(entry: LogEntry, span: Span) -> Clash | None:
    """A subclass lacks a newer attribute, and no frame shows whether it or its parent wanted that."""
    found = lookup.ATTRIBUTE.search(entry.text)
    if not found or span.gone or not (owner := found[1]) or found[4] in frames.last_source(entry):
        return None
    subclass = lookup.BASES.search(owner) and not span.key.startswith(f":{owner}.")
    # Programs also copy a trainer under its own name.
    if not subclass and (entry.frames or not owner.endswith("Trainer") or span.library != "transformers"):
        return None
    cause = f"{span.library} sets `{found[4]}` from {span.first}, and {owner} was written for the other side of that."
    newer = f"If {span.library} is {span.first} or later, install {span.before()}."
    advice = f"{newer} If it is older, install {span.having()}."
    return Clash("outdated-override", cause, advice, ())


def copied_loop(entry: LogEntry) -> Clash | None:
    """A program's copy of the Trainer's private loop has not prepared what a newer Trainer's own methods expect."""
    own = [frame for frame in entry.frames if frame.package is None][-1:]
    below = frames.library_frames(entry)
    if (
        entry.error not in _SLIPS
        or [frame.function for frame in own] != ["_inner_training_loop"]
        or not below
    ):
        return None
    in_trainer = all(frame.path.endswith("transformers/trainer.py") for frame in below)
    if not in_trainer or below[-1].raises or "self." not in below[-1].source:
        return None
    cause = "The program has its own copy of the Trainer's loop, from an older transformers."
    lower = ages.before_its_line(below[-1])
    return (
        Clash("outdated-override", cause, "Lower transformers, or update the copy.", (lower,))
        if lower
        else None
    )


def explain(entry: LogEntry) -> Clash | None:
    call = lookup.CALL.search(entry.text)
    return _override(entry, call) if call else _demanding(entry) or _outgrown(entry) or _saved_earlier(entry)
