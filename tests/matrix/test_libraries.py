"""The recorded sets of training libraries."""

from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from envbuilder.certificate.levels import CHECK_SET, CHECK_SETS
from envbuilder.lock.file import read_lock
from envbuilder.matrix import load_matrix
from envbuilder.matrix.libraries import LibrarySet, library_names, read_library_set, write_library_set
from envbuilder.matrix.packages import load_package
from envbuilder.matrix.versions import minor
from envbuilder.support.errors import BadInput
from tests.support import packages

SHIPPED = Path(__file__).parents[2] / "matrices"


def test_each_recorded_set_is_within_the_limits():
    matrix = load_matrix()
    assert set(library_names()) <= CHECK_SETS[CHECK_SET].by_package.keys()
    torches = [path.stem.removeprefix("torch") for path in SHIPPED.glob("libraries/*.json")]
    assert "2.4" in torches
    for torch in torches:
        found = read_library_set(SHIPPED, torch)
        row = next(row for row in matrix.rows() if row.id == found.row)
        assert (minor(row.torch), list(found.libraries)) == (torch, library_names())
        extras = found.libraries | found.companions
        versions = extras | row.model_dump(include={"torch", "numpy", "deepspeed", "python"})
        for name, version in extras.items():
            for limit in load_package(name).limits:
                assert not limit.applies(versions) or version in SpecifierSet(limit.versions), limit.reason


def test_the_recorded_version_is_a_default_and_no_more(tiny):
    for version in ("2.0", "3.0"):
        tiny.server.add(packages.wheel("peft", version))
    found = LibrarySet(row="", date="", check_set=2, gpus=(), libraries={"peft": "2.0"}, companions={})
    write_library_set(tiny.matrices, "2.4", found)
    cases = [("2.4", "peft", "2.0"), ("2.4", "peft>2", "3.0"), ("2.8", "peft", "3.0")]
    for number, (torch, wanted, version) in enumerate(cases):
        tiny.run("lock", "--torch", torch, "--with", wanted, "--out", number)
        locked = read_lock(tiny.root / f"{number}/conda-lock.yml").python
        assert [one.version for one in locked if one.name == "peft"] == [version]


def test_a_damaged_set_is_named(tmp_path):
    (tmp_path / "libraries").mkdir()
    (tmp_path / "libraries/torch2.4.json").write_text("{")
    with pytest.raises(BadInput, match=r"torch2\.4\.json"):
        read_library_set(tmp_path, "2.4.1")
