"""`matrix ci`, `list` and `run` with a project."""

import shlex

from tests.support.projects import Project
from tests.support.tiny import NEWER_ROW, ROW


def test_a_project_alone_is_one_row_which_ci_makes_from_its_lock(tiny):
    project = Project(tiny, "trainer").describe("torch==2.4.1", "peft")
    assert "has no lock" in project.run("matrix", "ci", "github", ".", code=2).stderr
    digest = project.json("lock", ".")["lock_digest"]
    project.commit()
    clone = project.clone("runner/checkout")
    for system in (["github"], ["gitlab", "--jobs"]):
        assert (
            'envbuilder make --id "$ROW" . --locked --gpu' in clone.run("matrix", "ci", *system, ".").stdout
        )
    (row,) = clone.json("matrix", "list", "--project", ".")
    command = [*shlex.split(row["command"])[1:], "--gpu", ",".join(row["gpus"]), "--out", "results/build"]
    assert (row["id"], clone.json(*command)["lock_digest"]) == (ROW, digest)
    assert clone.run("run", "results/build", "--", "python", "-c", "import trainer, peft")
    clone.describe("torch==2.4.1", "datasets")
    assert "out of date" in clone.run(*command, code=1).stderr


def test_a_teams_rows_are_narrowed_by_the_project_and_made_with_it(tiny):
    project = Project(tiny, "trainer").describe("torch>=2.8", "peft")
    project.write("team.yml", "axes:\n  torch: [2.4, 2.8]\nextras: [datasets]\n")
    (row,) = project.json("matrix", "list", ".", "--matrix", "team.yml")
    assert row["id"] == NEWER_ROW
    project.run("lock", *shlex.split(row["command"])[2:], "--out", "row")
    assert {"peft", "datasets"} <= Project(tiny, "trainer/row").versions.keys()
