"""Errors that a user should read, each with its exit code."""

from pathlib import Path


class EnvbuilderError(Exception):
    """Shown as a message, a hint and the path of a log, never as a traceback."""

    exit_code = 1

    def __init__(self, message: str, *, hint: str | None = None, log: Path | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.log = log


class Refused(EnvbuilderError):
    """The answer is no: incompatible, a wrong hash, a failed build, a level that is too low."""

    exit_code = 1


class BadInput(EnvbuilderError):
    """A flag, file or setting is wrong."""

    exit_code = 2


class Unavailable(EnvbuilderError):
    """Something outside is missing: the network, disk space, an engine."""

    exit_code = 3
