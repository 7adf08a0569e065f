"""Judge a module, or a name in one, that is not there."""

import re
import sys
from difflib import SequenceMatcher, get_close_matches

from envbuilder.diagnose import frames, history, lookup
from envbuilder.diagnose.entries import Frame, LogEntry
from envbuilder.diagnose.modules import binary, distribution, groups, is_package, well_known

_NO_MODULE = re.compile(r"No module named '?([\w.]+)")
_NO_NAME = re.compile(
    r"cannot import name '\w+' from (?:partially initialized module )?'([\w.]+)'?"
    r"(?:.{0,60}?\(((?:/|\w:)[^)]*)(?:\)|(?<=\.py)$))?"
)
_NO_ATTRIBUTE = re.compile(r"module '?([\w.]+)'? has no attribute")
_WANTED = re.compile(r"(?:import name|no attribute) '?(\w+)(?:.*Did you mean: '(\w+)')?")
_BY_NAME = re.compile(
    r"import_module|__import__|getattr|find_class|[lL]oads?\(|pickle|instantiate|_locate|\be(?:val|xec)\("
)
_ENTRY_POINT = re.compile(r"/bin/[\w-]+$|\.exe/__main__\.py$")
_EXTENSION = re.compile(
    r"\w+_(?:cuda|cpp|ext|backend)|[\w.]+\.(?:_C|_ext)[\w.]*|[\w.]*monotonic_align\.(?:core|monotonic_align)"
    r"|MultiScaleDeformableAttention|(?:bias_act|upfirdn2d|filtered_lrelu)_plugin"
)
# Programs name their own modules with these words, and packages seldom do.
_HOMEMADE = re.compile(
    r"(?i)(?:^|_)(?:utils?|helpers?|model(?:s|ing|_\w+)?|data(?:set|loader)?s?|config\w*|train\w*|(?:u|res)?nets?|(?:en|de)coders?|networks?|loss(?:es)?"
    r"|layers?|modules?|common|custom|tests?|eval\w*|arg(?:ument)?s|options?|constants|scripts?|main|base)(?:_|$)|^my"
)
_HIDDEN_MODEL = re.compile(r"from \.\w* import \w+For(?:CausalLM|ConditionalGeneration)")
_UNIMPORTED = re.compile(
    r"module '(importlib|urllib|PIL)' has no attribute '(util|machinery|request|parse|Image)'"
)
_COMPILED_PART = re.compile(r"cannot import name '(?:_C|_ext|csrc|helpers(?:_cpp)?(?=' from 'megatron))\b")
_OWN_EXTENSION = re.compile(r"from \. import (?!(?:is|has|use|to|get)_)(\w+_(?:cuda|cpp|ext))(?: as \w+)?")


def missing(entry: LogEntry) -> re.Match[str] | None:
    return _NO_MODULE.search(entry.text) or _NO_NAME.search(entry.text) or _NO_ATTRIBUTE.search(entry.text)


def _is_own_extension(entry: LogEntry, frame: Frame) -> bool:
    """Python calls the import of a missing one circular too, so only a frame shows that it is a Python file."""
    found = _OWN_EXTENSION.fullmatch(frame.source)
    return bool(found and not any(one.path.endswith(f"/{found[1]}.py") for one in entry.frames))


def _meant(entry: LogEntry, module: str) -> str | None:
    """The name that differs only by a slip. Those that differ in a number or a word are other releases' names."""
    if not (found := _WANTED.search(entry.text)):
        return None
    name, hint, library = found[1], found[2] or "", module.partition(".")[0]
    if name.startswith("_"):
        return None  # a private name is copied, and not typed from memory
    alike = SequenceMatcher(None, name.lower(), hint.lower()).ratio() > 0.8
    if alike and re.findall(r"\d+", name) == re.findall(r"\d+", hint):
        return hint
    loosely = "_?".join(name.replace("_", ""))
    spans = history.matching(library, rf"(?::|{re.escape(module)}\.)(?i:{loosely})")
    names = {re.split("[:.]", span.key)[-1] for span in spans}
    if not names and module == library:
        known = (span.key.rpartition(".")[2] for span in history.matching(library, rf"{library}\.\w+"))
        same_numbers = [one for one in known if re.findall(r"\d+", one) == re.findall(r"\d+", name)]
        names = set(
            get_close_matches(name, same_numbers, 1, 0.88 if name.islower() and name.isalpha() else 0.92)
        )
    return min(names) if names and name not in names else None


def _home(entry: LogEntry, module: str) -> str | None:
    """The module that has a name which its library's top level never had."""
    found = _WANTED.search(entry.text)
    if not found or module not in lookup.OWNERS or history.find(module, f"{module}.{found[1]}"):
        return None
    spans = history.matching(module, rf"{module}\.[\w.]+\.{found[1]}")
    homes = (span.key.rpartition(".")[0] for span in spans if not span.gone)
    others = (
        one for one in lookup.TOPS if (span := history.find(one, f"{one}.{found[1]}")) and not span.gone
    )
    beside = next(others, None) if re.fullmatch(r"(?:[A-Z][a-z]+){2,}", found[1]) and not spans else None
    return min((home for home in homes if "._" not in home), key=len, default=beside)


def _checkout(entry: LogEntry, top: str) -> str | None:
    """The folder above the program that is named after the package, as a clone of its repository is."""
    name = "[-_]?".join(map(re.escape, top.split("_")))
    path = "".join(frame.path for frame in entry.frames[:1] if frame.package is None)
    if not (found := re.match(rf"(?i)((?:.*?/)??)({name}(?:[-_][^/]*)?)/", path)):
        return None
    above, inside, _ = f"/{path}".rpartition(f"/{top}/")
    if inside and (found[2] == top or f"/{top}/" in path[found.end() - 1 :]):
        return above[1:] or "the project's top folder"
    beside = "/" not in path[found.end() :]  # Python has searched the script's own folder
    return None if beside else found[1] + found[2]


def _no_module(entry: LogEntry, frame: Frame | None, values: dict[str, str], by_library: bool) -> str | None:
    module = values["module"]
    top = module.partition(".")[0]
    if module != top and distribution(module):
        return "missing-package"
    if module[0] == "_" and any(f"/{module[1:]}/" in one.path for one in entry.frames):
        return "incomplete-install"  # the extension of the folder that imports it
    if module == top and frame and binary(top) and binary(top) == binary(frame.package or ""):
        return "extension-missing"
    clone = frame and frame.package is None and re.search(rf"([^/]*)/src/{top}/", frame.path)
    in_its_clone = clone and re.sub("[-_]", "", clone[1].lower()).startswith(top.replace("_", ""))
    if by_library and frame and module in groups()["own"]:
        if not re.match(rf"(?:from|import) {module}\b", frame.source):
            return "own-module"  # the library has loaded it by name, or passes on a worker's error
        values["released"] = distribution(values["package"]) or ""
        return "unshipped-module"
    if module == top and (by_library or is_package(module)) and not in_its_clone:
        return "source-only" if top in groups()["elsewhere"] and top != "megatron" else "missing-package"
    inside = module != top and any(f"/{top}/" in f"/{one.path}" for one in entry.frames)
    if in_its_clone and frame and module == top:
        values["folder"] = frame.path.rpartition(f"/{top}/")[0]
        return "project-not-installed"
    if (folder := _checkout(entry, top)) and top not in groups()["own"] and not inside:
        values["folder"] = folder
        return "project-not-installed" if module == top or not distribution(top) else None
    if (frame and _ENTRY_POINT.search(frame.path)) or _EXTENSION.fullmatch(module):
        return "incomplete-install"
    by_name = frame and frame.package and _BY_NAME.search(f"{frame.function} {frame.source}")
    if module != top or by_name or top in groups()["own"] or _HOMEMADE.search(top):
        return None
    if any(history.find(library, f"{library}.{top}") for library in lookup.TOPS if top[0].isupper()):
        return None  # a class, imported as if it were a module
    known = [*well_known(), *sys.stdlib_module_names]
    swapped = [
        name
        for name in known
        if len(top) > 4 and name != top and name[0] == top[0] and sorted(name) == sorted(top)
    ]
    alike = [name for name in known if name[0].lower() == top[0].lower()]  # `oyaml` and `ujson` are no slips
    if meant := swapped or get_close_matches(top, alike, 1, 0.88):
        values["module"], values["meant"] = "Python", meant[0]
        return None if re.search(r"\d", top) else "misspelt-name"
    return "missing-module"


def _always_there(entry: LogEntry, module: str, by_library: bool) -> bool:
    """A program may only have forgotten to import a submodule."""
    found = _WANTED.search(entry.text)
    span = found and history.find(module.partition(".")[0], f"{module}.{found[1]}")
    return bool(span and span.everywhere and (by_library or entry.error != "AttributeError"))


def judge(entry: LogEntry, frame: Frame | None, values: dict[str, str]) -> str | None:
    """The kind, if this is such an error."""
    found = missing(entry)
    lazy = frames.lazy_importer(entry) and not entry.follows
    if not found or not (
        lazy or entry.failed_import or entry.error in (*frames.IMPORT_ERRORS, "AttributeError")
    ):
        return None
    module = values["module"] = found[1]
    top = module.partition(".")[0]
    file = (found[2] or "").replace("\\", "/") if found.re is _NO_NAME else ""
    installed = bool(file) and Frame(file, None, "").package not in (None, "python")
    copied = f"/{top}/" in file and top in lookup.OWNERS and top not in groups()["often_hidden"]
    editable = (
        f"/src/{top}/src/{top}/" in file or f"/src/{top}/{top}/" in file
    )  # pip's clone of a requirement
    checkout = f"/{module.replace('.', '/')}" in file and (editable or top in groups()["elsewhere"])
    checkout = checkout and not any(f.path.startswith(file.partition(f"/{top}/")[0]) for f in entry.frames)
    copied, installed = copied or checkout, installed or checkout
    from_own_file = file and Frame(file, None, "").package is None and not copied
    # A library imports the user's modules by name too, through importlib, pickle or getattr.
    spelled_out = frame and not _BY_NAME.search(f"{frame.function} {frame.source}")
    by_library = bool(frame and frame.package not in (None, "python", "envbuilder") and spelled_out)
    if lazy:
        by_library = is_package(module) or (found.re is _NO_MODULE and top not in groups()["own"])
    if frame and frame.package in groups()["own"] and any(one.package is None for one in entry.frames):
        return "foreign-package"
    if _COMPILED_PART.search(entry.text) or (frame and file and _is_own_extension(entry, frame)):
        return "incomplete-install"
    hidden = any(f.package is None and f.path.endswith(f"/{module}.py") for f in entry.frames)
    hidden = hidden and found.re is not _NO_MODULE  # a file that hid it would have been found
    if file.endswith("/__init__.py") and frame and _HIDDEN_MODEL.match(frame.source):
        return "swallowed-import"
    if module.endswith("_pb2") and distribution(top):
        values["package"] = str(distribution(top))
        return "generated-for-protobuf"
    if from_own_file or hidden or re.search(r"'\w+' is not a package|consider renaming", entry.text):
        return "own-module"
    hollow = "(unknown location)" in entry.text or "no attribute '__version__'" in entry.text
    homemade = (
        top in groups()["own"]
        or _HOMEMADE.search(top)
        or any(f"/{top}/" in f"/{f.path}" for f in entry.frames)
    )
    unlisted = "(unknown location)" in entry.text and not homemade
    if hollow and module == top and (is_package(module) or unlisted) and top != "megatron":
        values["package"] = distribution(module) or ""
        return "empty-package"
    if found.re is _NO_MODULE and (kind := _no_module(entry, frame, values, by_library)):
        return kind
    if not by_library and (meant := _meant(entry, module)):
        values["meant"] = meant
        return "misspelt-name"
    if not by_library and (home := _home(entry, module)):
        values["home"] = home
        return "misplaced-name"
    if not by_library and (unimported := _UNIMPORTED.search(entry.text)):
        values["meant"] = ".".join(unimported.groups())
        return "submodule-not-imported"
    if found.re is not _NO_MODULE and module in sys.stdlib_module_names and by_library:
        return "python-version"
    if found.re is _NO_ATTRIBUTE and (
        module in sys.stdlib_module_names or module in groups()["often_hidden"]
    ):
        return "unknown-import"  # another release, or a file of the user's with that name
    if _always_there(entry, module, by_library):
        values["module"] = top
        return "partial-install"
    apart = module.startswith(("megatron.core", "megatron.bridge", "megatron.energon"))
    if top == "megatron" != module and not apart and found.re is _NO_MODULE:
        return "source-only"
    if lazy and found.re is _NO_NAME and "._" in module and top in ("numpy", "PIL", "pandas", "scipy"):
        return "mixed-releases"  # only the library itself imports from there
    if by_library:
        importing = frame and (found.re is not _NO_ATTRIBUTE or frame.function == "<module>")
        its_own = frame and frame.package == top and not lazy and importing
        return "mixed-releases" if its_own and top in history.libraries() else "package-clash"
    own = "circular import" in entry.text or any(
        top in f.path.split("/") for f in entry.frames if f.package is None
    )
    # Its top was found, and is none that PyPI is known for.
    part = found.re is _NO_MODULE and module != top and not is_package(module)
    own = own or (part and bool(re.search(r"\.(?:model|data|train)", module)))
    if not is_package(module) and not installed and (own or top in groups()["own"]):
        return "own-module"
    if found.re is _NO_MODULE and re.search(r"\.[A-Z][a-z]+[A-Z]\w*$", module):
        return "unknown-import"  # most likely a class, imported as if it were a module
    # With no history to go by, a name that an installed package lacks is taken for another release's.
    imported = found.re is not _NO_ATTRIBUTE or top in (
        "tensorflow",
        "keras",
        "jax",
    )  # these drop names by the dozen
    if re.search(r"import name '(?:Union|Optional|List|Tuple|Dict)' from 'torch", entry.text):
        return "removed-api"  # typing's names, which that module once happened to import
    well_read = top in history.libraries() and top not in (*groups()["fast_moving"], *groups()["distant"])
    if not well_read and imported and (installed or (is_package(module) and not own)):
        return "removed-api"
    if is_package(module) and "._" in module:
        return "removed-api"  # nobody guesses at a private module's names
    return "unknown-import"
