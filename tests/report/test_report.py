import json
import re
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.certificate.levels import Level
from envbuilder.certificate.model import Certificate
from envbuilder.matrix import load_matrix
from envbuilder.report.merge import merge
from envbuilder.report.results import Result, ResultSet
from envbuilder.sweep import tasks
from envbuilder.sweep.state import RowFolder, RowStatus
from tests.support.certificates import A100, H100, certificate, save


def levels(cli, *arguments, code=0):
    return {row["id"]: row["level"] for row in cli("report", *arguments, "--json", code=code).json()["rows"]}


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([{}, {"gpu": H100}], "certified"),
        ([{"gpu": H100}, {"day": 2}], "certified"),
        ([{}, {"gpu": H100, "failing": "zero3"}], "failed"),
        ([{"gpu": A100, "failing": "zero3"}, {"gpu": H100, "day": 2}], "failed"),
        ([{"gpu": H100, "failing": "zero3"}, {"gpu": H100, "day": 2}], "certified"),
        ([{"gpu": H100, "failing": "zero3"}, {"gpu": H100}], "failed"),
        ([{"gpu": H100}, {"day": 2, "digest": "b"}], "compiled"),
    ],
)
def test_results_merge_into_one_level(cli, stacks, tmp_path, runs, expected):
    for number, run in enumerate(runs):
        save(tmp_path / f"all/{number}/certificate.json", certificate(stacks[0], **run))
    assert levels(cli, "all") == {stacks[0].id: expected}


def test_a_pass_with_other_extras_hides_no_failure(cli, stacks, tmp_path):
    stack = stacks[0]
    save(tmp_path / f"all/{stack.id}-llm/certificate.json", certificate(stack, failing="imports"))
    save(tmp_path / f"all/{stack.id}-vision/certificate.json", certificate(stack, day=2, digest="b"))
    assert levels(cli, "all") == {stack.id: "failed"}


OUTCOMES = st.sampled_from(["certified", "compiled", "failed", "error", "killed", "queued", "planned"])


@settings(derandomize=True, max_examples=150, database=None, deadline=None)
@given(st.lists(st.tuples(OUTCOMES, st.sampled_from("123"), st.sampled_from("ab")), min_size=1, max_size=6))
def test_no_row_passes_when_its_latest_attempt_did_not(attempts):
    def checked(outcome, date, place):
        gpu = {"a": A100, "b": H100}[place]
        found = Certificate.model_validate(certificate(load_matrix().rows()[0], gpu=gpu, day=int(date)))
        return found.model_copy(update={"level": outcome}) if outcome in get_args(Level) else None

    results = [
        Result("row", outcome, date, command="make", certificate=checked(outcome, date, place))
        for outcome, date, place in attempts
    ]
    (line,) = merge(ResultSet(results)).rows
    real = [result for result in results if result.outcome != "planned"]
    latest = {result.outcome for result in real if result.date == max(one.date for one in real)}
    assert line.outcome in {result.outcome for result in results}
    assert not line.passed or latest <= {"certified", "compiled"}
    assert merge(ResultSet(results[::-1])).rows[0].passed == line.passed


def test_the_pages_show_gpu_check_cause_and_command_as_text(cli, stacks, tmp_path):
    message = "<script>x</script> | `a` [b](c)\n\x1b[31mhttps://me:hunter22@example.com/"
    save(
        tmp_path / "all/a.json",
        certificate(stacks[0], gpu=H100, failing="zero3", message=message, fix="Do so."),
    )
    save(tmp_path / "all/other.json", {"something": "else"})
    cli("report", "all")
    html, markdown = ((tmp_path / "report" / name).read_text() for name in ("index.html", "report.md"))
    for page in (html, markdown):
        for part in (H100["name"], "zero3", "Do so.", f"envbuilder make --id {stacks[0].id}", "CUDA 12.1"):
            assert part in page
        assert not re.search(r"<script>|hunter22|\x1b|Nothing here has run", page)
    assert "&lt;script&gt;" in html
    assert not re.search(r'src=|href="[^#]|url\(|@import', html)
    row = next(line for line in markdown.splitlines() if "zero3" in line)
    assert len(re.findall(r"(?<!\\)\|", row)) == 5


def test_a_row_that_fell_or_vanished_exits_1(cli, stacks, tmp_path):
    first, second, third = stacks[:3]
    for stack in (first, second, third):
        save(tmp_path / f"before/{stack.id}.json", certificate(stack, gpu=H100))
    save(tmp_path / "after/1.json", certificate(first, gpu=H100))
    save(tmp_path / "after/2.json", certificate(second))
    cli("report", "before", "--out", "old")
    for baseline in ("old", "old/report.json", "before"):
        assert set(cli("report", "after", "--baseline", baseline, "--json", code=1).json()["fell"]) == {
            second.id,
            third.id,
        }
    assert "fell from certified" in (tmp_path / "report/index.html").read_text()
    cli("report", "before", "--baseline", "after")
    (tmp_path / "plan.json").write_text(cli("list", first.id, "--json").out)
    cli("report", "after/1.json", "--baseline", "old", "--plan", "plan.json")
    assert "is not a report.json" in cli("report", "after", "--baseline", "old/index.html", code=2).err
    save(tmp_path / "edited.json", {"schema": 1, "rows": [{"id": first.id, "level": "certifed"}]})
    assert "unknown level" in cli("report", "after", "--baseline", "edited.json", code=2).err


def test_ci_jobs_that_erred_were_killed_or_left_nothing(cli, stacks, tmp_path):
    erred, killed, absent, good = (stack.id for stack in stacks[:4])
    (tmp_path / "plan.json").write_text(cli("list", erred, killed, absent, good, "--json").out)
    save(tmp_path / f"all/{erred}/build/make.json", {"error": "No cusparse.h.", "exit_code": 1})
    save(tmp_path / f"all/{killed}/build/make.json", certificate(stacks[1]))
    save(tmp_path / f"all/{killed}/certify/make.json", {}).write_text("")
    save(tmp_path / f"all/{good}/certify/make.json", certificate(stacks[3], gpu=H100))
    expected = {erred: "error", killed: "killed", absent: "missing", good: "certified"}
    assert levels(cli, "all", "--plan", "plan.json") == expected
    assert levels(cli, "all", "--plan", "plan.json", "--require", "compiled", code=1) == expected


def test_a_forged_or_cut_certificate_counts_for_nothing(cli, stacks, tmp_path):
    save(tmp_path / "all/good.json", certificate(stacks[0]))
    forged = save(tmp_path / "all/forged.json", {**certificate(stacks[1]), "level": "certified"})
    save(tmp_path / "all/cut/certificate.json", {}).write_text(json.dumps(certificate(stacks[2]))[:40])
    assert levels(cli, "all", code=2) == {stacks[0].id: "compiled"}
    assert (tmp_path / "report/index.html").read_text().count("Not read:") == 2
    assert "claims the level certified" in cli("report", forged, code=2).err


def test_bad_paths_are_refused_and_nothing_is_overwritten(cli, stacks, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "No results" in cli("report", "empty", code=2).err
    assert "Cannot read" in cli("report", "nowhere", code=2).err
    (tmp_path / "empty/index.html").write_text("mine")
    assert "not a report of" in cli("report", "--out", "empty", code=2).err
    assert (tmp_path / "empty/index.html").read_text() == "mine"


def test_with_no_path_it_reports_every_shipped_row(cli, stacks):
    assert set(levels(cli)) == {stack.id for stack in stacks}


@pytest.mark.parametrize(
    ("state", "slurm_says", "log", "expected"),
    [
        ("running", "OUT_OF_MEMORY", "", "killed"),
        ("running", "NODE_FAIL", "", "killed"),
        ("running", "COMPLETED", "", "killed"),
        ("running", "forgotten", "", "killed"),
        ("queued", "forgotten", "", "never-started"),
        ("queued", "FAILED", "python: not found", "never-started"),
        ("queued", "PENDING", "", "queued"),
        ("queued", None, "", "queued"),
        (
            "running",
            None,
            "error: *** JOB 7 ON n CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***",
            "timed-out",
        ),
        ("running", "forgotten", "error: *** JOB 7 ON n CANCELLED AT 2026-01-01T00:00:00 ***", "cancelled"),
    ],
)
def test_a_task_with_no_result_never_passes(
    cli, stacks, tmp_path, monkeypatch, state, slurm_says, log, expected
):
    stack, job = stacks[0], "envbuilder-ab_0"
    folder = RowFolder(tmp_path / "sweep" / stack.id)
    folder.write(RowStatus(id=stack.id, stack=stack, command="make", state=state, job=job))
    save(folder.path / "certificate.json", certificate(stack, gpu=H100))
    save(folder.task_log(job), {}).write_text(log)
    known = {None: None, "forgotten": {}}.get(slurm_says, {job: tasks.SlurmTask("7_0", slurm_says)})
    monkeypatch.setattr(tasks, "query", lambda jobs: known)
    assert levels(cli, "sweep") == {stack.id: expected}
