from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.certificate.model import Check
from envbuilder.certify import views


def failing(certificate, message, status="failed"):
    checks = tuple(
        Check(name=name, status=status, seconds=1, message=message, fix="Do this.") for name in "ab"
    )
    return certificate.model_copy(update={"level": "failed", "checks": certificate.checks + checks})


def test_the_table_shows_figures_and_keeps_the_word_certified_for_gpus(stored):
    table = views.table(stored)
    (zero2,) = (line for line in table.splitlines() if line.startswith("zero2 "))
    assert all(part in zero2 for part in ("passed", "loss 4.", "2 ranks"))
    assert table.splitlines()[-1].startswith("Level: compiled")
    assert "certified" not in table


def test_one_cause_is_said_once(stored):
    assert "\na, b: no nvcc\n  fix: Do this.\n" in views.table(failing(stored, "no nvcc"))


def test_junit_is_red_whenever_the_level_is_failed(stored):
    def failures(certificate):
        suite = ElementTree.fromstring(views.junit(certificate))[0]
        assert int(suite.get("tests")) == len(suite.findall("testcase"))
        assert int(suite.get("failures")) == len(suite.findall("testcase/failure"))
        return [failure.get("message") for failure in suite.iter("failure")]

    assert failures(stored) == []
    assert failures(failing(stored, "", "skipped")) == ["skipped", "skipped"]
    short = stored.model_copy(update={"level": "failed", "checks": stored.checks[1:]})
    assert failures(short) == ["mandatory checks did not run: lock"]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(message=st.text() | st.just('</failure>]]>\x1b[31m&"\x00'))
def test_any_message_stays_text_in_junit(stored, message):
    assert len(ElementTree.fromstring(views.junit(failing(stored, message))).findall(".//failure")) == 2
