"""Keep credentials out of locks, logs, certificates and errors."""

import re

_HIDDEN = "***"
_PATTERNS = (  # each keeps its first group and hides the rest
    re.compile(r"(://)(?!git@)[^/\s]+(?=@)"),  # user:password@host
    re.compile(r"(://[^\s\"']{1,200}?/t/)[^/\s]+(?=/)"),  # conda's /t/TOKEN/
    re.compile(r"(?i)([?&][\w-]{0,30}(?:token|signature|credential|password)=)[^&\s\"']+"),
)
_secrets: set[str] = set()


def remember(secret: str) -> None:
    """Hide this text wherever it shows up later, inside a URL or not."""
    if len(secret) >= 6:  # shorter ones would blank ordinary words; inside a URL they are hidden anyway
        _secrets.add(secret)


def redact(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, _HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text
