"""Changing a lock: only what must move moves, nothing is lost, and each change is printed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.lock import local_paths
from envbuilder.lock.file import read_lock
from tests.support import packages
from tests.support.projects import Project
from tests.support.tiny import NEWER_ROW, ROW


def test_only_what_must_move_moves(tiny):
    def release(version):
        for name in ("tokens", "rich"):
            tiny.server.add(packages.wheel(name, version))

    release("1.0")
    project = Project(tiny, "trainer").describe("tokens", "rich")
    assert "does not exist" in project.run("lock", ".", "--locked", code=1).stderr
    project.run("lock", ".", "--torch", "2.4")
    first = project.write("first.yml", (project.path / "conda-lock.yml").read_text())
    release("2.0")

    project.describe("tokens", "rich", "datasets")
    assert "it lacks datasets" in project.run("lock", ".", "--locked", code=1).stderr
    assert project.lock == read_lock(first)
    assert "  added    datasets 1.0\n  moved    fsspec 2.0 -> 1.0\n" in project.run("lock", ".").stderr
    assert "  moved    rich 1.0 -> 2.0\n" in project.run("lock", ".", "--upgrade-package", "Rich").stderr
    project.describe("tokens", "datasets")
    assert "  removed  rich 2.0\n" in project.run("lock", ".").stderr
    assert "  moved    tokens 1.0 -> 2.0\n" in project.run("lock", ".", "--update").stderr
    assert project.lock.stack.id == ROW  # --torch 2.4 is remembered
    found = project.json("diff", first, ".")
    assert {kind: [one["name"] for one in some] for kind, some in found.items()} == {
        "added": ["datasets"],
        "removed": ["rich"],
        "changed": ["fsspec", "tokens"],
    }
    assert "no package named rich" in project.run("lock", ".", "--upgrade-package", "rich", code=2).stderr

    project.describe("tokens", "torch>=2.8")  # and gives way to the project
    assert "torch 2.4.1 -> 2.8.0" in project.run("lock", ".").stderr
    assert (project.lock.stack.id, project.lock.asked.versions) == (NEWER_ROW, ())


def test_with_adds_and_without_removes(tiny):
    def extras(*flags):
        tiny.run("lock", "--out", "out", *flags)
        return set(read_lock(tiny.root / "out/conda-lock.yml").extras.wheels)

    listed = tiny.root / "requirements.txt"
    listed.write_text("peft\n")
    assert extras("--torch", "2.4", "-r", listed) == {"peft"}
    assert extras("--with", "datasets", "--update") == {"peft", "datasets"}
    assert extras("--with", "Datasets==1.0") == {"peft", "Datasets==1.0"}
    listed.write_text("hjson\n")
    assert extras("-r", listed) == {"hjson", "Datasets==1.0"}
    assert extras("--torch", "2.8", "--update", "--without", "hjson") == {"Datasets==1.0"}
    assert (
        "another package needs it" in tiny.run("lock", "--out", "out", "--without", "fsspec", code=2).stderr
    )
    (tiny.root / "other.txt").write_text("peft\n")
    assert "--update" in tiny.run("lock", "--out", "out", "-r", "other.txt", code=2).stderr


def test_a_project_remembers_its_flags_and_reads_its_table(tiny):
    more = '[project.optional-dependencies]\ndata = ["datasets"]\n'
    table = '[tool.envbuilder]\ntorch = "2.4"\nGPU = ["8.0"]\nwith = "torchvision"\n'
    project = Project(tiny, "trainer").describe("peft", "no-such-package", more=more + table)
    saved = project.path / "pyproject.toml"
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    project.run("lock", ".", "--extra", "data", "--without", "no-such-package")
    assert (project.lock.stack.id, project.lock.stack.gpus) == (ROW, ("8.0",))
    assert {"peft", "datasets", "torchvision"} <= project.versions.keys()
    assert "left out by --without" in tiny.run("lock", project.path, "--locked").stderr
    project.run("lock", ".", "--without", "data", "--gpu", "9.0")
    assert ("datasets" not in project.versions, project.lock.stack.gpus) == (True, ("8.0", "9.0"))
    assert tiny.json("lock", project.path, "--out", "ci", "--locked")["lock_digest"] == project.lock.digest
    assert read_lock(tiny.root / "ci/conda-lock.yml") == project.lock


_NAMES = st.lists(
    st.text("ab é+%'#.", min_size=1, max_size=4).filter(lambda name: name.strip(".")), max_size=3
)


@pytest.mark.parametrize("beside", [False, True])
@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(first=_NAMES, second=_NAMES, inside=_NAMES)
def test_a_local_path_moves_with_the_project(tmp_path_factory, beside, first, second, inside):
    old, new = (tmp_path_factory.getbasetemp().joinpath(*names, "project") for names in (first, second))

    def text(folder):
        return (
            f'"{(folder.parent if beside else folder).joinpath("x", *inside).as_uri()}" "file:///far/x.whl"'
        )

    assert local_paths.absolute(local_paths.relative(text(old), old), new) == text(new)
