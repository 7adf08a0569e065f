"""Run a generated workflow's own shell steps, job by job, each in a fresh workspace.

Artifacts and caches are folders here. The first job installs envbuilder with the workflow's real step, from a
wheel that holds the tests' launcher. Later jobs get that same installation, which saves seconds each.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support import packages

SOURCE = "./launcher-1-py3-none-any.whl"
PYTHON = """#!/bin/sh
if [ "$1 $2" = "-m venv" ] && [ -e {done} ]; then
  mkdir -p "$4/bin" && ln -s /bin/true "$4/bin/pip" && exec ln -s "$(readlink {done})/bin/envbuilder" "$4/bin/"
fi
[ "$1 $2" = "-m venv" ] && ln -s "$PWD/$4" {done}
exec {python} "$@"
"""
# The real ones would change this machine.
TOOLS = {
    "uv": 'while [ "$1" != python ]; do shift; done; shift; exec python3 "$@"',
    "sudo": 'echo "asked of sudo: $*"',
    "apt-get": 'case "$*" in *docker-cli*) ln -s "$REAL_DOCKER" "$(dirname "$0")/docker" ;; esac',
}


@dataclass
class Job:
    space: Path
    ok: bool = True
    log: str = ""


def copy(source, target):
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)


class Runner:
    def __init__(self, tiny, files):
        self.root = root = Path(tempfile.mkdtemp(prefix="runner", dir=tiny.root))
        self.jobs, self.checkout, tools = {}, root / "checkout", root / "tools"
        self.artifacts, self.caches = root / "artifacts", root / "caches"
        for folder in (self.checkout, self.artifacts, self.caches, tools):
            folder.mkdir()
        for name in files:
            shutil.copy(tiny.root / name, self.checkout)
        entry = {
            "launcher.py": f"import os, sys\ndef main(): os.execv({str(tiny.launcher)!r}, sys.argv)\n",
            "launcher-1.dist-info/entry_points.txt": "[console_scripts]\nenvbuilder = launcher:main\n",
        }
        (self.checkout / SOURCE).write_bytes(packages.wheel("launcher", "1", files=entry)[1])
        (tools / "python3").write_text(PYTHON.format(done=tools / "installed", python=sys.executable))
        (tools / "python3").chmod(0o755)
        for name, script in TOOLS.items():
            (tools / name).write_text(f"#!/bin/sh\n{script}\n")
            (tools / name).chmod(0o755)
        for path in (*Path("/usr/bin").iterdir(), *map(Path, filter(None, map(shutil.which, ["oras"])))):
            if path.name != "docker" and not os.path.lexists(tools / path.name):
                (tools / path.name).symlink_to(path)
        self.tools, self.secrets, self.edit = tools, {}, str
        self.env = {
            **tiny.env,
            "PATH": str(tools),
            "PIP_NO_INDEX": "1",
            "REAL_DOCKER": shutil.which("docker") or "",
        }
        del self.env["ENVBUILDER_CACHE_DIR"]

    def start(self, name):
        self.jobs[name] = job = Job(Path(tempfile.mkdtemp(prefix="job", dir=self.root)))
        copy(self.checkout, job.space)
        return job

    def shell(self, job, script, env):
        command = ["bash", "-e", "-o", "pipefail", "-c", self.edit(script)]
        done = subprocess.run(command, cwd=job.space, env={**self.env, **env}, capture_output=True, text=True)
        job.log += done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode == 0

    @property
    def outcomes(self):
        return {name: job.ok for name, job in self.jobs.items()}


class GitHub(Runner):
    runs = 0

    def run(self, text):
        self.workflow, self.jobs, self.runs = yaml.safe_load(text), {}, self.runs + 1
        self.values = {"github.run_id": str(self.runs), "github.run_attempt": "1"}
        self.values |= {f"secrets.{name}": value for name, value in self.secrets.items()}
        if self.env["REAL_DOCKER"] and not (self.tools / "docker").exists():  # GitLab's python image has none
            (self.tools / "docker").symlink_to(self.env["REAL_DOCKER"])
        shutil.rmtree(self.artifacts)
        self.artifacts.mkdir()
        for name, spec in self.workflow["jobs"].items():
            needs = spec.get("needs", [])
            assert "!cancelled()" in spec.get("if", "") or not needs or self.jobs[needs].ok
            if "strategy" not in spec:
                self._job(name, spec, {})
                continue
            assert spec["strategy"]["fail-fast"] is False
            rows = self.values[re.search(r"fromJSON\((.*)\)", spec["strategy"]["matrix"])[1]]
            for row in json.loads(rows)["include"]:
                self._job(f"{name} {row['id']}", spec, {f"matrix.{key}": value for key, value in row.items()})

    def _job(self, name, spec, values):
        job = self.start(name)
        values = {**self.values, **values, "github.workspace": str(job.space)}

        def fill(mapping):
            return {k: re.sub(r"\$\{\{ (.*?) }}", lambda m: values[m[1]], str(v)) for k, v in mapping.items()}

        files = {f"GITHUB_{kind}": job.space / kind for kind in ("OUTPUT", "PATH", "STEP_SUMMARY")}
        env = {"GITHUB_ACTIONS": "true", **files, **fill({**self.workflow["env"], **spec.get("env", {})})}
        saves = []
        for step in spec["steps"]:
            if not job.ok and not re.search(r"always\(\)|!cancelled\(\)", step.get("if", "")):
                continue
            hosted = "self-hosted" not in spec["runs-on"]
            if "'github-hosted'" in step.get("if", "") and not hosted:
                continue
            if "uses" in step:
                job.ok &= hosted or "setup-python" not in step["uses"]  # it has no build for Debian
                job.ok &= self._action(job, step["uses"].split("@")[0], fill(step["with"]), saves)
                continue
            for kind in ("GITHUB_OUTPUT", "GITHUB_PATH"):
                files[kind].write_text("")
            job.ok &= self.shell(job, step["run"], {**env, **fill(step.get("env", {}))})
            for line in files["GITHUB_OUTPUT"].read_text().splitlines():
                key, value = line.split("=", 1)
                values[f"steps.{step['id']}.outputs.{key}"] = value
            for folder in files["GITHUB_PATH"].read_text().splitlines():
                env["PATH"] = f"{folder}:{self.env['PATH']}"
        for source, target in saves if job.ok else ():
            copy(source, target)
        for key, value in fill(spec.get("outputs", {})).items():
            self.values[f"needs.{name}.outputs.{key}"] = value

    def _action(self, job, action, inputs, saves):
        first, *excluded = inputs.get("path", ".").split()
        path, entry = job.space / first, self.caches / inputs.get("key", "").replace("/", "+")
        if action in ("actions/cache", "actions/cache/restore"):
            for found in sorted(self.caches.glob(inputs["restore-keys"].replace("/", "+") + "*"))[-1:]:
                copy(found, path)
            saves += [(path, entry)] * (action == "actions/cache")
        elif action == "actions/cache/save":
            copy(path, entry)
        elif action == "actions/upload-artifact":
            copy(path, self.artifacts / inputs["name"])
            for left_out in (found for pattern in excluded for found in job.space.glob(pattern[1:])):
                shutil.rmtree(self.artifacts / inputs["name"] / left_out.relative_to(path))
            return path.exists() or inputs.get("if-no-files-found") != "error"
        elif action == "actions/download-artifact":
            found = list(self.artifacts.glob(inputs.get("name") or inputs["pattern"]))
            for artifact in found:
                copy(artifact, path)
            return bool(found) or "pattern" in inputs
        else:
            assert action in ("actions/checkout", "actions/setup-python", "astral-sh/setup-uv")
        return True


class GitLab(Runner):
    def run(self, text):
        parent = yaml.safe_load(text)
        plan = self._job("envbuilder plan", parent, [])
        assert plan.ok, plan.log
        self.child = plan.space / parent["envbuilder matrix"]["trigger"]["include"][0]["artifact"]
        child = yaml.safe_load(self.child.read_text())
        names = [name for name in child if name not in ("workflow", "stages", "variables") and name[0] != "."]
        earlier = []
        for stage in child["stages"]:
            specs = {name: spec for name in names if (spec := self._spec(child, name))["stage"] == stage}
            for name, spec in specs.items():
                needs = spec.get("needs", [job for job in earlier if job in self.jobs])
                if spec.get("when") == "always" or all(self.jobs[need].ok for need in needs):
                    self._job(name, child, needs)
            earlier += specs

    def _spec(self, pipeline, name):
        bases, merged = pipeline[name].get("extends", []), {}
        for base in [bases] if isinstance(bases, str) else bases:
            merged |= self._spec(pipeline, base)
        return merged | pipeline[name]

    def _job(self, name, pipeline, needs):
        spec, job = self._spec(pipeline, name), self.start(name)
        for need in needs:
            copy(self.artifacts / need, job.space)
        env = {"GITLAB_CI": "true", "CI_COMMIT_BRANCH": "main", "CI_DEFAULT_BRANCH": "main", **self.secrets}
        env |= {**spec.get("variables", {})}
        job.ok = self.shell(job, "\n".join([*spec["before_script"], *spec["script"]]), env)
        self.shell(job, "\n".join(spec.get("after_script", [])), env)
        if job.ok or spec["artifacts"].get("when") == "always":
            for path in (path for pattern in spec["artifacts"]["paths"] for path in job.space.glob(pattern)):
                copy(path, self.artifacts / name / path.relative_to(job.space))
        return job
