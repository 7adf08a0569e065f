import functools
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from envbuilder.matrix import Hardware, Matrix, Request

LINUX = "manylinux_2_28_x86_64.whl"
NEEDS = ['cuda-toolkit[cudart]==13.2.2; platform_system == "Linux"', "nvidia-cublas==13.4.1", "triton~=9.0.0"]
FILES = {
    "torch": {
        f"torch-9.0.0-cp313-cp313-{LINUX}": NEEDS,
        f"torch-9.0.0-cp314-cp314-{LINUX}": NEEDS,
        f"torch-9.0.0-cp315-cp315t-{LINUX}": NEEDS,
        "torch-9.0.0-cp312-cp312-win_amd64.whl": [],
        f"torch-9.1.0rc1-cp313-cp313-{LINUX}": [],
        f"torch-9.0.1-cp313-cp313-{LINUX}": "yanked",
    },
    "triton": {f"triton-9.0.1-cp313-cp313-{LINUX}": []},
    "deepspeed": {"deepspeed-0.3.1.tar.gz": [], "deepspeed-0.15.4.tar.gz": [], "deepspeed-9.0.0.tar.gz": []},
    "bitsandbytes": {f"bitsandbytes-9.0.0-py3-none-{LINUX}": ["torch>=2.9"]},
    "torchvision": {
        f"torchvision-{v}-cp313-cp313-{LINUX}": [f"torch=={t}"] for v, t in (("1.0", "9.0.0"), ("1.1", "9.1"))
    },
    "torchaudio": {f"torchaudio-2.11.1-cp313-cp313-{LINUX}": []},
    "xformers": {f"xformers-0.0.36-cp39-abi3-{LINUX}": ["torch==2.10.0"]},
}


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVBUILDER_CACHE_DIR", str(tmp_path / "cache"))
    root = tmp_path / "index"
    for package, files in FILES.items():
        (root / package).mkdir(parents=True)
        links = ""
        for name, needs in files.items():
            yanked = " data-yanked" if needs == "yanked" else ""
            links += f'<a data-requires-python=">=3.10" href="{name}#sha256=0"{yanked}>x</a>'
            lines = ["Requires-Python: >=3.10", *(f"Requires-Dist: {need}" for need in needs)]
            (root / package / f"{name}.metadata").write_text("\n".join(lines))
        (root / package / "index.html").write_text(links)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=root)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_diff_applies_and_gives_a_row_that_works(cli, index, folder, tmp_path):
    code, proposal, _ = cli("matrix", "propose", "--index", index, "--json")
    assert code == 0
    torch = {"pypi": "13.2", "builds": "13.2", "python": "3.13..3.14", "triton": "9.0.1"}
    assert proposal["releases"] == {
        "torch": {"9.0.0": {**torch, "torchvision": "==1.0", "torchaudio": ">=2.11.1"}},
        "triton": {"9.0.1": {"python": "3.13..3.13"}},
        "deepspeed": {"9.0.0": {}},
        "bitsandbytes": {"9.0.0": {"torch": "2.9..", "python": "3.10.."}},
    }
    diff = cli("matrix", "propose", "--index", index)[1]
    diff = diff.replace(f"/{diff.split('/')[1]}/", "/matrices/")
    subprocess.run(["git", "apply"], input=diff, text=True, cwd=tmp_path, check=True)
    verdict = Matrix(folder).check(Request(), Hardware())
    assert (verdict.stack.id, verdict.level) == ("torch9.0.0-cu132-cuda13.2-py3.13", "untested")
    assert verdict.stack.deepspeed == "9.0.0"


def test_an_index_that_fails_exits_3(cli, index):
    code, _, said = cli("matrix", "propose", "--index", f"{index}/nowhere")
    assert (code, "404" in said) == (3, True)
