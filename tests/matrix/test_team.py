import pytest

from envbuilder.matrix import Hardware, Request
from envbuilder.project.team import TeamMatrix
from envbuilder.support.errors import BadInput
from envbuilder.workflow.options import StackFlags

TEAM = """\
axes:
  torch: [2.1, 2.10]
  python: [3.10, 3.12]
  gpu: a100
exclude:
  - {deepspeed: 0.18, python: 3.10}
include:
  - {torch: 2.4, cuda: 12.4, gpu: "t4,h100", extras: nlp}
extras:
  nlp: [-r nlp.txt]
  new: ["torch>=2.3"]
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "nlp.txt").write_text("transformers\n")
    (tmp_path / "team.yml").write_text(TEAM)
    return tmp_path / "team.yml"


def test_every_combination_is_a_row_or_refused_or_excluded(matrix, path):
    entries = TeamMatrix(matrix, path).entries()
    assert [entry.id for entry in entries.rows] == [
        "torch2.1.2-cu121-cuda12.1-py3.10-sm80-nlp",
        "torch2.10.0-cu128-cuda12.8-py3.12-sm80-nlp",
        "torch2.10.0-cu128-cuda12.8-py3.12-sm80-new",
        "torch2.4.1-cu124-cuda12.4-py3.11-sm75-sm90-nlp",
    ]
    assert [refusal.problems[0].rule for refusal in entries.refused] == [
        "extras-pin",
        "torch-python",
        "extras-pin",
    ]
    assert str(entries.refused[1]).startswith("torch 2.1, python 3.12, gpu a100, extras nlp: torch 2.1.2 has")
    assert TeamMatrix(matrix, path, "pypi").entries().rows[-1].stack.torch_cuda == "12.1"


def test_a_rows_id_gives_its_stack_and_extras_whatever_the_environment(matrix, path, monkeypatch):
    monkeypatch.setenv("ENVBUILDER_TORCH_SOURCE", "pypi")
    team = TeamMatrix(matrix, path)
    for entry in team.entries().rows:
        flags = StackFlags(matrix_file=path, id=entry.id)
        assert flags.request().extras == entry.extras
        assert flags.matrix().select(flags.request(), Hardware()) == entry.stack
        assert team.select(Request(id=entry.id), Hardware()) == team.stack(entry.id) == entry.stack


def test_a_plain_list_of_extras_goes_to_every_row(matrix, path):
    path.write_text("axes: {torch: [2.6, 2.6.0]}\nextras: [peft]")
    (entry,) = TeamMatrix(matrix, path).entries().rows
    assert entry.id == entry.stack.id
    assert StackFlags(matrix_file=path, id=entry.id).request().extras.wheels == ("peft",)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "must be a mapping"),
        ("extras: [a]", "neither"),
        ("axes: {troch: 2.4}", "unknown key 'troch'"),
        ("axes: {torch: [2.40]}", r"team\.yml: Unknown version"),
        ("axes: {torch: []}", "axes.torch"),
        ("axes: {torch: '2.4, 2.6'}", "Unknown version"),
        ("axes: {torch: 2.4}\nexclude: [{gpu: h1000}]", "Unknown GPU"),
        ("axes: {torch: 2.4}\nexclude: [{}]", "empty entry"),
        ("axes: {extras: nlp}", "unknown value"),
        ("axes: {torch: 2.4}\nextras: {$(id): [a]}", "cannot end an id"),
        pytest.param(
            f"axes: {{torch: &a {list(range(30))}, cuda: *a, python: *a}}", "over the limit", id="huge"
        ),
    ],
)
def test_mistakes(matrix, path, text, said):
    path.write_text(text)
    with pytest.raises(BadInput, match=said):
        TeamMatrix(matrix, path)
