"""An upgrade leaves the libraries around it working. The logs are model-written."""

import re

import pytest

from envbuilder.diagnose import explain, history, needs
from tests.diagnose.test_cures import KEYWORD, pins
from tests.diagnose.test_reasoning import raised
from tests.diagnose.test_side_effects import NO_NAME
from tests.diagnose.test_sides import taken

FLOOR = "ImportError: Using the `Trainer` with `PyTorch` requires `accelerate>={}`: Please install it."


def before(library, month):
    """The index of its last release before that month."""
    count = len(history.versions(library))
    return max(n for n in range(count) if history.month(library, n) < month)


@pytest.mark.parametrize("library", ["peft", "trl"])
def test_the_release_that_pip_takes_imports_beside_the_libraries_of_its_names_time(library):
    spans = history.matching(library, rf"{library}\.[A-Z]\w+")
    came = {span.run: span for span in spans if not span.gone and not span.everywhere and span.run[0]}
    assert len(came) > 10
    for span in came.values():
        line = explain(raised(NO_NAME.format(span.key.partition(".")[2], library))).pip
        release, first = history.versions(library).index(taken(line, library)), span.run[0]
        for other in ("accelerate", "transformers"):
            then = before(other, history.month(library, first))
            assert needs.unmet(library, other, release, then) <= needs.unmet(library, other, first, then), (
                line
            )


def test_trl_is_raised_by_one_minor_release():
    line = explain(raised("AttributeError: 'GRPOConfig' object has no attribute 'num_iterations'")).pip
    assert taken(line, "trl").startswith("0.16.")


def test_the_pin_for_the_other_side_has_its_own_limits():
    fix = explain(raised(KEYWORD.format("PPOConfig.__init__", "target_kl"))).fix
    assert re.search(r"older than [\d.]+, install 'trl>=[^']+' 'transformers<4.39.0'\.", fix)


def test_a_stated_floor_does_not_lower_a_release_that_the_asker_needs():
    allowed = pins(explain(FLOOR.format("0.26.0")).pip, None)["accelerate"]
    assert "1.10.1" in allowed  # transformers 4.57 states that floor, and cannot train with 0.29
    assert "0.25.0" not in allowed


def test_an_old_floor_stops_at_the_time_of_the_libraries_that_state_it():
    assert taken(explain(FLOOR.format("0.21.0")).pip, "accelerate").startswith("0.3")


def test_a_raised_transformers_takes_along_a_trl_that_it_would_break():
    line = explain(raised(KEYWORD.format("TrainingArguments.__init__", "eval_strategy"))).pip
    assert "s/^trl==.*/trl>=0.8.0,<0.12.0/p" in line


def test_a_lowered_transformers_sets_no_floor():
    line = explain(raised(KEYWORD.format("TrainingArguments.__init__", "evaluation_strategy"))).pip
    assert "trl>=" not in line
