"""Output on a narrow terminal."""

import shlex

from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.support.progress import wrapped

SEEDED = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@SEEDED
@given(
    st.sampled_from(["", "note: ", "  - ", "done   "]),
    st.lists(st.text("ab-/.", min_size=1, max_size=80), min_size=1),
)
def test_no_word_is_cut(label, words):
    text = label + " ".join(words)
    lines = wrapped(text, 80).splitlines()
    assert " ".join(lines).split() == text.split()
    assert max(map(len, lines)) <= 80


@SEEDED
@given(st.lists(st.text("AB '<=", min_size=1, max_size=30), max_size=12))
def test_a_wrapped_command_can_be_pasted(words):
    command = ["envbuilder", "make", *words]
    assert shlex.split(wrapped("  " + shlex.join(command), 80).replace("\\\n", "")) == command
