"""Judge an exception that no signature knows, by its class, its words and whose frame raised it."""

import re

from envbuilder.diagnose import frames, imports, stated, subjects
from envbuilder.diagnose.entries import Frame, LogEntry
from envbuilder.diagnose.frames import IMPORT_ERRORS
from envbuilder.diagnose.lookup import CALL, builds_a_model
from envbuilder.diagnose.modules import packages_named
from envbuilder.diagnose.signatures import Hit, signatures

_KEYWORD = re.compile(
    r"(?:Accelerator|DeepSpeed|PartialState|Trainer)\w*\.\w+\(\) got an unexpected keyword argument"
)
# These classes gain and lose arguments from one release to the next.
_CHANGING = re.compile(
    r"TypeError: (?P<callee>Accelerator|(?:Seq2Seq)?TrainingArguments|Seq2SeqTrainer|LoraConfig"
    r"|(?:SFT|DPO|PPO|GRPO|ORPO|KTO|Reward)(?:Trainer|Config))"
    r"\.__init__\(\) got an unexpected keyword argument '(?P<argument>\w+)"
)
_OF_A_MODEL = re.compile(
    r"TypeError: (?P<callee>\w{1,80}For[A-Z]\w{1,80}\.)?(?:\w+\.)?"
    r"__init__\(\) got an unexpected keyword argument '(\w+)"
)
_NO_PROGRAM = re.compile(r"No such file or directory: '([\w.+-]+)'")
_CHECKING = re.compile(
    r"config|_args\.py|argument|pars|valid|sanity|_check|__post_init__|launch|plugin|dataclasses"
)
_OWN_CHECK = re.compile(r"(?:valid|check|verify|parse|assert)\w*_(?:config|cfg|arg|setting|option)")
_SETTINGS_FILE = re.compile(r"/(?:\w*(?:args|arguments)|\w*parser|config\w*|options|hparams/\w+)\.py$")
_LAUNCHER = re.compile(
    r"/(?:deepspeed/launcher/runner|accelerate/commands/launch|torch/distributed/run)\.py$"
)
_MISCALLED = re.compile(r"TypeError: (\w+)\(\) (?:missing \d+ required|takes [\w ]+ positional)")
# How a model's own code from the hub fails on another transformers than its author's.
_OUTDATED_MODEL = re.compile(
    r"'\w+(?:Tokenizer|Config|Cache|Generation|CausalLM|Model)' object|past_key_value|kv_cache|_supports_"
)
# A compiled class, which is no value that a program would pass in place of another.
_OF_AN_EXTENSION = re.compile(r"AttributeError: '(?:torch\._C\._\w+|triton\._C)\.[\w.]+' object has no")
_TRAINERS = {
    "deepspeed",
    "transformers",
    "accelerate",
    "peft",
    "trl",
    "lightning",
    "pytorch_lightning",
    "megatron",
}
_SETTINGS_READERS = {"omegaconf", "hydra", "yacs", "jsonargparse"}
# These only do as they are told, so what they reject is the caller's doing.
_TOOLS = {
    "torch",
    "torchvision",
    "numpy",
    "pandas",
    "PIL",
    "cv2",
    "einops",
    "sklearn",
    "scipy",
    "python",
    "datasets",
}
_TOOLS |= {"pyarrow", "tokenizers", "jinja2", "h5py", "safetensors"}
_MACHINERY = re.compile(r"torch/(?:_dynamo|_inductor|_functorch|distributed|cuda|fx|utils/cpp_extension)")
_MISUSE = {
    "ValueError",
    "TypeError",
    "IndexError",
    "KeyError",
    "AssertionError",
    "RuntimeError",
    "NotImplementedError",
}
_REFUSALS = ("ValueError", "AssertionError", "MisconfigurationException")
_BAD_DATA = {
    "JSONDecodeError",
    "UnicodeDecodeError",
    "ParserError",
    "ArrowInvalid",
    "ArrowTypeError",
    "TemplateError",
    "ArrowNotImplementedError",
    "DatasetGenerationError",
    "DatasetGenerationCastError",
    "CastError",
    "SchemaInferenceError",
    "UnpicklingError",
    "EmptyDatasetError",
    "EmptyDataError",
    "LibsndfileError",
    "UndefinedError",
    "DecompressionBombError",
    "EinopsError",
}
_BROKEN_IMPORT = {"AttributeError", "TypeError", "SyntaxError", "NameError", "RuntimeError", "ValueError"}
_BROKEN_IMPORT |= {
    "AssertionError",
    "IndentationError",
    "OSError",
    "StopIteration",
    "SystemError",
    "Exception",
    *IMPORT_ERRORS,
}
_SLIPS = {"KeyError", "IndexError", "ZeroDivisionError", "UnboundLocalError", "StopIteration"}
_HANDLES_DATA = re.compile(
    r"(?i)data(?!class|_parallel|parallel)|collat|batches|preprocess|processing|processor|__getitem__"
)
_AVAILABLE = re.compile(
    r"\bassert \(?(?:\w+\.)*_?(?:is_|has_|HAS_|HAVE_)?(\w+?)(?:_\d)?_(?:available|AVAILABLE|installed)\b"
    r"|\bassert \(?(?:HAS|HAVE|has)_(\w+)"
)
_ABSENT = re.compile(
    r"(?:: |\. |but )\W?([\w-]+)\W? (?:package |library )?is not (?:available|installed)\b(?! for)"
)
_NONE = re.compile(
    r"TypeError: .*\bNoneType|AttributeError: 'NoneType' object has no attribute '(?:\w+with|split|lower)'"
)
_PLAIN_VALUE = re.compile(
    r"'(?:str|list|tuple|dict|int|float|bool|Tensor|numpy\.ndarray|Dataset\w*|\w*method)' object has no"
)
_ASSERTS_SETTINGS = re.compile(
    r"assert (?:[^,]*% [^,]*(?:world_size|num_gpus|batch_size)|(?!.*(?:shape|len\(|size\(|dim))[^,]*\bconfig\.\w)"
)
_UNSLOTH = re.compile(r"_?unsloth|_fast_inner_training_loop")
_OF_A_SETTING = re.compile(r"'str'|expected str|no attribute '(?:lower|split|startswith|endswith|replace)'")
_OF_OTHER_CODE = ("AttributeError", "NameError", "TypeError", "UnboundLocalError")
_NEW_SYNTAX = re.compile(
    r"match [\w.]+:$|async def \w+\(.*\):|(?:if|while) \(\w+ := |return \w+, \*[\w.]+(?:\[[\d:]+\])?$"
)
_COLUMN = re.compile(
    r"KeyError: '(?:prompt|completion|text|chosen|rejected|messages|content|role|labels?|input_ids|attention_mask)'"
)
# A library puts None in place of a class that it could not import.
_NO_CLASS = re.compile(r"TypeError: isinstance\(\) arg 2 must be a type.*\bisinstance\([^,]+, [A-Z]\w+\)")
_OF_ANY_CLASS = re.compile(r"AttributeError: '(?!NoneType)[A-Z]\w+' object has no attribute")
_UNEXPLAINED = ("unrecognised-error", "library-error", "rejected-input")
_BY_SUBJECT = {"settings": "rejected-settings", "data": "rejected-input"}


def _lacks_package(entry: LogEntry, source: str, values: dict[str, str]) -> bool:
    """Whether the program or a library has checked for a package, and not found it."""
    asserted = _AVAILABLE.search(source) if entry.error == "AssertionError" else None
    said = entry.text if entry.error in IMPORT_ERRORS else " ".join(_ABSENT.findall(entry.text[:300])).lower()
    words = (asserted[1] or asserted[2]).lower() if asserted else said
    if named := packages_named(words):
        values["module"] = named[0].replace("-", "_")
    return bool(named)


def _option_not_given(entry: LogEntry, values: dict[str, str]) -> bool:
    """The program has used None, on a line whose only value of unknown type is one of its options."""
    own = [frame for frame in entry.frames if frame.package is None]
    if (
        not own
        or not _NONE.match(entry.text)
        or {f.package for f in frames.library_frames(entry)} - {"python"}
    ):
        return False
    used = re.sub(r"^[\w.]+ = |\"[^\"]*\"|'[^']*'", "", own[-1].source)
    options = re.findall(r"\b(?:\w*args|opts?)\.(\w+)", used)
    rest = re.sub(
        r"(?:self\.)?\b(?:\w*args|opts?)\.[\w.]+|[\w.]+\(|\w+=\w+|\b(?:if|not|in|with|f|as \w+)\b", "", used
    )
    values["option"] = " or ".join(dict.fromkeys(options))
    return bool(options) and not re.search("[a-z]", rest)


def _judge_program(entry: LogEntry, frame: Frame, values: dict[str, str]) -> str:
    words = f"{entry.text} {frame.source}"
    if "/transformers_modules/" in frame.path and not frame.raises and _OUTDATED_MODEL.search(words):
        return "outdated-model-code"
    if frame.raises and _lacks_package(entry, frame.source, values):
        return "missing-package"
    if entry.error == "SyntaxError" and (
        re.search(r"/pip-(?:req-build|install|build)-", frame.path) or _NEW_SYNTAX.match(frame.source)
    ):
        return "python-version"
    values["package"] = "The program"
    if frame.raises and subjects.about_releases(words):
        return "unsupported-release"
    if entry.error == "ZeroDivisionError" and re.search(
        r"[/%] *(?:self\.)?(?:args|cfg|config)\.\w", frame.source
    ):
        return "rejected-settings"
    checking = _OWN_CHECK.search(frame.function) or _SETTINGS_FILE.search(frame.path)
    refused = frame.raises and entry.error in (*_REFUSALS, "NotImplementedError")
    settings = checking or subjects.surely_settings(words) or subjects.subject(entry.text) == "settings"
    asserted = _ASSERTS_SETTINGS.match(frame.source)
    return "rejected-settings" if refused and (settings or asserted) else "program-error"


def _judge_frameless(entry: LogEntry, values: dict[str, str]) -> str:
    """Only the class and the words are left to go by."""
    error, values["package"] = entry.error, "The run"
    if error in ("FileNotFoundError", "IsADirectoryError") or "[Errno 2] No such file" in entry.text:
        packaged = re.search(r"-packages/(\w+)/[\w/]+\.(?:cpp|cu|h|so)'", entry.text)
        values["module"] = f"A source file of {packaged[1]}" if packaged else ""
        return "incomplete-install" if packaged else "missing-file"
    if not subjects.about_releases(entry.text) and _lacks_package(entry, "", values):
        return "missing-package"
    if "attempted relative import" in entry.text:
        return "own-module"
    if subjects.about_releases(entry.text) or (error in IMPORT_ERRORS and "cannot import" not in entry.text):
        return "unsupported-release"
    about = subjects.subject(entry.text) if error in {*_MISUSE, *_REFUSALS, "Exception"} - _SLIPS else None
    told = subjects.surely_settings(entry.text) or (about != "data" and stated.remedy(entry.text))
    if (error in _REFUSALS and told) or (about == "settings" and error != "TypeError"):
        return "rejected-settings"
    if re.search("Config(?:uration)?Error$", str(error)):
        return "rejected-settings"
    signature_changed = re.search(r"(?:keyword|positional) argument", entry.text)
    about = (
        "data"
        if error == "TypeError" and re.search(r"must be|expected|, (?:got|not) ", entry.text)
        else about
    )
    if (
        error in (*_BAD_DATA, *_SLIPS)
        or (about == "data" and not signature_changed)
        or _PLAIN_VALUE.search(entry.text)
        or re.search("invalid literal for|could not convert string", entry.text)
    ):
        return "likely-the-data"
    miscalled = re.search(
        r"forward\(\) got an unexpected|(?:__init__|\.step)\(\) (?:missing \d|got multiple)", entry.text
    )
    if error in ("NameError", "SyntaxError", "IndentationError") or miscalled:
        return "likely-the-program"
    if _OF_ANY_CLASS.match(entry.text):
        return "likely-its-own-class"
    return "unrecognised-error"


def _is_clash(entry: LogEntry, frame: Frame) -> bool:
    """Whether a library, with no value of the program's involved, calls another in a way that it does not take."""
    if frame.package == "triton" and re.search(
        r"AttributeError|NameError|CompilationError|unexpected keyword", entry.text
    ):
        owner = next((f for f in reversed(entry.frames) if f.package not in ("triton", "python")), None)
        return bool(owner and owner.package not in (None, "torch"))  # the kernel is that library's
    if _OF_AN_EXTENSION.match(entry.text) and frame.package not in _TOOLS:
        return True
    layer = re.search(r"\b(?:Linear|Conv2d)\.forward\(\) (?:got an unexpected|takes 2)", entry.text)
    if layer and frame.package not in (None, "torch"):
        return "*" not in frame.source  # it expects a layer of its own, where another library has put torch's
    if (
        frame is not entry.frames[-1]
        or "**" in frame.source
        or re.search(r"(?:func|fn|callback)\(\)", entry.text)
    ):
        return False
    if (twice := re.search(r"(\w+)\(\) got multiple values", entry.text)) and f".{twice[1]}(" in frame.source:
        return "super()" in frame.source
    keyword = re.search(r"(\w+)\(\) got an unexpected keyword argument '(\w+)", entry.text)
    if keyword and re.search(rf"(?<![\w.]){keyword[1]}\(.*\b{keyword[2]}=", frame.source):
        return True
    call = _MISCALLED.match(entry.text)
    by_own_name = call and re.search(rf"(?<![\w.]){call[1]}\((?!.*\*)", frame.source)
    return bool(by_own_name or _KEYWORD.match(entry.text.partition(" ")[2]))


def _is_patched(entry: LogEntry) -> bool:
    """Whether a library's call of its own code has reached someone else's, which takes other arguments."""
    call, caller = CALL.match(entry.text), next(reversed(frames.callers(entry)), None)
    if not call or not caller or caller.package is None or re.search(r"\(\*", caller.source):
        return False
    in_model = "transformers/models/" in caller.path and caller.function == "forward"
    private = call["function"][1:2] != "_" and f"self.{call['function']}(" in caller.source
    return (private and call["function"][0] == "_") or (
        in_model and call["function"] != "forward" and not call["argument"]
    )


def _judge_refusal(entry: LogEntry, frame: Frame, place: str) -> str | None:
    """A library has raised on purpose."""
    if re.search(r"(?:must|has to|should) be (?:of type|an instance of)", entry.text):
        return "rejected-input"
    error, trainer, about = entry.error, frame.package in _TRAINERS, subjects.subject(entry.text)
    if subjects.about_releases(entry.text, frame.package or ""):
        return "unsupported-release"
    if error in _REFUSALS and (_CHECKING.search(place) if trainer else _SETTINGS_FILE.search(frame.path)):
        return "rejected-settings"
    if error in _REFUSALS and subjects.surely_settings(entry.text):
        return "rejected-settings"
    if trainer and error == "ValueError":
        data = re.search(r"forward|collat|tokeniz|loss", place) or about == "data"
        return "rejected-input" if data else "rejected-settings"
    if error == "TypeError":
        return "rejected-input"
    return _BY_SUBJECT.get(about or "") if error in {*_MISUSE, *_REFUSALS, "Exception"} else None


def _judge_library(entry: LogEntry, frame: Frame) -> str:
    last, error = entry.frames[-1], entry.error
    place = f"{frame.path.rpartition(f'{frame.package}/')[2]} {frame.function}"
    if error in _REFUSALS and _LAUNCHER.search(frame.path):
        return "rejected-settings"
    if frame.package == "voluptuous" or "'Namespace' object has no" in entry.text:
        return "rejected-settings"
    if frame.package in ("toml", "tomli", "tomlkit") and error in _MISUSE:
        return "rejected-settings"
    if error in _BAD_DATA:
        return (
            "rejected-settings"
            if frame.package in _TRAINERS and _CHECKING.search(place)
            else "rejected-input"
        )
    if (
        last.raises
        and error in _MISUSE
        and re.search(r"torch/(?:distributed/fsdp|(?:cuda/)?amp)/", frame.path)
    ):
        return "rejected-settings" if "fsdp" in frame.path and error == "ValueError" else "rejected-input"
    if _MACHINERY.search(frame.path) or re.search(r"INTERNAL ASSERT|CUDA|No operator found", entry.text):
        return "library-error"
    if frame.package in _TOOLS and error in _MISUSE:
        return "rejected-input"
    if error == "TypeError" and re.search(r"\bforward\(\) (?:got|missing|takes)", entry.text):
        return "rejected-input"
    if (last.raises or not last.source) and (kind := _judge_refusal(entry, frame, place)):
        return kind
    if error in _REFUSALS and subjects.surely_settings(entry.text):
        return "rejected-settings"  # the last line of an `assert` of several does not show that it is one
    if last.generated or any(one.package == "envbuilder" for one in entry.frames):
        return "library-error"  # the library wrote that code itself, and a check's own data is sound
    below = frames.library_frames(entry)
    direct = len(below) < len(entry.frames) and len([f for f in frames.callers(entry) if f in below]) <= 2
    of_values = error in (_MISUSE | _SLIPS) - {"UnboundLocalError"} or _PLAIN_VALUE.search(entry.text)
    in_model = frame.function == "forward" and error != "RuntimeError"
    given = frame.function == "__init__" and _PLAIN_VALUE.search(entry.text)
    called = direct and len(below) == 1 and f"{frame.function}(" in entry.frames[-2].source
    if called and "'NoneType' object" in entry.text and "self." not in frame.source:
        return "rejected-input"
    of_an_argument = re.match(r"(?:\w+ = |if )?(?:model|args|dataset|tokenizer)\.\w", frame.source)
    if _COLUMN.match(entry.text) or (direct and error == "AttributeError" and of_an_argument):
        return "rejected-input"
    if of_values and (direct or given or in_model or _HANDLES_DATA.search(place)):
        return "rejected-input"
    if error == "UnboundLocalError" and len(below) == len(entry.frames) and below[0].function == "<module>":
        return "undefined-name"  # in a library's own script
    return "library-error"


def _judge(entry: LogEntry, frame: Frame, values: dict[str, str]) -> str:
    last, error = entry.frames[-1], entry.error
    if error == "FileNotFoundError":
        program = _NO_PROGRAM.search(entry.text)
        if program and last.path.endswith("subprocess.py") and frame.package:
            values["program"] = program[1]
            return "missing-program"
        if last.function == "_execute_child" and "[WinError 2]" in entry.text:
            return "unnamed-program"
        if "-packages/" in entry.text:
            return "import-failed" if frames.while_importing(entry) else "library-error"
        return "rejected-settings" if frame.package in _SETTINGS_READERS else "missing-file"
    if frame.function == "_import_module_from_library" and error == "ImportError":
        return "extension-never-built"
    of_environ = (
        last.function == "__getitem__" and last.package == "python" and re.search(r"\bos\b", last.path)
    )
    if of_environ and ".pop(" not in frame.source and (unset := re.match(r"KeyError: '(\w+)'", entry.text)):
        values["variable"] = unset[1]
        return "unset-variable"
    if frame.generated:
        return "unrecognised-error"
    if _option_not_given(entry, values):
        return "option-not-given"
    if frame.package is None:
        return _judge_program(entry, frame, values)
    if error in _BROKEN_IMPORT and (package := frames.while_importing(entry)):
        values["package"] = package
        of_torch = (
            error == "AttributeError"
            and package != "torch"
            and re.search(r"\b(?:torch|aten)\.", frame.source)
        )
        return "newer-than-torch" if of_torch else "import-failed"
    if frame.raises and error in IMPORT_ERRORS:
        return "unsupported-release"
    if frame.raises and _lacks_package(entry, frame.source, values):
        return "missing-package"
    if frame is last and (
        (error == "NameError" and "is not defined" in entry.text)
        or _NO_CLASS.match(f"{entry.text} {frame.source}")
    ):
        return "undefined-name"
    if error == "KeyError" and last.path.endswith("datasets/formatting/formatting.py"):
        return "rejected-input"  # a column that the data lacks
    if _is_patched(entry):
        return "patched-function"
    kind = "package-clash" if _is_clash(entry, frame) else _judge_library(entry, frame)
    patched = any(
        _UNSLOTH.match(one.package or "") or _UNSLOTH.match(one.function) for one in entry.frames[-4:]
    )
    patched = patched and error in _OF_OTHER_CODE and not _OF_A_SETTING.search(entry.text)
    if kind != "library-error":
        return kind
    from_the_hub = frame.package == "transformers" and any(
        "/transformers_modules/" in one.path for one in entry.frames
    )
    if from_the_hub and error in _OF_OTHER_CODE and not frame.raises:
        return "outdated-model-code"
    return "unsloth-clash" if patched else kind


def judge(entry: LogEntry) -> Hit:
    """The environment is blamed only where installed packages fail with no help from the user's code."""
    frame, lazy = frames.raiser(entry), frames.lazy_importer(entry)
    values = {"error": entry.error or "", "package": lazy or (frame and frame.package) or ""}
    kind = imports.judge(entry, frame, values)
    if not kind and frame is None:
        kind = "import-failed" if lazy and not entry.follows else _judge_frameless(entry, values)
    elif not kind and frame:
        kind = "library-error" if frame.package == "envbuilder" else _judge(entry, frame, values)
    loaded = _OF_A_MODEL.match(entry.text) if kind in _UNEXPLAINED else None
    if loaded and (builds_a_model(entry) or (loaded["callee"] and not entry.frames)):
        kind, values = "unknown-model-argument", {"argument": loaded[2]}
    if kind != "package-clash" and (changed := _CHANGING.match(entry.text)):
        kind, values = "unknown-argument", changed.groupdict()
    missing = imports.missing(entry) if lazy else None  # its message has the reason on a later line
    start, end = missing.span() if missing else (0, 0)
    return Hit(signatures()[str(kind)], start, end, values)
