"""Files as they arrive: large, compressed, empty, binary or hostile."""

import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from envbuilder.cli.diagnose import diagnose
from envbuilder.diagnose import excerpt, explain
from envbuilder.diagnose.model import report
from envbuilder.support.errors import BadInput
from envbuilder.support.progress import printable

LOG = (Path(__file__).parent / "cases" / "slurm-cuda-mismatch.log").read_bytes()
app = typer.Typer()
app.command()(diagnose)


@pytest.fixture
def run(tmp_path):
    def invoke(data, *flags):
        (tmp_path / "run.log").write_bytes(data)
        return CliRunner().invoke(app, [str(tmp_path / "run.log"), *flags], catch_exceptions=False)

    return invoke


def test_json_and_text_agree(run):
    answer, text = json.loads(run(LOG, "--json").stdout), run(LOG)
    assert {"blame", "cause", "evidence", "fix"} <= answer.keys()
    assert text.exit_code == 0
    assert text.stdout.splitlines()[-1].strip() == answer["command"]
    assert answer["evidence"] in text.stdout


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(LOG),
        gzip.compress(LOG[:900]) + gzip.compress(LOG[900:]),
        gzip.compress(LOG)[:-8],
        LOG.replace(b"\n", b"\xff\xfe\r\n"),
        b"\0" * 100_000 + LOG,
        LOG.decode().encode("utf-16"),
    ],
    ids=["gzip", "joined gzips", "gzip cut short", "stray bytes", "hole", "utf-16"],
)
def test_the_same_answer(run, data):
    assert run(data, "--json").stdout == run(LOG, "--json").stdout


def test_standard_input(run):
    assert CliRunner().invoke(app, ["-"], input=gzip.compress(LOG)).stdout == run(LOG).stdout


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b" \r\n\n", "is empty"),
        (gzip.compress(b""), "is empty"),
        (random.Random(0).randbytes(5000), "binary"),
        (b"\0" * 5000, "binary"),
        (Path(sys.executable).read_bytes(), "binary"),
        (b"\x1f\x8b\x08" + b"\x07" * 100, "damaged gzip"),
    ],
    ids=["empty", "blank", "empty gzip", "random", "zeros", "program", "damaged gzip"],
)
def test_what_is_no_log_is_refused(run, data, message):
    with pytest.raises(BadInput, match=message):
        run(data)


@pytest.mark.parametrize("name", ["absent.log", "."])
def test_an_unreadable_path_is_refused(tmp_path, name):
    with pytest.raises(BadInput, match="Cannot read"):
        CliRunner().invoke(app, [str(tmp_path / name)], catch_exceptions=False)


def test_nothing_in_a_log_acts_on_the_terminal(run):
    log = "ValueError: \x1b]0;title\x07\x1b[2J[bold red]x[/] \x9b\u202e https://me:hunter22@example.com/a\n"
    shown = run(log.encode()).stdout
    assert "ValueError: [bold red]x[/]  https://***@example.com/a" in shown


@pytest.mark.parametrize("newline", [b"\n", b" "], ids=["lines", "one line"])
def test_an_error_in_the_middle_of_a_large_log(run, newline):
    step = (
        b'Traceback (most recent call last):\n  File "/job/data.py", line 3, in load\n    open(path)\n'
        b"FileNotFoundError: [Errno 2] No such file or directory: '%d.jpg'\nstep %d loss 1.5\n"
    )
    filler = b"".join(step % (n, n) for n in range(8000))
    data = (filler + LOG + filler).replace(b"\n", newline)
    assert len(excerpt.excerpt([data])) < len(data) / 3
    assert json.loads(run(data, "--json").stdout)["kind"] == "nvcc-torch-mismatch"


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 20_000))
def test_the_size_of_reads_changes_nothing(size):
    data = LOG * 3
    assert excerpt.excerpt(data[start : start + size] for start in range(0, len(data), size)).strip() == (
        data.decode().strip()
    )


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(
        st.sampled_from([*LOG.decode().splitlines(True)[:40], "1 ", "│ a.py:1 in f"]) | st.text(max_size=9)
    )
)
def test_any_text_gets_a_printable_answer(parts):
    text = report(explain("".join(parts)))
    assert text.startswith("Blame:")
    assert printable(text) == text


def test_importing_the_package_loads_no_engine():
    code = "import sys, envbuilder.diagnose; sys.exit('pydantic' in sys.modules or 'gzip' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
