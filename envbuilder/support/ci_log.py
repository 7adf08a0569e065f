"""The marks that GitHub Actions and GitLab read in a job's log. Elsewhere there are none."""

import contextlib
import os
import time

VARIABLES = ("GITHUB_ACTIONS", "GITLAB_CI", "GITHUB_STEP_SUMMARY")
_SUMMARY_BYTES = 1_000_000  # GitHub drops a step's whole summary when it passes 1 MiB


def _github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def active() -> bool:
    return _github() or os.environ.get("GITLAB_CI") == "true"


class Fold:
    def __init__(self, title: str) -> None:
        self._title, self._name = " ".join(title.splitlines()), f"envbuilder_{os.urandom(4).hex()}"

    @property
    def start(self) -> str:
        if _github():
            return f"::group::{_escaped(self._title)}\n"
        return f"\x1b[0Ksection_start:{time.time():.0f}:{self._name}[collapsed=true]\r\x1b[0K{self._title}\n"

    @property
    def end(self) -> str:
        return (
            "::endgroup::\n" if _github() else f"\x1b[0Ksection_end:{time.time():.0f}:{self._name}\r\x1b[0K\n"
        )


def fold(title: str) -> Fold | None:
    return Fold(title) if active() else None


def quoted(title: str, text: str) -> str:
    """A folded piece of a log. Nothing in it is taken for a command to the runner."""
    if not (marks := fold(title)):
        return ""
    token = os.urandom(12).hex()
    body = f"::stop-commands::{token}\n{text}\n::{token}::\n" if _github() else f"{text}\n"
    return marks.start + body + marks.end


def annotation(title: str, message: str) -> str:
    title = _escaped(title).replace(":", "%3A").replace(",", "%2C")
    return f"::error title={title}::{_escaped(message)}\n" if _github() else ""


def add_to_summary(markdown: str) -> None:
    if not (_github() and (path := os.environ.get("GITHUB_STEP_SUMMARY"))):
        return
    if len(markdown.encode()) > _SUMMARY_BYTES:
        kept = markdown.encode()[:_SUMMARY_BYTES].decode(errors="ignore").rpartition("\n")[0]
        markdown = f"{kept}\n\nThe rest is over GitHub's limit for a summary."
    with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
        file.write(markdown + "\n")
