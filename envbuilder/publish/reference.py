"""The REPO that a user typed."""

import re
from dataclasses import dataclass

from envbuilder.image.oci import DIGEST
from envbuilder.support.errors import BadInput

TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_LABEL = r"[A-Za-z0-9][A-Za-z0-9-]{0,62}"
_HOST = rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::(?:[1-5]?[0-9]{{1,4}}|6[0-5][0-9]{{3}}))?"
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(rf"({_HOST})/({_PART}(?:/{_PART})*)(?::({TAG}))?(?:@({DIGEST}))?")
_EXAMPLE = "For example: registry.example.com/team/training"


@dataclass(frozen=True)
class Repository:
    host: str
    path: str
    pin: str | None = None  # the tag or digest that came with it

    def __str__(self) -> str:
        return f"{self.host}/{self.path}"

    def at(self, pin: str) -> str:
        return f"{self}{'@' if ':' in pin else ':'}{pin}"


def parse_repository(text: str) -> Repository:
    """The registry must be named, so that a slip cannot publish an image on a public one."""
    text = text.strip().removeprefix("docker://").rstrip("/")
    if "://" in text or "@" in text.replace("@sha256:", ""):  # not quoted: it may hold a password
        raise BadInput("A repository's name has no scheme and no log-in: use `docker login`.", hint=_EXAMPLE)
    host = text.partition("/")[0].lower()
    if "/" not in text or not (host == "localhost" or "." in host or ":" in host):
        raise BadInput(f"{text[:200]!r} does not name a registry and a repository in it.", hint=_EXAMPLE)
    if len(text) > 500 or not (found := _REFERENCE.fullmatch(text)):
        raise BadInput(
            f"{text[:200]!r} is not a repository's name, which has lower-case letters, digits and . _ - /",
            hint=_EXAMPLE,
        )
    return Repository(host, found[2], found[4] or found[3])
