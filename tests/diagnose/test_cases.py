"""The messages that have a cause and a fix of their own."""

from string import Formatter

import pytest
from packaging.requirements import Requirement

from envbuilder.diagnose import explain, history
from envbuilder.diagnose.signatures import WILDCARD, cases
from tests.diagnose.test_cures import pins
from tests.diagnose.test_reasoning import raised

PINNED = [case for case in cases() if case.pins[""]]


def log_of(case, phrase):
    """An error with the phrase, in a frame that meets the case's conditions."""
    where = [*case.inside, *case.through, "run()"][0]
    place = where if ".py " in where else "a.py run"
    frame = f"{[*case.raised_in, 'tool'][0]}/{place} {where}"
    return raised(f"RuntimeError: {WILDCARD.sub('12', phrase)}", frame)


def test_every_phrase_reaches_its_own_case():
    for case in cases():
        needed = {name for _, name, _, _ in Formatter().parse(case.cause + case.fix) if name}
        for phrase in case.match:
            assert needed <= {part[1:-1] for part in WILDCARD.findall(phrase)}, phrase
            diagnosis = explain(log_of(case, phrase), suggest=False)
            assert diagnosis.cause == case.cause.format(name="12"), phrase
            assert diagnosis.fix.startswith(case.fix.format(name="12")), phrase


def test_every_pin_is_printed_and_has_a_release(accepted):
    for case in PINNED:
        diagnosis = explain(log_of(case, case.match[0]))
        for pin in map(Requirement, case.pins[""].split()):
            printed = pins(diagnosis.pip, None)[pin.name]
            assert set(pin.specifier) <= set(printed), case.cause
            releases = history.versions(pin.name)
            assert not releases or list(printed.filter(releases)), case.cause
        if diagnosis.command:
            accepted(diagnosis.command)


@pytest.mark.parametrize(
    "error",
    [
        "ValueError: not enough values to unpack (expected 3, got 2)",
        "ValueError: too many values to unpack (expected 2)",
        "KeyError: 'default'",
        "KeyError: 'info'",
        "TypeError: 'NoneType' object is not callable",
        "TypeError: argument of type 'bool' is not iterable",
        "NameError: name 'nn' is not defined",
        "NotImplementedError",
    ],
)
def test_a_common_error_needs_the_cases_frames(error):
    diagnosis = explain(raised(error))
    assert (diagnosis.blame, diagnosis.pip) == ("code", None)
