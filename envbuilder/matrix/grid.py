"""The matrix as a Markdown table, for the README."""

from envbuilder.matrix.core import Matrix
from envbuilder.matrix.versions import build_tag, key
from envbuilder.support.stack import Stack


def _table(lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (lines[0], ["---"] * len(lines[0]), *lines[1:]))


def markdown_grid(matrix: Matrix) -> str:
    """torch down and the toolkit across, each cell with its row's level. Rows that vary a cell follow it."""
    cells: dict[tuple[str, str, str], Stack] = {}
    for row in matrix.rows():
        cells.setdefault((row.torch, row.cuda, row.torch_source), row)
    toolkits = sorted({cuda for _, cuda, _ in cells}, key=key)

    def cell(torch: str, cuda: str) -> str:
        rows = [row for source in ("pypi", "pytorch") if (row := cells.get((torch, cuda, source)))]
        return ", ".join(
            matrix.level_of(row)
            + ("" if row.torch_cuda == cuda else f" ({build_tag(row.torch_cuda)})")
            + ("" if row.torch_source == "pypi" else " †")
            for row in rows
        )

    lines = [["torch", *(f"CUDA {cuda}" for cuda in toolkits), "Python", "DeepSpeed", "bitsandbytes"]]
    for torch in sorted({torch for torch, _, _ in cells}, key=key, reverse=True):
        rows = [row for row in cells.values() if row.torch == torch]
        parts = (
            dict.fromkeys(getattr(row, f) for row in rows) for f in ("python", "deepspeed", "bitsandbytes")
        )
        lines.append([torch, *(cell(torch, cuda) for cuda in toolkits), *map(", ".join, parts)])
    text = _table(lines)
    if any(source == "pytorch" for _, _, source in cells):
        text += "\n† torch comes from PyTorch's index, not PyPI.\n"
    if others := [row for row in matrix.rows() if row not in cells.values()]:
        text += "\n" + _table(
            [["Other rows", "Level"], *([f"`{row.id}`", matrix.level_of(row)] for row in others)]
        )
    return text
