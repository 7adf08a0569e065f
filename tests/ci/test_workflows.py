import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.ci.runners import SOURCE, GitHub, GitLab
from tests.support.tiny import ROW

TOP = Path(__file__).parents[2]
TOOLS = f"{TOP}/.tools/actionlint/bin:{os.environ['PATH']}"
GOOD, BAD = f"{ROW}-good", f"{ROW}-bad"
ODD = "it's a $(file); #1: ok.yml"
VARIANTS = [
    [],
    ["--source", ".", "--require", "compiled", "--push", "example.com:5000/ml/stacks"],
    [
        *("torch2.8*", "--matrix", ODD, "--gpu", "RTX 4090", "--shard", "1/1", "--check", ODD),
        *("--source", "git+https://example.com/e.git@v1#subdirectory=a&b", "--push", "example.com/ml"),
        *("--cpu-runner", "big, linux", "--gpu-runner", "self-hosted,h100"),
    ],
]


@pytest.fixture
def variants(cli, tmp_path, monkeypatch):
    (tmp_path / ODD).write_text("axes: {torch: 2.8}")
    monkeypatch.setattr("envbuilder.ci.done._digest", lambda row: f"v1-sha256:{'a' * 64}")
    return lambda *more: [cli("ci", *more, *flags).out for flags in VARIANTS]


def save_all(folder, texts):
    paths = [folder / f"{number}.yml" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return paths


@pytest.mark.slow
def test_github_workflows_pass_actionlint(variants, tmp_path):
    if not shutil.which("actionlint", path=TOOLS):
        pytest.skip("actionlint is not installed: run .ci/fleet")
    files = [*save_all(tmp_path, variants("github")), *TOP.glob(".github/workflows/*.yml")]
    meant = ["-ignore", "SC2016"]  # a user's `$`, kept from the shell by single quotes
    done = subprocess.run(["actionlint", *meant, *files], env={"PATH": TOOLS}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_gitlab_pipelines_pass_the_schema(variants, tmp_path):
    files = save_all(tmp_path, variants("gitlab") + variants("gitlab", "--jobs"))
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "gitlab-ci", *files]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_our_own_nightly_workflow_is_what_its_first_line_writes(cli):
    text = (TOP / ".github/workflows/matrix.yml").read_text()
    assert cli(*shlex.split(text.splitlines()[0].partition("envbuilder matrix ")[2])).out == text


def test_secrets_reach_only_the_push_step_and_no_pull_request(variants):
    workflow = yaml.safe_load(variants("github")[2])
    assert set(workflow[True]) == {"schedule", "workflow_dispatch"}  # YAML reads `on` as True
    assert workflow["permissions"] == {"contents": "read"}
    steps = [(name, step) for name, job in workflow["jobs"].items() for step in job["steps"]]
    ((job, push),) = [(name, step) for name, step in steps if "secrets." in json.dumps(step)]
    assert job == "certify"
    assert "--require certified" in push["run"]
    assert "always" not in push["if"]
    assert not [step for _, step in steps if "${{" in step.get("run", "")]


def test_users_text_stays_one_word(variants):
    script = yaml.safe_load(variants("gitlab")[2])["envbuilder plan"]["script"][0]
    assert shlex.split(script).count(ODD) == 2


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--source", "envbuilder"], "a path or a URL"),
        (["--source", "torch-envbuilder==1"], "a path or a URL"),
        (["--source", "git+https://me:hunter22@example.com/e"], "holds a credential"),
        (["--source", "./${{ secrets.X }}"], "cannot stand in a workflow"),
        (["--source", "./a\nb: c"], "cannot stand in a workflow"),
        (["--gpu-runner", "a'b"], "not a runner's label"),
        (["--schedule", "nightly"], "five fields"),
        (["--push", "example.com/ml:latest"], "with no tag"),
        (["--check", "/etc/hostname"], "will not find"),
    ],
)
def test_bad_settings_are_refused(cli, flags, said):
    refused = cli("ci", "github", *flags, code=2)
    assert said in refused.err
    assert "hunter22" not in refused.err


def generate(tiny, system, *flags):
    (tiny.root / "team.yml").write_text("axes: {torch: 2.4}\nextras: {bad: [absent], good: []}\n")
    return tiny.run("matrix", "ci", system, "--matrix", "team.yml", "--source", SOURCE, *flags).stdout


def levels(report):
    return {row["id"]: row["level"] for row in json.loads((report / "report.json").read_text())["rows"]}


@pytest.mark.slow
def test_githubs_jobs_run_through_to_the_report(tiny):
    text = generate(tiny, "github")
    github = GitHub(tiny, ["team.yml"])
    github.run(text)
    red = {f"build {BAD}": False, f"certify {GOOD}": False, "report": False}
    assert github.outcomes == {"plan": True, f"build {GOOD}": True, "built": True, "publish": True, **red}
    assert levels(github.artifacts / "report") == {BAD: "error", GOOD: "compiled"}
    assert "::error title=envbuilder::" in github.jobs[f"build {BAD}"].log
    certify = github.jobs[f"certify {GOOD}"]
    assert "this host has no GPU" in certify.log
    assert "| lock | passed |" in (certify.space / "STEP_SUMMARY").read_text()
    assert [path.parts[-4] for path in github.artifacts.rglob("build-deepspeed.log")] == ["build"]
    assert not [*github.artifacts.rglob("env"), *(github.artifacts / "passed").iterdir()]
    assert len(list(github.caches.glob(f"envbuilder+{GOOD}+v1-sha256:*/*/*.whl"))) == 1
    assert len(list(github.caches.glob("envbuilder-report+*/report.json"))) == 1


@pytest.mark.slow
def test_gitlabs_jobs_run_through_to_the_report(tiny):
    text = generate(tiny, "gitlab", "--require", "compiled")
    gitlab = GitLab(tiny, ["team.yml"])
    (gitlab.checkout / "envbuilder-ci/last").mkdir(parents=True)
    earlier = {"schema": 1, "rows": [{"id": BAD, "level": "compiled"}]}
    (gitlab.checkout / "envbuilder-ci/last/report.json").write_text(json.dumps(earlier))
    gitlab.run(text)
    red = {f"build {BAD}": False, "report": False}
    assert gitlab.outcomes == {"envbuilder plan": True, f"build {GOOD}": True, "publish": True, **red}
    assert levels(gitlab.artifacts / "report/envbuilder-ci/report") == {BAD: "error", GOOD: "compiled"}
    assert "1 of 2 rows fell" in gitlab.jobs["report"].log
    assert "section_start:" in gitlab.jobs[f"build {GOOD}"].log
    (passed,) = (gitlab.artifacts / "publish/envbuilder-ci/passed").iterdir()
    digest = json.loads((passed / "certificate.json").read_text())["lock_digest"]
    assert passed.name == GOOD
    assert yaml.safe_load(gitlab.child.read_text())[f"build {GOOD}"]["cache"]["key"].endswith(digest[-64:])
