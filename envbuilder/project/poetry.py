"""Poetry's tables, rewritten in the standard's terms."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from envbuilder.support.errors import BadInput

Table = Mapping[str, Any]
_CLAUSE = re.compile(r"(\^|~=|~|[<>=!]=?)?\s*v?([\w.*+!]+)")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def git_url(url: str, revision: str, subdirectory: str) -> str:
    url = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", url.removeprefix("git+"))
    return f"git+{url}" + (revision and f"@{revision}") + (subdirectory and f"#subdirectory={subdirectory}")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, ValueError, KeyError, IndexError) as error:
        raise BadInput(f"{path}: [tool.poetry] is not as Poetry writes it: {error}.") from None


def _clauses(constraint: str) -> Iterator[tuple[str, str]]:
    """`^1.2` is `>=1.2,<2`, and `~1.2` is `>=1.2,<1.3`. PEP 440 has no "or", so the last alternative counts."""
    for operator, version in _CLAUSE.findall(constraint.split("|")[-1]):
        if operator in ("^", "~"):
            parts = [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
            first_nonzero = next((n for n, part in enumerate(parts) if part), len(parts) - 1)
            bumped = first_nonzero if operator == "^" else min(1, len(parts) - 1)
            yield ">=", version.partition("+")[0].removesuffix(".*")
            yield "<", ".".join(map(str, [*parts[:bumped], parts[bumped] + 1]))
        elif version != "*":
            yield (operator if operator not in ("", "=") else "=="), version


def _specifier(constraint: str) -> str:
    return ",".join(operator + version for operator, version in _clauses(constraint))


def _requirements(name: str, value: Any, folder: Path) -> Iterator[tuple[str, bool]]:
    """Each as PEP 508, and whether it is optional."""
    for entry in listed(value):
        entry = {"version": entry} if isinstance(entry, str) else entry
        text = name + (f"[{','.join(entry['extras'])}]" if entry.get("extras") else "")
        if "git" in entry:
            revision = entry.get("rev") or entry.get("tag") or entry.get("branch", "")
            text += f" @ {git_url(entry['git'], revision, entry.get('subdirectory', ''))} "
        elif "url" in entry or "path" in entry:
            text += f" @ {entry.get('url') or (folder / entry['path']).resolve().as_uri()} "
        else:
            text += _specifier(entry.get("version", "*"))
        markers = [
            f'python_{"full_" if version.count(".") > 1 else ""}version {operator} "{version}"'
            for operator, version in _clauses(entry.get("python", "*"))
        ]
        markers += [f'sys_platform == "{entry["platform"]}"'] if "platform" in entry else []
        markers += [f"({entry['markers']})"] if "markers" in entry else []
        yield text + (f"; {' and '.join(markers)}" if markers else ""), bool(entry.get("optional"))


def as_standard(table: Table, path: Path) -> dict[str, Any]:
    """The [project] table that says the same."""
    with _reading(path):
        given = dict(table["dependencies"])
        python = _specifier(given.pop("python", "*"))
        lines = {
            canonicalize_name(name): list(_requirements(name, value, path.parent))
            for name, value in given.items()
        }
        return {
            "name": str(table.get("name", "")),
            "requires-python": python,
            "dependencies": [text for found in lines.values() for text, optional in found if not optional],
            "optional-dependencies": {
                extra: [text for name in names for text, _ in lines.get(canonicalize_name(name), ())]
                for extra, names in table.get("extras", {}).items()
            },
        }


def groups(table: Table, path: Path) -> dict[str, list[str]]:
    with _reading(path):
        found = {name: group.get("dependencies", {}) for name, group in table.get("group", {}).items()}
        if "dev-dependencies" in table:
            found["dev"] = {**table["dev-dependencies"], **found.get("dev", {})}
        return {
            group: [text for name in given for text, _ in _requirements(name, given[name], path.parent)]
            for group, given in found.items()
        }


def indexes(table: Table, path: Path) -> list[str]:
    """The sources that are searched for everything, and those that a dependency names for Linux."""
    with _reading(path):
        named = {
            entry.get("source")
            for value in table.get("dependencies", {}).values()
            for entry in listed(value)
            if isinstance(entry, dict) and entry.get("platform", "linux") == "linux"
            if not re.search(r"==\s*.(?i:darwin|win)|!=\s*.(?i:linux)", entry.get("markers", ""))
        }
        return [
            str(source["url"])
            for source in table.get("source", ())
            if "url" in source and (source.get("priority") != "explicit" or source["name"] in named)
        ]
