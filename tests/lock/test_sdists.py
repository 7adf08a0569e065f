"""What a source archive needs is read without running it."""

import tarfile

import pytest

from envbuilder.lock import sdists
from envbuilder.support.errors import Refused

SETTINGS = '[build-system]\nrequires = ["torch"]\n'


def pack(tmp_path, files, *, top="demo-1.0", links=()):
    tree = tmp_path / "tree"
    for name, text in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text)
    for name, target in links:
        (tree / name).symlink_to(target)
    with tarfile.open(tmp_path / "demo-1.0.tar.gz", "w:gz") as tar:
        tar.add(tree, top)
    (tmp_path / "out").mkdir()
    return tmp_path / "demo-1.0.tar.gz"


@pytest.mark.parametrize("top", ["demo-1.0", "."])
def test_needs_are_read_and_the_sources_stay_packed(tmp_path, top):
    files = {
        "pyproject.toml": SETTINGS,
        "src/demo.egg-info/requires.txt": "numpy\n[dev]\npytest\n",
        "op.cu": "",
    }
    project = sdists.unpack(pack(tmp_path, files, top=top), tmp_path / "out", metadata_only=True)
    assert (sdists.build_needs(project), sdists.runtime_needs(project)) == (["torch"], ["numpy"])
    assert not (project / "op.cu").exists()


def test_what_setuptools_would_fetch_is_needed_to_build(tmp_path):
    script = 'scm = ["setuptools_scm[toml]"]\nsetup(setup_requires=scm + ["cython"] + (["x"] if "t" in argv else []))'
    files = {"setup.py": script, "setup.cfg": "[options]\nsetup_requires =\n  pbr>=2\n"}
    project = sdists.unpack(pack(tmp_path, files), tmp_path / "out", metadata_only=True)
    assert sdists.build_needs(project) == ["setuptools", "wheel", "setuptools_scm[toml]", "cython", "pbr>=2"]


def test_settings_behind_a_link_are_read(tmp_path):
    archive = pack(tmp_path, {"shared.toml": SETTINGS}, links=[("pyproject.toml", "shared.toml")])
    assert sdists.build_needs(sdists.unpack(archive, tmp_path / "out", metadata_only=True)) == ["torch"]


def test_a_member_outside_the_archive_is_refused(tmp_path):
    archive = pack(tmp_path, {"pyproject.toml": SETTINGS}, top="../elsewhere")
    with pytest.raises(Refused, match="outside the archive"):
        sdists.unpack(archive, tmp_path / "out", metadata_only=True)
    assert not (tmp_path / "elsewhere").exists()
