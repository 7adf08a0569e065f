"""A missing module, name, attribute or argument, explained by the releases that have it."""

import re
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.version import Version

from envbuilder.diagnose import (
    ages,
    calls,
    frames,
    history,
    lookup,
    modules,
    needs,
    sides,
    subclasses,
    successors,
    versions,
    vintage,
)
from envbuilder.diagnose.entries import Frame, LogEntry
from envbuilder.diagnose.history import Clash, Span

_UNDEFINED = re.compile(r"NameError: name '(\w+)' is not defined")
_REGISTERED = re.compile(r"'([\w-]+)' is already used by a Transformers config")
_FIRST_WITH_TRITON = "torch>=2.0.0"
_FORESIGHT = 12  # months. A library may use a name of another's repository before that is released.
_MOST_NAMED = 3
_PATCHES = "unsloth"  # it rewrites other libraries' source, and only its newest release follows theirs


def _taken_name(entry: LogEntry) -> Clash | None:
    found = _REGISTERED.search(entry.text)
    span = (
        history.find("transformers", f"transformers.models.{found[1].replace('-', '_')}") if found else None
    )
    if not span or not (lower := span.before()):
        return None
    cause = f"transformers has its own {span.key.rpartition('.')[2]} from {span.first}, so no other can be registered."
    return Clash(
        "known-clash", cause, "Lower transformers, or raise the package that registers it.", (lower,)
    )


def _knows(library: str, name: str) -> bool:
    return bool(history.find(library, f"{library}.{name}") or history.find(library, f":{name}"))


def _never_imported(entry: LogEntry) -> Clash | None:
    """A library imports a name only where its package is installed and new enough, and uses it regardless."""
    found, asker = _UNDEFINED.search(entry.text), lookup.side(frames.raiser(entry))
    if found and not entry.frames and _knows("accelerate", found[1]) and found[1] != "Accelerator":
        asker = "transformers"  # which imports these only from a recent accelerate
    if not found or asker == "the program" or asker.startswith(_PATCHES):
        return None
    uses = history.matching(asker, rf">\w+(?:\.\w+)*\.{found[1]}")
    module = found[1] if modules.distribution(found[1]) else uses and uses[0].key[1:].partition(".")[0]
    if not module and not re.fullmatch("[a-z]+", found[1]):  # every library has a `logger`
        module = next((one for one in lookup.TOPS if _knows(one, found[1])), None)
    if not module or module in (asker, "torch"):
        return None
    cause = f"{asker} takes `{found[1]}` from {module}, which is missing or too old for it."
    return Clash("undefined-name", cause, f"Install or raise {module}.", (str(modules.distribution(module)),))


def _optional(span: Span) -> Clash | None:
    """A library defines the name only if it finds another package, in most of the releases that have it."""
    for guard in history.matching(span.library, rf"\?{re.escape(span.key)}:\w+"):
        if 2 * len(guard.indices) > len(span.indices) and not span.gone:
            other = re.sub("^bnb.*", "bitsandbytes", guard.key.rpartition(":")[2])
            cause = f"{span.library} has {span.key} only where {other} is installed."
            advice = f"Install {other}. If it is there, {span.library} is older than {span.first}."
            return Clash("version-requirement", cause, advice, (other,))
    return None


def _is_the_program(entry: LogEntry, library: str) -> bool:
    """Many trainers are both on PyPI and run from a clone. No pin changes the clone."""
    files = re.findall(r"\((/[^()]{1,500}\.py)\)", entry.text)
    places = [*entry.frames, *(Frame(file, None, "") for file in files)]
    cloned = any(place.package is None and f"/{library}/" in place.path for place in places)
    installed = any(place.package == library for place in places)
    return cloned and not installed and library not in lookup.OWNERS


def _of_a_clone(entry: LogEntry, span: Span) -> Clash | None:
    """Code outside a library's clone needs a name that only some of its commits have."""
    asker = next(reversed(frames.callers(entry)), None)
    file = re.search(rf"\((/[^()]{{1,500}}?)/{span.library}/[^()]{{1,300}}\.py\)", entry.text)
    if not asker or not file or asker.path[:1] != "/" or asker.path.startswith(file[1]):
        return None
    cause = f"The program needs {span.key}, which the clone of {span.package} in {file[1]} lacks."
    advice = (
        f"Check out the commit that the project names there, or the tag of a release with {span.having()}."
    )
    return Clash("removed-api", cause, advice, (span.having(),), in_place=False)


def _users(span: Span) -> list[str]:
    return [one for one in history.libraries() if history.find(one, f">{span.key}")]


def _imported_by_another(span: Span) -> bool:
    return any(one in lookup.OWNERS or history.find(one, f"!{span.key}") for one in _users(span))


def _or_its_importer(span: Span) -> str:
    """With no traceback, the code that wants a dropped name may be an old release of another library."""
    others = dict.fromkeys([*lookup.OWNERS, *history.libraries()])
    needed = (history.find(one, f"!{span.key}") for one in others if span.gone)
    later = [after for need in needed if need and need.gone and (after := need.after())][:_MOST_NAMED]
    return f" If a library made the import, raise that: {' or '.join(later)}." if later else ""


def _sooner(library: str, other: str, span: Span) -> bool:
    """Whether a library began to use a name before the other did."""
    uses = {one: history.find(one, f">{span.key}") for one in (library, other)}
    began = {one: history.month(one, use.runs[0][0]) for one, use in uses.items() if use}
    return library in began and min(began, key=began.__getitem__) == library


def _user_of(span: Span) -> str | None:
    """With no traceback, the one library that is known to have used a name of torch's."""
    return users[0] if len(users := _users(span)) == 1 else None


def _released_since(asker: str, span: Span) -> bool:
    """Whether a library has had a release since a name went, and one that can be imported without it."""
    if asker not in history.libraries():
        return False
    last, need = (
        len(history.versions(str(modules.distribution(asker)))) - 1,
        history.find(asker, f"!{span.key}"),
    )
    return history.month(asker, last) >= history.month(span.library, span.run[1]) and not (
        need and not need.gone
    )


def _bystander(span: Span, asker: str) -> str:
    """What to do about the code that uses a name which torch has dropped."""
    if asker == "a package" and (users := [one for one in _users(span) if one in lookup.OWNERS]):
        return f"Raise the package that uses it, most likely {' or '.join(users)}"
    if asker in ("a package", "the program"):
        return "Update the code that uses it"
    return f"Edit that line, take {asker} from its repository, uninstall it if the program does not need it"


def _clash(span: Span, asker: str, shown: str | None = None) -> Clash:
    """`shown` is the installed release of the span's library."""
    library = span.library
    # If the triton of every torch has the name, the installed one is not torch's, and a pin would only lower torch.
    basic = library == "triton" and not span.gone and vintage.torch_with(span) == _FIRST_WITH_TRITON
    if basic or (library, asker) == ("triton", "torch"):
        cause = f"{asker} needs {span.key}, which the installed triton lacks.".replace(
            "the program", "The program"
        )
        return Clash(
            "torch-triton", cause, "Let pip put back the triton that this torch requires.", ("torch",)
        )
    name = span.key.lstrip(":").replace(".__init__", "") + ("=...)" if "(" in span.key else "")
    if span.gone:
        held = f"had from {span.since} and dropped" if span.since else "dropped"
        cause = f"{asker} needs {name}, which {library} {held} in {span.gone}."
    else:
        cause = f"{asker} needs {name}, which {library} has from {span.first}."
    if _PATCHES in library or (_PATCHES in asker and library in history.FOLLOW_TORCH):
        advice = "Raise unsloth and unsloth_zoo together."
        if library in history.FOLLOW_TORCH and not span.gone:
            advice += f" If the error stays, use a stack with {span.having()}."
        elif library in history.FOLLOW_TORCH and span.since:
            if shown and Version(shown) < Version(span.since):
                advice = f"Use a stack with {span.having()}. A newer unsloth would not help."
                return Clash("package-clash", cause, advice, (span.having(),), in_place=False)
            if not shown:  # on a torch that is too old, the upgrade would break more
                advice += f" But if {library} is older than {span.since}, keep them and raise torch."
                return Clash("package-clash", cause, advice, ("unsloth", "unsloth-zoo"), in_place=False)
        return Clash("package-clash", cause, advice, ("unsloth", "unsloth-zoo"))
    if span.gone and library == "flash_attn" and asker != "the program" and span.having().endswith("<2.0.0"):
        # The program, or transformers, is what wanted flash-attn 2, and would fail with 1.
        advice = f"Raise {asker}, or uninstall it if the program does not need it. Keep flash-attn 2."
        return Clash("package-clash", cause, advice, (), in_place=False)
    use = history.find(asker, f">{span.key}")
    other = use and (
        needs.adapted(use, span) if span.gone else not asker.startswith(_PATCHES) and use.before()
    )
    if span.gone and library in history.FOLLOW_TORCH and _released_since(asker, span):
        other = other or modules.distribution(asker)  # a newer release may still name it, as a fallback
    verb, opposite = ("Lower", "raise") if span.gone else ("Raise", "lower")
    in_place = True
    # Projects pin transformers and accelerate and leave peft to float, and peft sets no floor on what it needs.
    floating = asker == "peft" and library in ("transformers", "accelerate") and not span.gone
    other = needs.older_than(use, span) if use and floating else other
    if other and (library in history.FOLLOW_TORCH or floating):
        advice, pin = f"{opposite.title()} {asker}, or {verb.lower()} {library} ({span.having()}).", other
    else:
        second = "update the program" if asker == "the program" else f"{opposite} {asker}"
        second = f"another {asker}" if span.gone and span.since and asker != "the program" else second
        advice = f"{verb} {span.package}, or {second}{f' ({other})' if other else ''}."
        pin = vintage.of_the_caller(span).having()
        if use and not span.gone and library not in history.FOLLOW_TORCH:
            pin = vintage.of_the_asker(span, use).having()
        if library == "vllm" and not span.gone and asker != "the program":
            pin = span.having(one_minor=True)  # a library follows its insides, and each minor moves torch
        if span.gone and library in history.FOLLOW_TORCH:
            advice = f"{_bystander(span, asker)}, or install an older stack, with {pin}."
            in_place = span.lately_gone and library != "triton"
        elif library == "triton":
            advice, torch = f"Use a torch that brings {pin}, or {second}.", vintage.torch_with(span)
            pin, in_place = torch or pin, bool(torch)
        elif span.gone and span.since:
            advice = f"Install a release of {span.package} that has it, or {second}{f' ({other})' if other else ''}."
    if asker == "the program" and in_place and library not in history.FOLLOW_TORCH:
        advice += f" If the project pins {span.package} to a release that has it, take that one."
    if successor := successors.advice(span) if asker == "the program" or span.key[0] != ":" else "":
        advice = f"{successor} {advice}"
    elif span.key.startswith("torch._six"):
        advice = f"Its names are now str, int, torch.inf and collections.abc. {advice}"
    kind = "removed-api" if asker == "the program" else "package-clash"
    return Clash(
        kind,
        cause.replace("the program", "The program").replace("a package", "A package"),
        advice,
        (pin,),
        in_place,
        (span, asker),
    )


def _private_argument_lost(entry: LogEntry) -> Clash | None:
    """A subclass passes a private method an argument that it has since lost."""
    call = lookup.CALL.search(entry.text)
    if not call or call["argument"] or not call["owner"] or not re.match("_[a-z]", call["function"]):
        return None
    for library in lookup.nearest_first(entry, lookup.OWNERS):
        spans = history.matching(library, rf":{call['owner']}\.{call['function']}\(\w+")
        if lost := [span for span in spans if span.gone]:
            return _clash(
                max(lost, key=lambda span: span.runs[-1][1]), lookup.side(lookup.asker(entry, library))
            )
    return None


def _another_copy(entry: LogEntry, span: Span, listed: str) -> Clash | None:
    """The log lists a release that has the name, so the one that was imported is not that."""
    if entry.error != "ImportError" or not (file := re.search(r"\((/[^()]{1,300}-packages)/", entry.text)):
        return None
    cause = (
        f"The log lists {span.package} {listed}, which has {span.key}. Python took another, from {file[1]}."
    )
    advice = f"Restart Python, in the environment that you listed. Or install {span.package}=={listed} there."
    return Clash("package-clash", cause, advice, (), in_place=False)


def _on_an_old_stack(entry: LogEntry, span: Span, log: str) -> bool:
    """A class of torch's that came years ago is missing, and nothing shows a Python too new for the torch before it."""
    a_class = re.fullmatch(r"torch\.[a-z.]*[A-Z]\w+", span.key) and entry.error == "AttributeError"
    return bool(a_class and span.since and versions.shown(log).get("python", "3.7") in ("3.6", "3.7", "3.8"))


def _long_after(span: Span, entry: LogEntry) -> bool:
    """Whether a name came too long after the release of the library that seems to want it."""
    asker = ages.sure(ages.read([entry])).get(lookup.side(lookup.asker(entry, span.library)))
    return bool(asker and history.month(span.library, span.runs[0][0]) > asker.month + _FORESIGHT)


def _before_its_python(span: Span, log: str) -> bool:
    """Whether every torch that the log's Python can have has the name."""
    earlier = span.before() if span.library == "torch" and not span.gone else None
    last = needs.newest_python(Requirement(earlier)) if earlier else None
    return bool(last and int(versions.shown(log).get("python", "3.0").partition(".")[2]) > last)


def _mixed(span: Span) -> Clash:
    cause = (
        f"{span.library} cannot import its own {span.key}: files or loaded modules of two releases are mixed."
    )
    advice = "Restart Python, or the notebook's kernel. If that fails, reinstall it."
    return Clash("mixed-releases", cause, advice, ())


def explain(entry: LogEntry, log: str) -> Clash | None:
    """None where the name never came or went, or where the log shows a release that has it."""
    if other := subclasses.explain(entry) or _never_imported(entry) or _taken_name(entry):
        return other
    if span := lookup.model(entry):
        cause = f"transformers knows the model type {span.key.rpartition('.')[2]} from {span.first}."
        return Clash("version-requirement", cause, "Raise transformers.", (span.having(),))
    if re.search(r"from '\w+' \(unknown location", entry.text):
        return None  # a folder with no code in it was imported
    span = lookup.wanted(entry)
    if span and span.key.endswith("TokenizerFast") and span.key.rpartition(".")[2] not in entry.text:
        cause = f"transformers has only a fast tokenizer of that name, from {span.first}."
        return Clash(
            "removed-api", cause, f"Load it with `use_fast=True`, and {span.having()}.", (span.having(),)
        )
    if span and (optional := _optional(span)):
        return optional
    if not span or (span.everywhere and not _on_an_old_stack(entry, span, log)):
        return calls.explain(entry) or _private_argument_lost(entry) or subclasses.copied_loop(entry)
    if _is_the_program(entry, span.library):
        return _of_a_clone(entry, span)
    if span.includes(listed := versions.installed(log, span.library)):
        return _another_copy(entry, span, str(listed))
    dated = ages.read([entry]).get(span.library, []) if span.key[0] == ":" else []
    if dated and all(span.includes(str(one.version)) for one in dated):
        return None
    if _long_after(span, entry) or _before_its_python(span, log):
        return None
    if span.outlasts(versions.shown(log).get("python")) or (not span.since and sides.too_early(span, log)):
        return None
    last = next(reversed(frames.callers(entry)), None)
    if lookup.dotted(entry) and last and last.package == span.library and last.function == "<module>":
        return _mixed(span)
    if (
        span.gone
        and span.library == "peft"
        and any(f.function == "from_pretrained" for f in entry.frames[-2:])
    ):
        cause = f"The adapter was saved by an older peft, with a setting that went in {span.gone}."
        same = history.matching("peft", re.escape(span.key.partition("(")[0]) + r"\(\w+")
        keys = " and ".join(f"`{one.key.partition('(')[2]}`" for one in same if one.gone == span.gone)
        return (
            Clash("removed-api", cause, f"Delete {keys} from its adapter_config.json.", ()) if keys else None
        )
    if either := subclasses.either_way(entry, span):
        return either
    lazy = frames.lazy_importer(entry) or frames.only_lazy(entry)
    if span.library in history.FOLLOW_TORCH and (
        not history.find(lazy, f">{span.key}") if lazy else not entry.frames
    ):
        lazy = _user_of(span) or (lazy and "a package")
    trainers = span.library == "transformers" or (
        span.library == "accelerate" and "transformers.trainer" in entry.text
    )
    if lazy == "transformers" and trainers and _sooner("peft", lazy, span):
        lazy = "peft"  # which its Trainer imports
    if (
        lazy == span.library
        and not frames.callers(entry)
        and lookup.dotted(entry)
        and not _imported_by_another(span)
    ):
        return _mixed(span)
    if any(frame.path.endswith("torch/serialization.py") for frame in frames.callers(entry)[-1:]):
        cause = f"The file was saved with another release of {span.library}, which has {span.key}."
        advice = (
            "If it is a cache, delete it and let the program make it again. Otherwise move to that release."
        )
        return Clash("removed-api", cause, advice, (span.having(),))
    asker = lazy if lazy and lazy != span.library else lookup.side(lookup.asker(entry, span.library))
    if entry.error == "InstantiationError" and (moved := lookup.moved(span)):
        cause = f"The settings name {span.key}, which {span.library} moved in {span.gone}."
        return Clash("removed-api", cause, f"Write {moved} there.", (), in_place=False)
    clash = _clash(span, asker, versions.shown(log).get(span.library))
    return (
        replace(clash, advice=f"{clash.advice}{_or_its_importer(span)}")
        if not (entry.frames or lazy)
        else clash
    )
