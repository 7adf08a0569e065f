"""envbuilder list"""

import sys
from collections import Counter
from typing import Annotated

import typer

from envbuilder.cli.output import Json, print_json, print_text
from envbuilder.cli.stack_flags import StackFlags, with_stack_flags
from envbuilder.support.progress import printable

_COLUMNS = {
    "id": "id",
    "level": "level",
    "torch_source": "torch from",
    "deepspeed": "DeepSpeed",
    "triton": "triton",
    "bitsandbytes": "bitsandbytes",
    "gpus": "targets",
}


def _table(rows: list[dict[str, str]]) -> str:
    widths = {name: max(len(row[name]) for row in (_COLUMNS, *rows)) for name in _COLUMNS}
    lines = ("  ".join(row[name].ljust(width) for name, width in widths.items()) for row in (_COLUMNS, *rows))
    return "\n".join(line.rstrip() for line in lines)


@with_stack_flags
def list_rows(
    flags: StackFlags,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the whole grid as Markdown.")] = False,
    as_json: Json = False,
) -> None:
    """Show the matrix and each row's level. Stack flags narrow it."""
    from envbuilder.matrix import markdown_grid

    matrix = flags.matrix()
    entries = matrix.entries()
    for refusal in entries.refused:
        print(printable(f"refused: {refusal}"), file=sys.stderr)
    if markdown and not as_json:
        print_text(markdown_grid(matrix).rstrip())
        return
    rows = [
        {**entry.stack.model_dump(mode="json"), "id": entry.id, "level": matrix.level_of(entry.stack)}
        for entry in matrix.matching(flags.filter())
    ]
    if as_json:
        print_json(rows)
    elif rows:
        counts = ", ".join(
            f"{count} {level}" for level, count in Counter(row["level"] for row in rows).items()
        )
        print_text(_table([{**row, "gpus": " ".join(row["gpus"])} for row in rows]) + f"\n\n{counts}")
    else:
        print_text("No row matches. `envbuilder check` also judges stacks that are not rows.")
