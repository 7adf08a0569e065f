import json
import re
import subprocess
import sys
from importlib import metadata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.image import layers, render
from envbuilder.inside.install import INSIDE
from envbuilder.support.errors import BadInput
from envbuilder.support.files import read_toml
from envbuilder.support.paths import PACKAGE, templates_dir
from envbuilder.workflow.folder import Folder
from tests.image.support import conda, small_lock, wheel

SHIPPED = ("toolchain", "nvidia", "torch", "ops", "extras")


def test_the_committed_dockerfile_is_current():
    committed = (PACKAGE.parent / "Dockerfiles/Dockerfile").read_text()
    assert committed == render.dockerfile(), "run: python scripts/dockerfile.py"
    assert not re.search("https?://", committed)


def test_a_stamped_folder_holds_the_hosts_own_installer_and_still_parses(tmp_path):
    files = render.rendered(small_lock(), "nvidia/cuda:12.4.1-base-ubuntu22.04")
    assert tuple(files) == render.rendered_names()
    Folder(tmp_path).write_generated(files)
    for path in INSIDE.glob("*.py"):
        assert (tmp_path / render.FOLDER / "inside" / path.name).read_text().startswith(path.read_text())
    for path in tmp_path.rglob("*.py"):
        compile(path.read_text(), path, "exec")
    subprocess.run(["sh", "-n", tmp_path / render.FOLDER / "tools.sh"], check=True)
    jobs = json.JSONDecoder().raw_decode((tmp_path / render.FOLDER / "plans.json").read_text())[0]
    assert list(jobs) == re.findall(r"/step/inside image (\S+)", files["Dockerfile"])
    assert render.base_of(tmp_path) == "nvidia/cuda:12.4.1-base-ubuntu22.04"


names = st.lists(st.sampled_from(["peft", "nvidia-dali", "torchvision", "flash-attn"]), unique=True)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(names, st.sampled_from(["1.0", "2.0"]), st.booleans(), st.booleans())
def test_extras_reach_only_the_last_layer_and_nothing_is_left_out(extras, fsspec, from_source, with_conda):
    ending = "1.0.tar.gz" if from_source else "1.0-py3-none-any.whl"
    wheels = [wheel(name, "1.0", "extras", filename=f"{name}-{ending}") for name in extras]
    lock = small_lock(
        fsspec=fsspec, wheels=wheels, conda_extras=[conda("ffmpeg", "7", "extras")] * with_conda
    )
    jobs, plain = layers.plans(lock), layers.plans(small_lock())
    assert [jobs[name] for name in SHIPPED[:-1]] == [plain[name] for name in SHIPPED[:-1]]
    python = [
        entry["sha256"] for name in SHIPPED for entry in (*jobs[name]["wheels"], *jobs[name]["sources"])
    ]
    assert sorted(python) == sorted(package.sha256 for package in lock.python)
    assert {entry["name"] for name in SHIPPED for entry in jobs[name]["conda"]} == {
        p.name for p in lock.conda
    }


def test_rows_with_one_toolchain_have_one_base():
    locks = [small_lock(), small_lock("torch2.5.1-cu124-cuda12.4-py3.11")]
    assert layers.plans(locks[0])["toolchain"] == layers.plans(locks[1])["toolchain"]
    stages = [
        render.rendered(lock)["Dockerfile"].partition("ARG BASE")[2].partition("AS torch")[0]
        for lock in locks
    ]
    assert stages[0] == stages[1]
    assert layers.base_tag(locks[0]) != layers.base_tag(small_lock("torch2.8.0-cu128-cuda12.8-py3.11"))


@pytest.mark.parametrize("base", ["debian\nRUN true", "a b", "--privileged", "$HOME", "x" * 1000, "débian"])
def test_a_base_is_a_name_and_nothing_else(base):
    with pytest.raises(BadInput, match="not the name of an image"):
        render.rendered(small_lock(), base)


def test_a_locks_text_stays_text():
    lock = small_lock()
    odd = lock.model_copy(update={"stack": lock.stack.model_copy(update={"id": 'x"\nRUN $HOME'})})
    assert 'envbuilder.stack="x\\" RUN \\$HOME"' in render.rendered(odd)["Dockerfile"]


def test_a_plain_build_uses_installers_that_envbuilder_accepts():
    from packaging.requirements import Requirement

    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+) --hash", (templates_dir() / "image/tools.sh").read_text()))
    needs = map(Requirement, read_toml(PACKAGE.parent / "pyproject.toml")["project"]["dependencies"])
    assert [need.name for need in needs if pins.get(need.name, "0") in need.specifier] == ["py-rattler", "uv"]
    assert metadata.version("py-rattler") == pins["py-rattler"]


def test_rendering_imports_no_client():
    code = "import sys, envbuilder.image.render; sys.exit('docker' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
