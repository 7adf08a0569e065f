import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.inside.checks.context import Failure
from envbuilder.inside.checks.fatbin import Cubin, read


@pytest.mark.parametrize(
    ("cubin", "served"),
    [(Cubin(8, 0), ["8.0", "8.9"]), (Cubin(8, 6), ["8.9"]), (Cubin(10, 0, exact=True), ["10.0"])],
)
def test_code_serves_later_minors_of_its_own_major(cubin, served):
    assert [gpu for gpu in ("7.5", "8.0", "8.9", "9.0", "10.0", "10.3") if cubin.serves(gpu)] == served


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(share=st.floats(0, 0.999))
def test_a_file_cut_anywhere_is_named_as_truncated(tmp_path_factory, share):
    program = Path("/bin/sh").read_bytes()
    cut = tmp_path_factory.getbasetemp() / "cut.so"
    cut.write_bytes(program[: int(len(program) * share)])
    with pytest.raises(Failure, match="truncated"):
        read(cut)


def test_a_library_with_no_cuda_holds_no_code():
    assert read(Path(sys.executable)) == []
