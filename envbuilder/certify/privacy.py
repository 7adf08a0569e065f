"""Keep host names, user names and home paths out of a certificate, which is made to be shared."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Mapping
from typing import Any

from envbuilder.support.progress import printable

_NAMES_NOBODY = {"", "root", "localhost"}
_ANY_HOME = re.compile(r"(?<![\w.$~-])/(?:home|Users)/[^/\s'\"]+")


class Anonymiser:
    def __init__(self, folders: Mapping[str, str]) -> None:
        """`folders` maps paths to the labels that stand for them."""
        home = os.path.expanduser("~")
        labels = {home: "~", os.path.realpath(home): "~", **folders}
        self._folders = [
            (
                re.compile(rf"(?<![\w.$~]){re.escape(folder)}(?![\w-])|(?<=-[IL]){re.escape(folder)}"),
                labels[folder],
            )
            for folder in sorted(labels, key=len, reverse=True)
            if folder.startswith("/") and folder not in ("/", "/usr")
        ]
        host = socket.gethostname()
        names = {host: "HOST", host.split(".")[0]: "HOST"}
        with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
            names[getpass.getuser()] = "USER"
        self._names = [
            (re.compile(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])"), label)
            for name, label in names.items()
            if name not in _NAMES_NOBODY
        ]

    def text(self, text: str) -> str:
        text = printable(text.encode(errors="replace").decode())
        for pattern, label in self._folders:
            text = pattern.sub(label, text)
        text = _ANY_HOME.sub("~", text)
        for pattern, label in self._names:
            text = pattern.sub(label, text)
        return text

    def details(self, value: Any) -> Any:
        """Checks report figures, versions and paths. Only the paths can name anyone."""
        if isinstance(value, dict):
            return {key: self.details(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.details(item) for item in value]
        return self.text(value) if isinstance(value, str) and value.startswith("/") else value
