"""PyTorch's index, or a mirror of it: where its pages are, and what they list for one CUDA build."""

import contextlib
import functools
import hashlib
import html
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import url2pathname

import requests

from envbuilder.inside.arch import MACHINE
from envbuilder.inside.install import torch_page
from envbuilder.matrix.versions import build_tag
from envbuilder.sources.download import download
from envbuilder.sources.failures import network_hint
from envbuilder.sources.mirrors import Sources, public
from envbuilder.support import cache
from envbuilder.support.errors import Unavailable
from envbuilder.support.files import write_text

Link = dict[str, str]  # the attributes of an <a>, with `href` made absolute

# What follows a mirror's address: as PyTorch has it, as a simple index, as a page for each build, or nothing.
_LAYOUTS = ("/{build}/{name}", "/{build}/simple/{name}", "/simple/{name}", "/{name}", "/{build}", "/#{name}")
_BLOCKED = (403, 407, 451)
_hashes: dict[str, str] = {}  # of the wheels that this run had to download, by address


class _Links(HTMLParser):
    def __init__(self, page: str, text: str) -> None:
        super().__init__()
        self.page = page
        self.found: list[Link] = []
        self.feed(text)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = {name: value or "" for name, value in attrs}
        if tag == "a" and "href" in link:
            self.found.append(link | {"href": urljoin(self.page, link["href"])})


def _filename(link: Link) -> str:
    return unquote(urlsplit(link["href"]).path).rpartition("/")[2]


def _release(link: Link) -> list[str]:
    """The name and version in a wheel's address."""
    filename = _filename(link)
    return filename.split("-")[:2] if filename.endswith(".whl") and "-" in filename else ["", ""]


class TorchIndex:
    def __init__(self, sources: Sources, torch_cuda: str, *, retries: int = 3) -> None:
        self.sources, self.build, self.retries = sources, build_tag(torch_cuda), retries
        self._page = functools.cache(self._read)

    def _read(self, url: str) -> list[Link]:
        if url.startswith("file:"):
            return [{"href": path.as_uri()} for path in Path(url2pathname(urlsplit(url).path)).glob("*.whl")]
        try:
            with self.sources.get(url, retries=self.retries) as response:
                if response.status_code in (403, 404):  # the real index answers 403 for a page that it lacks
                    return []
                response.raise_for_status()
                return _Links(response.url, response.text).found
        except requests.RequestException as error:
            raise Unavailable(
                f"Cannot read {public(url)}: {error}", hint=network_hint(f"/{self.build} {error}")
            ) from error

    def _files(self, layout: str, name: str) -> list[Link]:
        links = self._page(torch_page(self.sources.torch_index + layout, self.build, name))
        wanted = (name.replace("-", "_"), self.build)
        return [link for link in links if (_release(link)[0], _release(link)[1].partition("+")[2]) == wanted]

    @property
    def _note(self) -> Path:
        name = hashlib.sha256(f"{public(self.sources.torch_index)} {self.build}".encode()).hexdigest()[:16]
        return cache.part("sources") / f"torch-index-{name}.txt"

    @functools.cached_property
    def layout(self) -> str:
        index = self.sources.torch_index
        for layout in ("",) if "{" in index or not self.sources.pytorch else _LAYOUTS:
            if self._files(layout, "torch"):
                write_text(self._note, layout)
                return layout
        raise Unavailable(
            f"{public(index)} lists no torch for {self.build}, or does not let this machine read it.",
            hint="Check ENVBUILDER_PYTORCH_INDEX and its log-in, or pass --torch-source pypi.",
        )

    def versions(self, name: str) -> set[str]:
        """Without the +cuXXX."""
        return {_release(link)[1].partition("+")[0] for link in self._files(self.layout, name)}

    @functools.cached_property
    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(prefix="envbuilder-")  # private: a link may hold the log-in

    def find_links(self, versions: Mapping[str, str], python: str) -> dict[str, str]:
        """Show uv these packages alone, so that the index's old copies of others cannot win."""
        tags = rf"-(py3-none|cp3\d+-abi3|cp{python.replace('.', '')}-cp\d+)-(any|\S*linux\w*_{MACHINE})\.whl$"
        links = [
            dict(link)
            for name, version in versions.items()
            for link in self._files(self.layout, name)
            if _release(link)[1].startswith(version.partition("+")[0] + "+")
            and re.search(tags, _filename(link))
        ]
        pages = {
            torch_page(self.sources.torch_index + self.layout, self.build, name): name for name in versions
        }
        alone = all(
            _release(link)[0] in ("", name) for page, name in pages.items() for link in self._page(page)
        )
        unhashed = [link for link in links if "#sha256=" not in link["href"]]
        if alone and not unhashed:  # uv can keep what it learns under these addresses
            return {"UV_FIND_LINKS": ",".join(pages)}
        for link in unhashed:  # or uv would fetch it for each solve. The installer takes this copy.
            url = link["href"].partition("#")[0]
            _hashes[url] = _hashes.get(url) or download(url, _filename(link), None, self.sources).parent.name
            link["href"] = f"{url}#sha256={_hashes[url]}"
        anchors = (" ".join(f'{key}="{html.escape(text)}"' for key, text in link.items()) for link in links)
        page = Path(self._scratch.name, "torch.html")
        page.write_text("".join(f"<a {attributes}></a>\n" for attributes in anchors), "utf-8")
        return {"UV_FIND_LINKS": page.as_uri()}

    def for_installer(self) -> Sources:
        """With the layout written into the address. It is remembered, so that a warm cache needs no network."""
        with contextlib.suppress(Unavailable):  # then the installer says what is wrong, if it needs the index
            if self.sources.pytorch and "{" not in self.sources.pytorch:
                layout = self._note.read_text() if self._note.exists() else self.layout
                return replace(self.sources, pytorch=self.sources.pytorch + layout)
        return self.sources


def reachable(sources: Sources, torch_cuda: str) -> bool:
    """False if the pages or the wheels, which are on another host, are blocked. Any other fault is an error later."""
    index = TorchIndex(sources, torch_cuda, retries=0)
    try:
        with sources.get(index._files(index.layout, "torch")[-1]["href"], retries=0) as response:
            return response.status_code not in _BLOCKED
    except (Unavailable, requests.RequestException) as error:
        cause = error.__cause__ if isinstance(error, Unavailable) else error
    if cause is None:  # every page was denied. PyTorch's own has torch for each build, so that is a firewall.
        return bool(sources.pytorch)
    connected = isinstance(cause, requests.exceptions.SSLError) or "Connection aborted" in str(cause)
    return connected or not isinstance(cause, requests.ConnectionError)
