"""Keep a folder's certificate.json true to its latest run."""

import tempfile
from pathlib import Path

from envbuilder.certificate.model import SIZE_LIMIT, Certificate
from envbuilder.support import cache
from envbuilder.support.errors import BadInput
from envbuilder.support.files import read_text, write_text

NAME = "certificate.json"
PREVIOUS = "previous-certificate.json"


def begin(folder: Path | None) -> Path:
    """Withdraw the folder's certificate, so that a run which never ends leaves no older pass standing.

    Gives the place for this run's logs, which is in the cache when there is no folder.
    """
    if folder is None:
        return Path(tempfile.mkdtemp(prefix="certify-", dir=cache.part("logs")))
    current = folder / NAME
    if current.exists():
        text = read_text(current, limit=SIZE_LIMIT)
        if '"check_set"' not in text:
            raise BadInput(
                f"{current} was not written by envbuilder.", hint="Move it away, or choose another --out."
            )
        write_text(folder / "logs" / PREVIOUS, text)
        current.unlink()
    return folder / "logs"


def save(folder: Path, certificate: Certificate) -> None:
    write_text(folder / NAME, certificate.to_json())
