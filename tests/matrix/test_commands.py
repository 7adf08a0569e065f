import subprocess
import sys
from pathlib import Path

STACK_KEYS = {"torch", "torch_cuda", "cuda", "python", "deepspeed", "triton", "bitsandbytes"}
FROM_INDEX = "torch2.4.1-cu124-cuda12.4-py3.11"


def test_check_says_yes(cli):
    code, answer, _ = cli("check", "--torch", "2.4", "--cuda", "12.4", "--json")
    assert (code, answer["ok"], answer["problems"], answer["nearest"]) == (0, True, [], None)
    assert answer["stack"].keys() >= STACK_KEYS
    assert "untested" in cli("check", "--torch", "2.4")[1]


def test_check_lists_every_problem_and_its_command_passes(cli):
    words = ("check", "--torch", "2.4", "--gpu", "RTX 5090", "--with", "torchvision==0.19.1")
    code, answer, _ = cli(*words, "--json")
    assert (code, answer["ok"]) == (1, False)
    assert {problem["rule"] for problem in answer["problems"]} == {"torch-gpu", "toolkit-gpu", "triton-gpu"}
    assert answer["command"] in cli(*words)[1]
    assert answer["command"].endswith("--gpu 12.0 --with torchvision")
    assert cli("check", *answer["command"].split()[2:], "--json")[1]["stack"] == answer["nearest"]


def test_bad_input_exits_2(cli):
    code, _, said = cli("check", "--torch", "9.9")
    assert (code, "Known: 2.0.0" in said) == (2, True)


def test_the_source_variable_gives_way_to_an_id_and_does_not_narrow_the_list(cli, monkeypatch, matrix):
    monkeypatch.setenv("ENVBUILDER_TORCH_SOURCE", "pypi")
    assert cli("check", "--torch", "2.4", "--cuda", "12.4", "--json")[1]["stack"]["torch_cuda"] == "12.1"
    assert cli("check", "--id", FROM_INDEX)[0] == 0
    assert cli("check", "--id", FROM_INDEX, "--torch-source", "pypi")[0] == 1
    assert len(cli("list", "--json")[1]) == len(matrix.rows())


def test_list(cli):
    rows = cli("list", "--json")[1]
    assert all(row.keys() >= {"id", "level", *STACK_KEYS} for row in rows)
    assert {row["torch"] for row in cli("list", "--torch", "<2.9", "--gpu", "b200", "--json")[1]} == {
        "2.7.1",
        "2.8.0",
    }
    assert FROM_INDEX in cli("list")[1]


def test_list_shows_what_a_team_file_loses(cli):
    Path("team.yml").write_text("axes: {torch: [2.0, 2.10]}")
    code, rows, said = cli("list", "--matrix", "team.yml", "--json")
    assert (code, [row["torch"] for row in rows]) == (0, ["2.10.0"])
    assert said.startswith("refused: torch 2.0: ")


def test_the_flags_import_nothing_heavy():
    script = "import sys, envbuilder.cli.main; sys.exit('envbuilder.matrix' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
