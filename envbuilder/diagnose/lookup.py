"""Find, in the libraries' histories, the name that an error is about."""

import builtins
import re
import types
from collections.abc import Iterator, Sequence

from envbuilder.diagnose import frames, history, installed, needs
from envbuilder.diagnose.entries import Frame, LogEntry
from envbuilder.diagnose.history import Span

_NAMES = (
    re.compile(r"cannot import name '(?P<name>\w+)' from '(?P<module>[\w.]+)"),
    re.compile(
        r"(?:(?<!initialized )module '?|Error: '(?=\w+\.))(?P<module>[\w.]+)'? has no attribute '?(?P<name>\w+)"
    ),
    re.compile(r"AttributeError: No (?P<module>\w+) attribute (?P<name>\w+)"),
    re.compile(r"Can't get attribute '(?P<name>\w+)' on <module '(?P<module>[\w.]+)' from .{1,300}-packages"),
    re.compile(r"No module named '?(?P<module>[\w.]+)\.(?P<name>\w+)"),
)
_MODEL_TYPE = re.compile(r"has model type `?([\w-]+)`? but Transformers|^KeyError: '([\w-]+)'")
ATTRIBUTE = re.compile(
    r"(?:'(\w+)' object|(?:type object '|<class '[\w.]+\.)(\w+)'>?|: (\w+))"
    r" (?:has no|does not have the) attribute '?(\w+)"
)
CALL = re.compile(
    r"(?:Type|Runtime)Error: (?:[\w.<>]+\.(?=\w+\.))?(?:(?P<owner>\w+)\.)?(?P<function>\w+)\(\) "
    r"(?:got an unexpected keyword argument '(?P<argument>\w+)|takes [\w ]+ positional arguments? but)"
)
REQUIRED = re.compile(
    r"TypeError: (?:(?P<owner>\w+)\.)?(?P<function>\w+)\(\) missing \d+ required [\w-]+ arguments?: (?P<names>.{1,300})"
)
BASES = re.compile(
    r"(?<=\w)(?=((?:[A-Z]\w*)?(?:Trainer|TrainingArguments))$)"
)  # of MyGRPOTrainer: GRPOTrainer, Trainer
_FLAG = re.compile(r"not used by the HfArgumentParser: \['(?:--)?(\w+)")
_FEW_FLAGS = 3  # with more left over, the settings are another command's
_TOKENIZER = re.compile(r"Tokenizer class (\w+) does not exist")
TOPS = ("accelerate", "peft", "transformers", "diffusers", "datasets")
# A class that no frame places is looked for in these alone: others have a Trainer or a Config of their own.
OWNERS = (
    *TOPS,
    "trl",
    "bitsandbytes",
    "huggingface_hub",
    "deepspeed",
    "triton",
    "torchvision",
    "torch",
    "vllm",
)
_USUALLY_CALLED = {"FSDP": "FullyShardedDataParallel", "DDP": "DistributedDataParallel"}
_DEEPSPEED_FIELD = re.compile(r"validation errors? for (DeepSpeed\w+) (\w+) [eE]xtra (?:fields|inputs)")
_MODEL = r"For(?:CausalLM|ConditionalGeneration|\w+Classification)|LMHeadModel"
# What a class of a model's own, or of a program's, inherits from, by how its name ends.
_ANCESTORS = {
    _MODEL: ("PreTrainedModel", "GenerationMixin"),
    r"Tokenizer(?:Fast)?": ("PreTrainedTokenizer", "PreTrainedTokenizerBase"),
    r"Model|ForCausalLM": ("LlamaModel", "LlamaPreTrainedModel"),  # for private methods alone
    r"Pipeline": ("DiffusionPipeline",),
    r"Cache": ("Cache",),
    r"Config": ("PretrainedConfig",),
}
_NO_MODEL = re.compile(
    r"^[a-z]|^NoneType$|^Namespace$|Parallel$|^OptimizedModule$"
)  # a value, or a model's wrapper


def side(frame: Frame | None) -> str:
    return (frame and frame.package) or "the program"


def asker(entry: LogEntry, library: str) -> Frame | None:
    """The last frame outside the library."""
    return next((f for f in reversed(frames.callers(entry)) if f.package != library), None)


def nearest_first(entry: LogEntry, others: Sequence[str] = ()) -> Iterator[str]:
    seen = [frame.package for frame in reversed(entry.frames) if frame.package in history.libraries()]
    yield from map(str, dict.fromkeys([*seen, *(others or (*OWNERS, *history.libraries()))]))


def dotted(entry: LogEntry) -> Span | None:
    for pattern in _NAMES:
        if found := pattern.search(entry.text):
            span = history.find(found["module"].partition(".")[0], f"{found['module']}.{found['name']}")
            span = _at_home(span) if span and entry.error == "AttributeError" else span
            return _hardest(span, entry) if span and not span.everywhere else span
    return None


def before_its_move(span: Span) -> Span:
    """Its releases before the name was at today's address too."""
    new, (start, end) = history.find(span.library, moved(span) or ""), span.run
    return (
        Span(span.library, span.key, ((start, new.runs[0][0]),))
        if new and start < new.runs[0][0] < end
        else span
    )


def _at_home(span: Span) -> Span:
    """A module that has moved leaves a stand-in, which can be imported but is no attribute of its package."""
    return before_its_move(span) if history.matching(span.library, rf"{re.escape(span.key)}\.\w+") else span


def _hardest(span: Span, entry: LogEntry) -> Span:
    """An import stops at its first missing name. Another that its asker needs may have gone sooner, or come later."""
    source = frames.last_source(entry)
    module = span.key if f"from {span.key} import " in source else span.key.rpartition(".")[0]
    names = re.findall(r"\w+", source.partition(f"from {module} import ")[2])
    others = [one for name in names if (one := history.find(span.library, f"{module}.{name}"))]
    others += needs.of_the_asker(entry, span)
    below = [name for frame in frames.callers(entry)[-1:] for name in installed.imported(frame)]
    others += filter(None, (history.find(span.library, name) for name in dict.fromkeys(below)))
    if span.gone:
        sooner = (one for one in others if one.gone and span.runs[0][0] < one.runs[-1][1])
        return min([span, *sooner], key=lambda one: one.runs[-1][1])
    return max([span, *(one for one in others if not one.gone)], key=lambda one: one.runs[0][0])


def moved(span: Span) -> str | None:
    """Where a module or a name that has gone is now. A short name elsewhere is more likely another thing."""
    owner, _, name = span.key.rpartition(".")
    if not span.gone or span.key[0] == ":" or len(name) < 9:
        return None
    hidden = "_?" if history.matching(span.library, rf"{re.escape(span.key)}\.\w+") else ""  # only a module
    found = history.matching(span.library, rf"{span.library}(?:\.\w+)*\.{hidden}{name}")
    if name.isalpha() and name.islower():  # a plain word must have gone up or down its own path
        old = set(span.key.split("."))
        found = [one for one in found if old <= (new := set(one.key.split("."))) or new <= old]
    keys = [
        one.key
        for one in found
        if not one.gone and (".models." not in owner or span.library != "transformers")
    ]
    near = set(owner.split("."))  # others merely import it
    return min(keys, key=lambda key: (-len(near.intersection(key.split("."))), len(key)), default=None)


def model(entry: LogEntry) -> Span | None:
    found = _MODEL_TYPE.search(entry.text)
    looked_up = all("configuration_auto" in frame.path for frame in entry.frames[-1:])
    if found and (
        found[1] or (looked_up and (entry.frames or re.search(r"\d|llama|llava|mi[sx]tral|gemma", found[2])))
    ):
        return history.find("transformers", f"transformers.models.{(found[1] or found[2]).replace('-', '_')}")
    return None


def _tokenizer(entry: LogEntry) -> Span | None:
    found = _TOKENIZER.search(entry.text)
    spans = (history.find("transformers", f"transformers.{found[1]}{end}") for end in ("", "Fast") if found)
    return min(filter(None, spans), key=lambda span: span.runs[0][0], default=None)


def _flag(entry: LogEntry) -> Span | None:
    if field := _DEEPSPEED_FIELD.search(entry.text):
        return history.find("deepspeed", f":{field[1]}.{field[2]}")
    found = _FLAG.search(entry.text)
    if not found or found.string.count("', '", found.end()) > _FEW_FLAGS:
        return None
    classes = [("transformers", "TrainingArguments")]
    if any(frame.package == "trl" for frame in entry.frames):
        classes += [("trl", name) for name in ("ModelConfig", "SFTConfig", "DPOConfig", "GRPOConfig")]
    spans = (history.find(library, f":{name}.__init__({found[1]}") for library, name in classes)
    return next(filter(None, spans), None)


def _is_the_programs(entry: LogEntry, owner: str, base: str, attribute: str, library: str) -> bool:
    """Whether the slip is in a trainer that only shares a library's name, or a model that never could generate."""
    if attribute == "generate":
        return base == owner and owner.endswith(("Model", "Classification"))
    whole = owner == "Trainer" or any(frame.function == "<module>" for frame in entry.frames[:1])
    unseen = all(frame.package != library for frame in entry.frames)
    return base == "Trainer" and whole and unseen and f"self.{attribute}" in frames.last_source(entry)


def _member(entry: LogEntry) -> Span | None:
    if entry.error not in ("AttributeError", "CompilationError") or not (
        found := ATTRIBUTE.search(entry.text)
    ):
        return None
    owner = found[1] or found[2] or found[3]
    if hasattr(builtins, owner) or hasattr(types, owner):
        return None  # Python's own, though a library may have a class of that name
    ancestors = [
        name for end, names in _ANCESTORS.items() if re.search(f"(?:{end})$", owner) for name in names
    ]
    if not ancestors and found[4].count("_") > 2 and not _NO_MODEL.search(owner):
        ancestors = ["GenerationMixin"] if found[4][0] == "_" else []  # no other class has such a name
    if any(frame.path.endswith("diffusers/models/modeling_utils.py") for frame in entry.frames[-2:]):
        ancestors = ["ModelMixin"]  # its __getattr__ has shown whose model it is
    ancestors = [name for name in ancestors if "Llama" not in name or found[4].startswith("_")]
    rare = "_" in found[4] and sum(bool(history.find(one, f":{owner}")) for one in history.libraries()) <= 2
    distinct = (
        rare
        or len(re.findall("[A-Z][a-z]", owner)) > 1
        or "argparse" in found[4]
        or ".trainer." in frames.last_source(entry)
    )
    for name in (owner, *BASES.findall(owner), *ancestors):
        anywhere = name == owner and distinct and f"self.{found[4]}" not in frames.last_source(entry)
        for library in nearest_first(entry, (*OWNERS, *history.libraries()) if anywhere else OWNERS):
            span = history.find(library, f":{name}.{found[4]}")
            if span and not span.gone and not rare and library not in nearest_first(entry, OWNERS):
                continue  # more likely a class of the program's, with the same name
            if span and _is_the_programs(entry, owner, name, found[4], library):
                continue
            called = f"{found[4]}(" in frames.last_source(entry) or re.match("(?:en|dis)able_", found[4])
            a_value = span and not span.gone and not called
            if a_value and (
                "PreTrainedModel" in ancestors or (owner.endswith("Model") and "_" not in found[4])
            ):
                continue  # others set values on a model, and a later release may merely give one a default
            # Inside its own library, the release that is installed has the attribute.
            inside = side(next(reversed(frames.callers(entry)), None)) == library
            if span and len(span.runs) <= 2 and (not inside or entry.error == "CompilationError"):
                return span
    return None


def _passed_on(entry: LogEntry, call: re.Match[str]) -> Span | None:
    """A library's function hands on the arguments that it does not know. Another release would have taken this one."""
    frame, argument = next(reversed(frames.callers(entry)), None), call["argument"]
    if not frame and call["function"] == "__init__" and re.search(f"(?:{_MODEL})$", call["owner"] or ""):
        return history.find("transformers", f":PreTrainedModel.from_pretrained({argument}")
    if not frame or not frame.package or (frame.source and "**" not in frame.source):
        return None
    function = frame.function.rpartition(".")[2]
    spans = history.matching(frame.package, rf":\*\.{re.escape(function)}\({argument}")
    if frame.path.endswith("transformers/modeling_utils.py"):
        spans = history.matching("transformers", rf":PreTrainedModel\.{re.escape(function)}\({argument}")
    return spans[0] if spans and not function.startswith("__") and function != "forward" else None


def builds_a_model(entry: LogEntry) -> bool:
    """Whether `from_pretrained` has failed as it handed the arguments that were left over to the model's class."""
    return frames.last_source(entry).startswith("model = cls(config, *model_args")


def _argument(entry: LogEntry, call: re.Match[str]) -> Span | None:
    """Before Python 3.10 the message names no class, so the traceback must."""
    owners = [call["owner"]] if call["owner"] else re.findall(r"\b[A-Z]\w+", frames.last_source(entry))
    owners = [_USUALLY_CALLED.get(owner, owner) for owner in owners]
    keys = [f":{owner}.{call['function']}({call['argument']}" for owner in owners]
    keys += [] if call["owner"] else [f":{call['function']}({call['argument']}"]
    for library in nearest_first(entry):
        if span := next(filter(None, (history.find(library, key) for key in keys)), None):
            return span
    if span := _passed_on(entry, call):
        return span
    if call["owner"] or "_" not in call["argument"] or call["function"] == "forward":
        return None
    if owners and side(next(reversed(frames.callers(entry)), None)) != "the program":
        return None  # a library has named the class, and another's argument of that name is no guide
    if builds_a_model(entry):
        return None
    ending = re.escape(f".{call['function']}({call['argument']}")
    # Arguments that libraries have only passed on were meant for one of them.
    among = frames.packages_used([entry]) if "**" in frames.last_source(entry) else []
    for library in nearest_first(entry, [one for one in among if one in history.libraries()] or OWNERS):
        if owners and library in history.FOLLOW_TORCH:
            continue  # a class of theirs would have been found by its name
        if spans := history.matching(library, rf":\w+{ending}"):
            return min(spans, key=lambda span: len(span.key))
    lightning = history.find("pytorch_lightning", f":Trainer.{call['function']}({call['argument']}")
    return (
        lightning if lightning and lightning.gone and not owners and call["argument"].count("_") > 1 else None
    )


def wanted(entry: LogEntry) -> Span | None:
    """A module's name, an attribute, a flag, a tokenizer or an argument."""
    call = CALL.search(entry.text)
    span = dotted(entry) or _member(entry) or _flag(entry) or _tokenizer(entry)
    return span or (_argument(entry, call) if call and call["argument"] else None)
