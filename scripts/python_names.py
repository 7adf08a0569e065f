"""The names that a release's Python files define and use, read without running them.

Only the top-level statements and the signatures are parsed. Function bodies, which are nearly all of a library, are
only searched.
"""

import ast
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

_DEFINITION = re.compile(r"(?m)^(?:async )?(def|class) (\w+)")
_STATEMENT = re.compile(r"\n(?=[a-zA-Z_@])")
_DOCSTRING = re.compile(r'(?s)""".*?"""')
_SIGNATURE = r"(?ms)^{}(?:async )?def (\w+)\((.*?)\)(?: ->[^:]*)?:(?: *(?:#|\.\.\.|$))"
_FUNCTION, _METHOD = re.compile(_SIGNATURE.format("")), re.compile(_SIGNATURE.format("    "))
_FIELD = re.compile(r"(?m)^    (\w+)(?:: | = )")
_ATTRIBUTE = re.compile(r"self\.(\w+)(?:: [^=\n]+)? = ")
_BUFFER = re.compile(r'self\.register_(?:buffer|parameter)\(\s*"(\w+)"')
_TAKEN_OUT = re.compile(r'\bkwargs\.pop\(\s*"(\w+)"')
_ALIAS = re.compile(r"(?m)^([A-Z]\w+) = ([A-Z]\w+)$")
_UNGUARDED = re.compile(r"(?m)^(?:from (\.*)([\w.]*) import (\([^)]*|[^#\n]*)|import ([\w.]+))")
_LAZY = re.compile(r"(?m)^ *sys\.modules\[__name__\] = _LazyModule\(")
_SERVES = re.compile(
    r"(?m)^ *def __getattr__\((?!self)|__getattr__ = |Lazy\w*Module|lazy\w*\.attach|^ *sys\.modules\[__name__\]"
)
_NEVER_RUN = re.compile(r"(?:\w+\.)?TYPE_CHECKING|__name__ == '__main__'")
_SERVED = re.compile(r'"(\w+)": ')
_OFFERED = re.compile(r"(?m)^__all__(?: \+?= |\.extend\()[\[(]([^])]*)")
_GUARD = re.compile(r"is_(\w+)_available\(\)")
_RENAMED = re.compile(r"(?s)@deprecate_kwarg\(\s*(?:old_name=)?\"(\w+)\"(?=.*?def (\w+))")
# How a library tells, before it drops a name, what takes its place.
_SUCCESSORS = (
    re.compile(r'@deprecate_kwarg\(\s*(?:old_name=)?"(\w+)",[^()]{0,200}?new_name="(\w+)"'),
    re.compile(
        r"[`'\"](?:--|(?:\w+\.)+)?(\w+)(?:\(\))?[`']?(?: \w+)? (?:is|has been|was) (?:now )?(?:deprecated|renamed)\b"
        r"(?:(?!deprecated)[^`()=]){0,160}?\b(?:[Uu]s(?:e|ing)|favou?r of|to|replaced (?:by|with))[\s\"]+(?:the )?"
        r"[`']?(?:--|(?:\w+\.)+)?(\w+)(?:\(\))?(?:[`']| instead)"
    ),
)


@dataclass
class Class:
    bases: list[str]
    members: set[str]  # "method", "attribute", "method(argument"
    fields: set[str]
    values: set[str] = field(default_factory=set)  # what its methods set


@dataclass
class Module:
    names: set[str] = field(default_factory=set)  # defined here
    imported: set[str] = field(default_factory=set)  # from the same library
    borrowed: set[str] = field(default_factory=set)  # from another
    optional: dict[str, str] = field(default_factory=dict)  # names that are there only with another package
    stars: list[str] = field(default_factory=list)
    exported: list[str] | None = None
    gathers: bool = False  # it offers what the modules in its folder export, whatever it spells out
    lazy: bool = False  # it may serve at run time what it imports for a type checker
    stubbed: bool = False  # only its .pyi spells out what it offers
    uses: set[str] = field(default_factory=set)  # dotted names of other libraries
    loads: set[str] = field(default_factory=set)  # the imports under no `if` or `try`
    classes: dict[str, Class] = field(default_factory=dict)
    arguments: set[str] = field(default_factory=set)  # "function(argument"
    successors: set[str] = field(default_factory=set)  # "old:new"


def _parse(source: str) -> list[ast.stmt]:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(source).body
        except SyntaxError:
            return []


def _declared(listed: str) -> Iterator[str]:
    """Each argument. One that is required comes again, after `!`."""
    for node in _parse(f"def f({listed}): pass"):
        if isinstance(node, ast.FunctionDef):
            placed, named = ([one.arg for one in part] for part in (node.args.args, node.args.kwonlyargs))
            yield from (*placed, *named)
            yield from (f"!{one}" for one in placed[: len(placed) - len(node.args.defaults)])
            yield from (
                f"!{one}" for one, given in zip(named, node.args.kw_defaults, strict=True) if not given
            )


def _arguments(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    parts = pattern.split(text)[1:]
    for name, listed, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        yield name
        yield from (f"{name}({one}" for one in (*_declared(listed), *_TAKEN_OUT.findall(body)))
    if "@deprecate_kwarg" in text:  # the old name is still accepted
        yield from (f"{name}({old}" for old, name in _RENAMED.findall(text))


def _absolute(package: str, level: int, module: str | None) -> str:
    above = package.split(".")[: package.count(".") + 2 - level] if level else []
    return ".".join([*above, *filter(None, [module])])


def _loads(source: str, package: str) -> Iterator[str]:
    for found in _UNGUARDED.finditer(source):
        origin = found[4] or _absolute(package, len(found[1]), found[2])
        names = re.findall(r"\w+", re.sub(r"#.*| as \w+", "", found[3] or ""))
        yield from (origin, *(f"{origin}.{name}" for name in names))


def _take(nodes: list[ast.stmt], module: Module, package: str) -> None:
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            origin = _absolute(package, node.level, node.module)
            own = origin.partition(".")[0] == package.partition(".")[0]
            for alias in node.names:
                if alias.name == "*":
                    module.stars.append(origin)
                else:
                    (module.imported if own else module.borrowed).add(alias.asname or alias.name)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            module.names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            mentioned = (one for target in targets for one in ast.walk(target) if isinstance(one, ast.Name))
            names = {one.id for one in mentioned if isinstance(one.ctx, ast.Store)}  # not `os` of `os.x = 1`
            module.names |= names
            if "__all__" in names and isinstance(node.value, ast.List | ast.Tuple):
                module.exported = [str(v.value) for v in node.value.elts if isinstance(v, ast.Constant)]
        elif isinstance(node, ast.If) and not module.lazy and _NEVER_RUN.fullmatch(ast.unparse(node.test)):
            _take(node.orelse, module, package)
        else:
            if (
                isinstance(node, ast.If)
                and not node.orelse
                and (needs := _GUARD.fullmatch(ast.unparse(node.test)))
            ):
                _take(node.body, guarded := Module(), package)
                module.optional |= dict.fromkeys(guarded.names | guarded.imported, needs[1])
            for part in ("body", "orelse", "handlers"):
                _take(getattr(node, part, []), module, package)


def read_module(source: str, package: str, others: Collection[str], *, signatures: bool) -> Module:
    source = _DOCSTRING.sub('""', source)
    module = Module(loads=set(_loads(source, package)), gathers="define_import_structure(_file)" in source)
    module.lazy, module.stubbed = bool(_SERVES.search(source)), "attach_stub(" in source
    if "deprecate" in source or "renamed" in source:
        module.successors = {":".join(pair) for pattern in _SUCCESSORS for pair in pattern.findall(source)}
    pieces = _STATEMENT.split(source)
    top, decorators = [], ""
    for piece in pieces:
        if piece.startswith("@"):
            decorators += piece + "\n"
        elif found := _DEFINITION.match(piece):
            module.names.add(found[2])
            if found[2] == "__getattr__":  # it goes on serving the deprecated names that its tables list
                module.names.update(_SERVED.findall(piece))
            if signatures and found[1] == "def":
                module.arguments.update(
                    key for key in _arguments(_FUNCTION, decorators + piece) if "(" in key
                )
            elif signatures:
                bases = re.match(r"class \w+\(([^)]*)\)", piece)
                fields = set(_FIELD.findall(piece))
                values = {*_ATTRIBUTE.findall(piece), *_BUFFER.findall(piece)}
                members = {*_arguments(_METHOD, piece), *values, *fields}
                module.classes[found[2]] = Class(
                    re.findall(r"\w+", bases[1]) if bases else [], members, fields, values
                )
            decorators = ""
        else:
            top.append(piece)
    module.classes |= {
        old: module.classes[new] for old, new in _ALIAS.findall(source) if new in module.classes
    }
    _take(_parse("\n".join(top)) or _parse(source), module, package)
    offered = {name for listed in _OFFERED.findall(source) for name in re.findall(r"\w+", listed)}
    module.names |= module.borrowed & offered  # as torch offers math's `inf`
    if _LAZY.search(source) and "_import_structure = {" in source:  # it replaces itself with what that lists
        quoted = set(re.findall(r"[\"'](\w+)[\"']", source))
        module.names &= quoted
        module.imported &= quoted
    for library in (name for name in others if name in source):
        module.uses.update(re.findall(rf"{library}(?<![\w.]{library})(?:\.\w+)+", source))
        for origin, listed in re.findall(rf"from ({library}(?:\.\w+)*) import (\([^)]*|.*)", source):
            module.uses.update(f"{origin}.{name}" for name in re.findall(r"\w+", listed))
    return module


def visible(modules: Mapping[str, Module], name: str, seen: dict[str, set[str]]) -> set[str]:
    """Every name that can be imported from a module, those of its `import *` included."""
    if name not in seen:
        module = modules[name]
        seen[name] = names = module.names | module.imported
        below = (one for one in modules if one.rpartition(".")[0] == name) if module.gathers else ()
        gathered = [one for one in below if modules[one].exported or modules[one].gathers]
        for star in filter(modules.__contains__, [*module.stars, *gathered]):
            public = modules[star].exported
            names.update(public or (one for one in visible(modules, star, seen) if one[0] != "_"))
    return seen[name]


def prefixes(dotted: str) -> list[str]:
    return list(accumulate(dotted.split("."), "{}.{}".format))


def loaded(modules: Mapping[str, Module], roots: Collection[str]) -> set[str]:
    """Every module and name that an import of these modules surely asks for."""
    found, waiting = set[str](), list(roots)
    while waiting:
        for name in set(prefixes(waiting.pop())) - found:
            found.add(name)
            waiting += modules.get(name, Module()).loads
    return found


def members(classes: Mapping[str, Class], name: str, above: tuple[str, ...] = ()) -> set[str]:
    """With what it inherits. A class with no __init__ of its own is taken for a dataclass."""
    own = classes[name]
    found = set(own.members)
    if "__init__" not in found:
        found |= {f"__init__({one}" for one in own.fields}
    for base in own.bases:
        if base in classes and base not in (name, *above):
            inherited = members(classes, base, (name, *above))
            found |= {key for key in inherited if key.partition("(")[0] not in own.members}
    return found
