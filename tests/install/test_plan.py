"""One plan and one installer, wherever they run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from envbuilder.inside import events, manifest
from envbuilder.inside.install import INSIDE, Installer
from envbuilder.install.plan import install_plan
from envbuilder.lock.file import read_lock
from envbuilder.sources.rattler_tool import rattler_folder
from tests.support import packages
from tests.support import tiny as stack
from tests.support.tiny import SITE


def install_alone(tiny, lock, env):
    """As an image build and a pack do: no envbuilder, and no cache."""
    (tiny.root / "plan.json").write_text(json.dumps(install_plan(read_lock(lock), lock.read_text())))
    (tiny.root / "tools/bin").mkdir(parents=True)
    (tiny.root / "tools/bin/uv").symlink_to(find_uv_bin())
    (tiny.root / "tools/rattler").symlink_to(rattler_folder() / "rattler")
    command = [sys.executable, "-S", INSIDE, "install", "plan.json", "alone", "tools", "files", "built"]
    done = subprocess.run(command, cwd=tiny.root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return tiny.root / "alone"


def test_from_local_files_it_makes_what_a_host_makes_though_a_local_build_is_listed(tiny, tiny_lock):
    tiny.server.add(packages.wheel("torch", "2.4.1+cu124"))
    tiny.run("make", "--lock", tiny_lock, "--out", "out", "--build-only")
    tiny.server.close()
    pypi, _, channel = stack._contents()
    files, lock = {name: data for name, data, *_ in (*pypi, *channel)}, read_lock(tiny_lock)
    places = {p: f"files/{p.name}" for p in lock.python} | {p: f"c/{p.subdir}" for p in lock.conda}
    for package, folder in places.items():
        (tiny.root / folder).mkdir(parents=True, exist_ok=True)
        (tiny.root / folder / package.filename).write_bytes(files[package.filename])
    env = {
        "ENVBUILDER_CONDA_MIRROR": (tiny.root / "c").as_uri(),
        "LD_LIBRARY_PATH": tiny.env.get("LD_LIBRARY_PATH", ""),
    }
    digest, found = manifest.read(install_alone(tiny, tiny_lock, env=env))
    assert digest == lock.digest
    differing = found.keys() ^ manifest.read(tiny.root / "out/env")[1].keys()
    assert [name for name in differing if not name.endswith("/uv_cache.json")] == []


def test_alone_it_takes_the_locked_torch_from_a_mirror_that_lists_a_local_build(tiny, tiny_lock):
    tiny.server.add(packages.wheel("torch", "2.4.1+cu124"))
    (tiny.root / "files/deepspeed").mkdir(parents=True)
    filename, data = stack.deepspeed_sdist()
    (tiny.root / "files/deepspeed" / filename).write_bytes(data)
    prefix = install_alone(tiny, tiny_lock, env=tiny.env)
    assert [path.name for path in (prefix / SITE).glob("torch-*")] == ["torch-2.4.1.dist-info"]


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="with a GPU, torch finds its own targets")
def test_a_requoted_lock_keeps_its_targets(tiny, tiny_lock):
    import yaml

    document = yaml.load(tiny_lock.read_text(), yaml.BaseLoader)
    (tiny.root / "quoted.yml").write_text(yaml.dump(document, default_style='"'))
    tiny.run("make", "--lock", "quoted.yml", "--out", "out", "--build-only")
    code = "import os; print(os.environ['TORCH_CUDA_ARCH_LIST'])"
    assert tiny.run("run", "out", "python", "-c", code).stdout == "8.0;9.0\n"


def test_a_large_extra_is_downloaded_while_the_ops_compile(tiny):
    tiny.server.add(packages.wheel("large", "1.0", files={"large/data.bin": bytes(6 << 20)}))
    tiny.run("lock", "--torch", "2.4", "--with", "large", "--out", "out")
    lines = tiny.run("make", "--out", "out").stderr.splitlines()
    titles = ("...    Download the large extras", "done   Build deepspeed")
    started, built = (next(n for n, line in enumerate(lines) if line.startswith(title)) for title in titles)
    assert started < built
    assert (tiny.root / "out/env" / SITE / "large/data.bin").stat().st_size == 6 << 20


def test_the_stock_build_is_part_of_the_lock(tiny, tiny_lock):
    tiny.run("lock", "--torch", "2.4", "--ops", "stock", "--out", "out")
    tiny.run("lock", "--with", "peft", "--update", "--out", "out")
    stock, fast = (
        install_plan(read_lock(path), "") for path in (tiny.root / "out/conda-lock.yml", tiny_lock)
    )
    assert (stock["sources"][0]["ops"]["stock"], fast["sources"][0]["ops"]["stock"]) == (True, False)
    assert stock["record"]["builds"] != fast["record"]["builds"]


@pytest.mark.parametrize(
    ("cores", "gibibytes", "each", "jobs"), [(64, 512, 2, 64), (64, 8, 2, 4), (64, 24, 6, 4), (8, 1, 2, 1)]
)
def test_compile_jobs_follow_cores_and_memory(cores, gibibytes, each, jobs):
    installer = Installer(*[Path()] * 4, {}, cores, gibibytes << 30, Path(), Path())
    assert installer.jobs({"job_gib": each}) == jobs


def test_an_event_is_found_among_dockers_output(capsys):
    events.emit(error="it does not link")
    output = f"error: a compiler's own\n#7 1.20 {capsys.readouterr().out}@envbuilder {{cut\n"
    assert (events.last("error", output), events.last("progress", output)) == ("it does not link", None)
