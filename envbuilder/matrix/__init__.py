"""Load matrices/, evaluate its rules and select a Stack. No network and no subprocess."""

from envbuilder.matrix.core import Matrix, load_matrix, satisfies
from envbuilder.matrix.grid import markdown_grid
from envbuilder.matrix.stack import Editable, Extras, Request
from envbuilder.matrix.verdict import MatrixRow, Verdict, summary
from envbuilder.support.stack import Gpu, Hardware, Stack, TorchSource, serves

__all__ = [
    "Editable",
    "Extras",
    "Gpu",
    "Hardware",
    "Matrix",
    "MatrixRow",
    "Request",
    "Stack",
    "TorchSource",
    "Verdict",
    "load_matrix",
    "markdown_grid",
    "satisfies",
    "serves",
    "summary",
]
