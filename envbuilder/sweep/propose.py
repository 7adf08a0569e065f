"""Find the releases that the matrix lacks, and write them up as a diff for a maintainer to review."""

import difflib
import email.message
import html
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import requests
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from envbuilder.inside.arch import MACHINE
from envbuilder.matrix import Matrix
from envbuilder.matrix.versions import key, minor, within
from envbuilder.project.model import COMPANIONS
from envbuilder.sources.mirrors import Sources, public
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.files import read_text
from envbuilder.support.record import Record

_FOLLOWED = ("torch", "triton", "deepspeed", "bitsandbytes")
_COMPANION_RELEASES = 6  # how many of the newest are read to find the one for a new torch
_FILE = re.compile(r"[\w.]+-(?P<version>\d+(?:\.\d+)*(?:\.post\d+)?)(?:\.tar\.gz|-(?P<tags>.+)\.whl)")

Columns = dict[str, str]


class Proposal(Record):
    releases: dict[str, dict[str, Columns]]  # package, version, column
    notes: tuple[str, ...]  # what metadata cannot tell
    diff: str  # applies with `patch -p1` in the folder above matrices/


@dataclass
class _Release:
    wheel: str | None = None  # one for our platform
    pythons: set[str] = field(default_factory=set)


class _Index:
    """A simple index (PEP 503) that serves each wheel's metadata beside it (PEP 658)."""

    def __init__(self, url: str, sources: Sources) -> None:
        self._url, self._sources = url.rstrip("/"), sources
        self._releases: dict[str, dict[str, _Release]] = {}
        self._metadata: dict[str, email.message.Message] = {}

    def _get(self, url: str) -> requests.Response:
        try:
            response = self._sources.get(url)
            response.raise_for_status()
            response.content  # noqa: B018  # read it here, where a cut transfer is caught
        except requests.RequestException as error:
            status = error.response.status_code if error.response is not None else type(error).__name__
            raise Unavailable(f"Cannot read {public(url)}: {status}.") from None
        return response

    def releases(self, package: str) -> dict[str, _Release]:
        """Final releases that are not yanked, oldest first."""
        if package not in self._releases:
            page = self._get(f"{self._url}/{package}/")
            found: dict[str, _Release] = {}
            for anchor in re.findall(r"<a\s(?:[^>\"]|\"[^\"]*\")*>", page.text):
                link = re.search(r'href="([^"]*)"', anchor)
                url = urldefrag(urljoin(page.url, html.unescape(link[1]))).url if link else ""
                file = _FILE.fullmatch(unquote(urlsplit(url).path.rpartition("/")[2]))
                if file and "data-yanked" not in anchor:
                    release, tags = found.setdefault(file["version"], _Release()), file["tags"] or ""
                    if re.search(rf"linux.*{MACHINE}|-any$", tags):
                        release.wheel = release.wheel or url
                        release.pythons.update(f"3.{n}" for n in re.findall(r"cp3(\d+)-cp3\d+m?-", tags))
            if not found:
                raise Unavailable(f"{public(page.url)} lists no release of {package}. Is it a simple index?")
            self._releases[package] = {version: found[version] for version in sorted(found, key=key)}
        return self._releases[package]

    def metadata(self, package: str, version: str) -> email.message.Message:
        url = f"{self.releases(package)[version].wheel}.metadata"
        if url not in self._metadata:
            self._metadata[url] = email.message_from_bytes(self._get(url).content)
        return self._metadata[url]

    def requires(self, package: str, version: str) -> dict[str, SpecifierSet]:
        found: dict[str, SpecifierSet] = {}
        for text in self.metadata(package, version).get_all("Requires-Dist", []):
            try:
                requirement = Requirement(text)
            except InvalidRequirement:
                raise Unavailable(f"The metadata of {package} {version} has a bad requirement.") from None
            if "extra" not in str(requirement.marker):
                found[canonicalize_name(requirement.name)] = requirement.specifier
        return found


def _span(versions: Iterable[str]) -> str:
    ordered = sorted(versions, key=key)
    return f"{ordered[0]}..{ordered[-1]}" if ordered else ""


def _floor(specifier: SpecifierSet | None) -> str:
    bounds = [part.version for part in specifier or () if part.operator in (">=", "==", "~=")]
    return bounds[0].removesuffix(".*") if bounds else ""


def _companion(index: _Index, package: str, torch: str) -> str:
    """The releases that pin this very torch, or else the newest that allows it and whatever follows."""
    versions = [version for version, release in index.releases(package).items() if release.wheel]
    needs = {
        v: index.requires(package, v).get("torch", SpecifierSet()) for v in versions[-_COMPANION_RELEASES:]
    }
    allowing = [version for version, specifier in needs.items() if torch in specifier]
    pinning = [version for version in allowing if str(needs[version]).startswith("==")]
    if pinning:
        return f"=={pinning[0]}" if len(pinning) == 1 else f">={pinning[0]},<={pinning[-1]}"
    return f">={allowing[-1]}" if allowing else ""


def _columns(index: _Index, package: str, version: str) -> Columns:
    pythons = _span(index.releases(package)[version].pythons)
    if package == "triton":
        return {"python": pythons}
    if package == "bitsandbytes":
        floors = {
            "torch": _floor(index.requires(package, version).get("torch")),
            "python": _floor(SpecifierSet(index.metadata(package, version).get("Requires-Python", ""))),
        }
        return {name: f"{floor}.." for name, floor in floors.items() if floor}
    if package == "torch":
        needs = index.requires(package, version)
        # Never from cuBLAS, which torch may pin apart from its toolkit.
        runtime = [
            needs[name] for name in needs if re.fullmatch(r"cuda-toolkit|nvidia-cuda-runtime(-cu\d+)?", name)
        ]
        cuda = minor(_floor(runtime[0])) if runtime else ""
        tritons = [triton for triton in index.releases("triton") if triton in needs.get("triton", ())]
        own = {"pypi": cuda, "builds": cuda, "python": pythons, "triton": tritons[-1] if tritons else ""}
        return own | {name: _companion(index, name, version) for name in COMPANIONS}
    return {}


def _inline(columns: Mapping[str, str]) -> str:
    cells = ", ".join(f"{name} = {json.dumps(value)}" for name, value in columns.items())
    return f"{{ {cells} }}" if cells else "{}"


def _with_entry(text: str, package: str, version: str, columns: Columns) -> str:
    """versions.toml with one more line, after the release that comes before it."""
    lines = text.splitlines()
    if f"[{package}]" not in lines:
        lines += ["", f"[{package}]"]
    place = lines.index(f"[{package}]") + 1
    while (
        place < len(lines)
        and (entry := re.match(r'"(.+?)" =', lines[place]))
        and key(entry[1]) < key(version)
    ):
        place += 1
    lines.insert(place, f'"{version}" = {_inline(columns)}')
    return "\n".join(lines) + "\n"


def _with_row(text: str, matrix: Matrix, releases: Mapping[str, Mapping[str, Columns]], torch: str) -> str:
    """stacks.toml with a row for a new torch, after the row of the torch before it, and modelled on that."""
    columns = releases["torch"][torch]
    earlier = [row for row in matrix.rows() if row.torch_source == "pypi" and key(row.torch) < key(torch)]
    model = max(earlier, key=lambda row: key(row.torch))
    row = {"torch": torch, "cuda": columns["pypi"], "python": model.python}
    if not within(model.python, columns["python"]):
        row["python"] = columns["python"].partition("..")[0]
    for package in ("deepspeed", "bitsandbytes"):
        known = [*matrix.catalog.known[package], *releases.get(package, ())]
        row[package] = getattr(model, package) if minor(model.torch) == minor(torch) else max(known, key=key)
    row["numpy"] = model.numpy
    after = re.compile(rf'(?m)^ *\{{ torch = "{re.escape(model.torch)}".*\n')
    return after.sub(lambda line: f"{line[0]}  {_inline(row)},\n", text, count=1)


def propose(matrix: Matrix, index_url: str | None, sources: Sources, today: str) -> Proposal:
    if not (url := index_url or sources.pypi):
        raise BadInput(
            "No package index is set.", hint="Give PyPI's simple index, or a mirror of it, with --index."
        )
    index = _Index(url, sources)
    known = matrix.catalog.known
    releases: dict[str, dict[str, Columns]] = {}
    for package in _FOLLOWED:
        for version, release in index.releases(package).items():
            new = version not in known[package] and key(version) > key(known[package][-1])
            if new and ".post" not in version and (release.wheel or package == "deepspeed"):
                columns = {name: value for name, value in _columns(index, package, version).items() if value}
                releases.setdefault(package, {})[version] = columns
    old = {name: read_text(matrix.folder / name) for name in ("versions.toml", "stacks.toml")}
    versions, stacks = old.values()
    notes = []
    for package, entries in releases.items():
        for version, columns in entries.items():
            versions = _with_entry(versions, package, version, columns)
    torches = releases.get("torch", {})
    for torch in reversed({minor(version): version for version in torches}.values()):
        columns = torches[torch]
        notes.append(
            f"torch {torch}: add its builds on PyTorch's index, and check its GPUs against the rule torch-gpu."
        )
        if missing := [name for name in ("pypi", "python", "triton") if name not in columns]:
            notes.append(f"torch {torch} gets no row: its metadata does not give {' or '.join(missing)}.")
        elif columns["pypi"] not in known["cuda"]:
            notes.append(
                f"torch {torch} gets no row: add CUDA {columns['pypi']} to versions.toml and toolkit-nvcc."
            )
        elif any(row.torch_source == "pypi" and key(row.torch) < key(torch) for row in matrix.rows()):
            stacks = _with_row(stacks, matrix, releases, torch)
    notes += [
        f"triton {v}: check its ptxas against triton-driver and triton-gpu."
        for v in releases.get("triton", ())
    ]
    notes += [
        f"bitsandbytes {v}: list the wheel's CUDA libraries in `cuda`."
        for v in releases.get("bitsandbytes", ())
    ]
    if releases and today > matrix.as_of:
        stacks = stacks.replace(f'as_of = "{matrix.as_of}"', f'as_of = "{today}"')
    diff = ""
    for (name, before), after in zip(old.items(), (versions, stacks), strict=True):
        path = f"{matrix.folder.name}/{name}"
        diff += "".join(
            difflib.unified_diff(before.splitlines(True), after.splitlines(True), f"a/{path}", f"b/{path}")
        )
    return Proposal(releases=releases, notes=tuple(notes), diff=diff)
