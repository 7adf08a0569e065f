"""The list of kinds in docs/diagnose.md: python scripts/diagnose_kinds.py docs/diagnose.md"""

import re
import sys
from pathlib import Path

from envbuilder.diagnose.signatures import Signature, topics
from envbuilder.support.files import read_text, write_text

MARK = "<!-- Generated from envbuilder/diagnose/kinds/ to the end of the page. -->"


def _row(signature: Signature) -> str:
    cause = signature.cause.replace("{stage}", "").replace(" {suspects}", "")
    cause = re.sub(r"\{(\w+)\}", lambda found: f"*{found[1].upper()}*", cause.replace("~", r"\~"))
    return f"| `{signature.kind}` | {'none' if signature.role == 'harmless' else signature.blame} | {cause} |"


def refreshed(page: str) -> str:
    """The page, with its tables made from the signatures."""
    tables = (
        "\n".join([f"### {title}", "", "| Kind | Blame | Cause |", "|---|---|---|", *map(_row, signatures)])
        for title, signatures in topics().items()
    )
    return "\n\n".join([page.partition(MARK)[0] + MARK, *tables]) + "\n"


if __name__ == "__main__":
    write_text(Path(sys.argv[1]), refreshed(read_text(Path(sys.argv[1]))))
