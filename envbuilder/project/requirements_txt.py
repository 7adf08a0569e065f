"""pip's requirements format, read into a Project."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from envbuilder.project.facts import project_facts
from envbuilder.project.model import LocalFolder, Project
from envbuilder.support.errors import BadInput
from envbuilder.support.files import read_text
from envbuilder.support.redact import redact

_MOST_FILES = 100
_LONGEST_LINE = 2000  # without its --hash options
_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_WITH_VALUE = (
    *_LONG_NAMES.values(),
    "--extra-index-url",
    "--trusted-host",
    "--no-binary",
    "--only-binary",
    "--use-feature",
)
_SWITCHES = (
    "--pre",
    "--prefer-binary",
    "--require-hashes",
    "--no-index",
    "--no-build-isolation",
    "--no-deps",
    "--no-cache-dir",
    "--upgrade",
    "-U",
)
_ARCHIVE = re.compile(r"(?i)\.(whl|tar\.gz|tgz|zip)$")
# Where conda built a package, as `pip freeze` prints it in place of the version.
_CONDA_BUILD = re.compile(
    r"_\d{10,13}/(?:work|_build_env)\b|/(?:conda-bld|croot|feedstock_root|rattler-build)"
)
_URL = re.compile(r"(?i)[a-z][a-z0-9+.-]*://")


def refuse_credentials(text: str, origin: str) -> None:
    """A lock is committed and shared, so no address in it may hold a secret."""
    text = re.sub(r"(?<=ssh://)[\w.-]+@", "", text)  # git@host is a user name, and the key stays at home
    text = re.sub(r"file://\S*", "", text)  # a folder may well be called t
    if redact(text) != text or re.search(r"://[^/\s:\[]*:(?!\d+(?:/|\s|$))\S*@", text):
        raise BadInput(
            f"{origin} has a password or token in a URL, which would end up in the lock.",
            hint="Put it in ~/.netrc (machine HOST login USER password SECRET), and leave it out of the URL.",
        )


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield number - len(parts) + 1, "".join(parts)
            parts = []


def read_file(
    project: Project, path: Path, *, constraint: bool = False, parents: tuple[str, ...] = ()
) -> None:
    real = os.path.realpath(path)
    if real in parents:
        raise BadInput(f"{path} includes itself.")
    project.files_read += 1
    if project.files_read > _MOST_FILES:
        raise BadInput(f"{path} is past the limit of {_MOST_FILES} requirements files.")
    text = read_text(path)
    if not text.strip():
        project.notes.append(f"{path} is empty.")
    for number, line in _logical_lines(text):
        read_line(
            project, line, f"{path}:{number}", path.parent, constraint=constraint, parents=(*parents, real)
        )


def read_line(
    project: Project,
    line: str,
    origin: str,
    folder: Path,
    *,
    constraint: bool = False,
    parents: tuple[str, ...] = (),
) -> None:
    """One requirement or a run of options. Paths are relative to `folder`."""
    line, hashes = re.subn(r"(?<=\s)--hash[= ]\S+", "", line)
    line = " ".join(line.split())
    if len(line) > _LONGEST_LINE or "\0" in line:
        raise BadInput(
            f"{origin} is not a requirement: it is binary, or over {_LONGEST_LINE} characters long."
        )
    refuse_credentials(line, origin)
    if "${" in line:
        raise BadInput(f"{origin} uses an environment variable, and a lock must mean the same everywhere.")
    if hashes:
        project.notes.append("--hash options are left out: the lock has a hash of its own for every file.")
    if line and not line.startswith("-"):
        requirement, *options = re.split(r" (?=--?[A-Za-z])", line)
        _requirement(project, requirement, origin, folder, constraint)
        line = " ".join(options)
    for option, value in _options(line, origin):
        if option in ("--requirement", "--constraint"):
            if _URL.match(value):
                raise BadInput(f"{origin} includes a file by URL.", hint="Save the file, and include that.")
            included = folder / value.replace("\\", "/")
            read_file(project, included, constraint=constraint or option == "--constraint", parents=parents)
        elif option == "--editable":
            _requirement(project, value, origin, folder, constraint, editable=True)
        elif option in ("--index-url", "--extra-index-url", "--find-links"):
            read_index(project, option, value, origin)
        else:
            project.notes.append(f"{origin}: {option} is left out.")


def _options(line: str, origin: str) -> Iterator[tuple[str, str]]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        words = iter(list(lexer))
    except ValueError:
        raise BadInput(f"{origin} has a quote that is never closed.") from None
    for word in words:
        option, _, value = word.partition("=")
        if word[:2] in _LONG_NAMES:
            option, value = _LONG_NAMES[word[:2]], word[2:]
        if option in _WITH_VALUE:
            value = value or next(words, "")
            if not value:
                raise BadInput(f"{origin}: {option} needs a value.")
        elif option not in _SWITCHES:
            raise BadInput(f"{origin}: {option} is not an option that envbuilder reads.")
        yield option, value


def read_index(project: Project, option: str, url: str, origin: str) -> None:
    refuse_credentials(url, origin)
    url = url.rstrip("/")
    mirror = os.environ.get("ENVBUILDER_PYTORCH_INDEX", "").rstrip("/")
    end = re.search(r"/(?:(nightly|test)/)?(cu\d+|cpu|xpu|rocm[\d.]+|whl)(?:/torch\w*(?:\.html)?)?$", url)
    if end and ("pytorch" in url.lower() or (mirror and url.startswith(f"{mirror}/"))):
        if end[2] != "whl":
            project.built_for(end[1] or end[2], origin)
    elif option == "--find-links":
        raise BadInput(
            f"{origin}: --find-links cannot be locked.",
            hint="Name the file itself (package @ URL), or use --extra-index-url.",
        )
    elif not re.match(r"(?i)(https?|file)://", url):
        raise BadInput(f"{origin}: {option} needs an http, https or file address.")
    else:
        project.indexes.append(url)


def _named(url: str) -> str:
    """A bare URL as PEP 508, named by its #egg, its file, or else its repository."""
    parts = urlsplit(url)
    fragment = {name: values[0] for name, values in parse_qs(parts.fragment).items()}
    path = unquote(parts.path).rstrip("/")
    if "egg" in fragment:
        name = re.split(r"[=<>]|-\d", fragment["egg"])[0]
    elif "+" in parts.scheme:
        name = path.partition("@")[0].rpartition("/")[2].removesuffix(".git")
    else:
        repository, archive, _ = path.partition("/archive/")
        name = re.split(r"-\d", _ARCHIVE.sub("", (repository if archive else path).rpartition("/")[2]))[0]
    kept = "&".join(part for part in parts.fragment.split("&") if part and not part.startswith("egg="))
    return f"{name} @ {url.partition('#')[0]}" + (f"#{kept}" if kept else "")


def parse(text: str, origin: str) -> Requirement:
    try:
        requirement = Requirement(text.strip())
        urlsplit(requirement.url or "")
    except (InvalidRequirement, ValueError, RecursionError):
        conda_like = re.match(r"[\w.-]+ ?=[^=]", text)
        hint = "pip pins with ==, and conda's specs belong in an environment.yml." if conda_like else None
        raise BadInput(f"{origin}: {text[:100]!r} is not a requirement.", hint=hint) from None
    return requirement


def add(
    project: Project, requirement: Requirement, origin: str, folder: Path, *, constraint: bool = False
) -> None:
    """A requirement that may name a local file or folder."""
    name, address = canonicalize_name(requirement.name), urlsplit(requirement.url or "")
    local = folder / unquote(address.path)
    named = bool(requirement.url) and address.scheme in ("file", "")
    if named and name not in project.overrides and name not in project.without:
        if _CONDA_BUILD.search(address.path) and not os.path.exists(local):
            if project_facts().not_from_an_index.fullmatch(name):
                return project.leave_out(name, "they belong to the machine that the list was made on")
            project.notes.append("The list gives no version for the packages that conda installed.")
            requirement.url = None
        elif os.path.isdir(local):
            return project.folders.append(LocalFolder(local, _extras(requirement.extras), origin))
        elif os.path.exists(local):
            requirement.url = requirement.url if address.scheme else local.resolve().as_uri()
        else:
            raise BadInput(
                f"{origin}: {local} does not exist.", hint=f"To take {name} from the index: --override {name}"
            )
    return project.add(requirement, origin, constraint=constraint)


def _extras(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(canonicalize_name(name.strip()) for name in names if name.strip()))


def _requirement(
    project: Project, text: str, origin: str, folder: Path, constraint: bool, *, editable: bool = False
) -> None:
    target, separator, marker = text.partition("; ")
    target = target.strip()
    try:
        if _URL.match(target):
            text = f"{_named(target)} {separator}{marker}"
        elif _ARCHIVE.search(target) and "://" not in target and " @ " not in target:
            text = f"{_named((folder / target).resolve().as_uri())} {separator}{marker}"
        elif re.match(r"[./~]|[\w.-]+/|[A-Za-z]:\\", target) or (editable and " @ " not in target):
            path, _, extras = target.partition("[")
            # pip reads it from the current folder, which for requirements/dev.txt is the one above.
            base = folder.parent if folder.name == "requirements" and not path.startswith("..") else folder
            local = base / os.path.expanduser(path)
            return project.folders.append(LocalFolder(local, _extras(extras.rstrip("]").split(",")), origin))
    except ValueError:
        pass  # no address after all, as `parse` will say
    return add(project, parse(text, origin), origin, folder, constraint=constraint)
