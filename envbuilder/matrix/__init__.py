"""Load matrices/, evaluate its rules and select a Stack. No network and no subprocess."""

from envbuilder.matrix.core import Matrix, load_matrix, parse_gpu, satisfies
from envbuilder.matrix.grid import markdown_grid
from envbuilder.matrix.rules import Problem
from envbuilder.matrix.stack import Extras, Request, Specs
from envbuilder.matrix.verdict import MatrixRow, MatrixRows, Refusal, Verdict, summary
from envbuilder.support.stack import Gpu, Hardware, Stack, TorchSource, serves

__all__ = [
    "Extras",
    "Gpu",
    "Hardware",
    "Matrix",
    "MatrixRow",
    "MatrixRows",
    "Problem",
    "Refusal",
    "Request",
    "Specs",
    "Stack",
    "TorchSource",
    "Verdict",
    "load_matrix",
    "markdown_grid",
    "parse_gpu",
    "satisfies",
    "serves",
    "summary",
]
