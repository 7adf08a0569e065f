"""A user's project in a git repository, for the tiny stack."""

import copy
import json
import subprocess
from pathlib import Path

from envbuilder.lock.file import read_lock
from tests.support import packages

# The tiny stack has no setuptools, so the project brings its own build backend.
BACKEND = """
import os, pathlib, sys
sys.dont_write_bytecode = True
from packages import wheel

def build_editable(folder, *_, **__):
    name, data = wheel(NAME, "0.1", files={f"{NAME}.pth": os.path.abspath("src") + "\\n"})
    pathlib.Path(folder, name).write_bytes(data)
    return name
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *map(str, arguments)], cwd=folder, text=True)


class Project:
    """`run` and `json` are the tiny stack's, from inside the project."""

    def __init__(self, tiny, path):
        self.path = tiny.root / path
        self.path.mkdir(parents=True, exist_ok=True)
        here = copy.copy(tiny)
        here.root = self.path
        self.tiny, self.run, self.json = tiny, here.run, here.json

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.path / name

    def describe(self, *dependencies, name="trainer", more=""):
        self.write(
            "pyproject.toml",
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["tools"]\n'
            f'[project]\nname = "{name}"\nversion = "0.1"\ndependencies = {json.dumps(dependencies)}\n{more}',
        )
        self.write("tools/backend.py", f"NAME = {name!r}\n{BACKEND}")
        self.write("tools/packages.py", Path(packages.__file__).read_text())
        if not (self.path / "src").exists():
            self.write(f"src/{name}.py", "STEPS = 1\n")
            self.write(".gitignore", "__pycache__\n")
        return self

    def commit(self):
        """Returns what is in the repository."""
        git(self.path, "init", "-q")
        git(self.path, "add", "-A")
        git(self.path, "commit", "-qm", "Work")
        return git(self.path, "ls-files").splitlines()

    def clone(self, path):
        git(self.tiny.root, "clone", "-q", self.path, path)
        return Project(self.tiny, path)

    @property
    def lock(self):
        return read_lock(self.path / "conda-lock.yml")

    @property
    def versions(self):
        return {package.name: package.version for package in self.lock.python}

    def python(self, code, **options):
        return self.run("run", "--", "python", "-c", code, **options).stdout.strip()
