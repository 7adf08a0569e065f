"""The messages that have a cause and a fix of their own."""

# ruff: noqa: E501 (log lines are long)

from string import Formatter

import pytest
from packaging.requirements import Requirement

from envbuilder.diagnose import explain, history, needs
from envbuilder.diagnose.signatures import WILDCARD, cases
from tests.diagnose.test_cures import pins
from tests.diagnose.test_reasoning import raised

PINNED = [case for case in cases() if case.pins[""]]


def log_of(case, phrase):
    """An error with the phrase, in a frame that meets the case's conditions."""
    where = [*case.inside, *case.through, "run()"][0]
    place = where if ".py " in where else "a.py run"
    frame = f"{[*case.raised_in, 'tool'][0]}/{place} {where}"
    return raised(f"RuntimeError: {WILDCARD.sub('12', phrase.replace('{version}', '0.5.0'))}", frame)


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
        for pin in map(Requirement, case.pins[""].format(version="0.5.0").split()):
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


SLIPS = {
    "a trainer of its own": raised("AttributeError: 'Trainer' object has no attribute 'use_amp'", "/job/loop.py fit if self.use_amp:"),
    "no head": raised("AttributeError: 'BertModel' object has no attribute 'generate'", top="model.generate(x)"),
    "one loader": raised("TypeError: Lit.validation_step() missing 1 required positional argument: 'dataloader_idx'"),
    "no dataclass": raised("TypeError: must be called with a dataclass type or instance", "transformers/hf_argparser.py add fields(kind)"),
    "plain arguments": raised("AttributeError: 'TrainingArguments' object has no attribute 'model_init_kwargs'", "trl/trainer/grpo_trainer.py __init__ k = args.model_init_kwargs"),
    "a number as text": raised("TypeError: '<=' not supported between instances of 'float' and 'str'", "unsloth/a.py train go()", "tool/a.py make go()", "tool/b.py check if not 0.0 <= lr:"),
    "no SentencePiece": raised("AttributeError: 'Qwen2Tokenizer' object has no attribute 'sp_model'", top="tokenizer.sp_model"),
    "an array": raised("TypeError: Population must be a sequence.", "/usr/lib/python3.10/random.py sample raise TypeError("),
    "no import": raised("NameError: name 'LRScheduler' is not defined"),
    "no such method": raised("AttributeError: 'AdamW' object has no attribute 'train'", top="optimizer.train()"),
    "a pattern": raised("ValueError: Invalid pattern: '**' can only be an entire path component"),
    "gymnasium": raised("ValueError: not enough values to unpack (expected 5, got 4)", "gymnasium/a.py step truncated, info = self.env.step(a)"),
}  # fmt: skip


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_that_resembles_a_clash_gets_no_pin(name):
    diagnosis = explain(SLIPS[name])
    assert (diagnosis.blame == "environment", diagnosis.pip) == (False, None)


def test_a_floor_comes_from_the_message():
    error = "ValueError: The version of PEFT you are using is not compatible, please use a version that is greater than 0.13.1"
    assert list(pins(explain(error).pip, None)["peft"].filter(["0.13.0", "0.13.1", "0.18.0"])) == ["0.13.1"]


@pytest.mark.parametrize(("python", "line"), [("3.11", True), ("3.12", False)])
def test_no_line_asks_for_a_release_with_no_wheel_for_the_logs_python(python, line, accepted):
    log = raised(
        "AttributeError: 'MyTokenizer' object has no attribute 'sp_model'", "transformers/a.py get_vocab x"
    )
    diagnosis = explain(log.replace("3.11", python))
    assert bool(diagnosis.pip) == line
    assert "transformers<4.34" in diagnosis.fix
    assert accepted(diagnosis.command).python == "3.11"


def test_a_floor_lowers_no_release_that_the_log_shows():
    diagnosis = explain("transformers version: 4.52.4\n" + raised("KeyError: 'mrope'"))
    assert (diagnosis.pip, diagnosis.command) == (None, None)
    assert "transformers 4.52.4" in diagnosis.fix


@pytest.mark.parametrize("pin", ["transformers<4.52", "peft<0.4", "numpy"])
def test_a_release_that_needs_no_wheel_of_its_own_suits_every_python(pin):
    assert needs.newest_python(Requirement(pin)) is None
