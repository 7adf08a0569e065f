import re

import pytest

from envbuilder.certificate.model import Certificate
from envbuilder.ci import announce
from envbuilder.support import ci_log
from envbuilder.support.errors import Refused
from envbuilder.support.progress import Reporter
from tests.support.certificates import certificate, save


@pytest.fixture
def summary(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    return tmp_path / "summary"


def overlap(capsys):
    reporter = Reporter()
    with reporter.step("one"), reporter.step("two"):
        pass
    return re.sub(r" \(\d.*", "", capsys.readouterr().err)


def test_overlapping_steps_share_a_fold_and_their_verdicts_stay_outside(summary, capsys):
    assert overlap(capsys) == "::group::...    one\n...    two\n::endgroup::\ndone   two\ndone   one\n"


def test_gitlab_gets_sections_and_other_places_get_nothing(cli, capsys, monkeypatch):
    assert overlap(capsys) == "...    one\n...    two\ndone   two\ndone   one\n"
    monkeypatch.setenv("GITLAB_CI", "true")
    assert re.search(
        r"(?s)section_start:\d+:(\w+)\[collapsed=true]\r.*section_end:\d+:\1\r.*done", overlap(capsys)
    )


def test_an_error_is_one_annotation_after_its_quoted_log(summary, capsys, tmp_path):
    (tmp_path / "build.log").write_text("::error::from the log\n")
    announce.error(
        Refused("100% bad\nhttps://a:secret@example.com", hint="Mend it.", log=tmp_path / "build.log")
    )
    out = capsys.readouterr().err
    assert re.search(r"::stop-commands::(\w+)\n::error::from the log\n::\1::\n::endgroup::", out)
    assert out.endswith("::error title=envbuilder::100%25 bad%0Ahttps://***@example.com%0AMend it.\n")


def test_checks_become_annotations_and_a_summary(summary, capsys, stacks, tmp_path):
    announce.checks(Certificate(**certificate(stacks[0], failing="zero3", message="a|b")), tmp_path)
    assert f"::error title={stacks[0].id}%3A zero3::a|b" in capsys.readouterr().err
    assert "| zero3 | **failed** | 1.0 | a\\|b |" in summary.read_text()
    announce.checks(Certificate(**certificate(stacks[0])), tmp_path, "certified")
    assert "not certified::Level: compiled" in capsys.readouterr().err


def test_the_report_is_the_summary(summary, cli, stacks, tmp_path):
    save(tmp_path / "one.json", certificate(stacks[0], failing="ddp"))
    assert "failed::ddp: it broke" in cli("report", "one.json").err
    assert summary.read_text().strip() == (tmp_path / "report/report.md").read_text().strip()


def test_a_summary_stays_under_githubs_limit(summary):
    ci_log.add_to_summary("| é |\n" * 300_000)
    assert 900_000 < summary.stat().st_size < 1 << 20
