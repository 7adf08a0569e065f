"""PyTorch's index and its mirrors, as they really are."""

import pytest

from envbuilder.lock.file import read_lock
from tests.support import packages
from tests.support.tiny import ROW, ROW_FROM_INDEX, stocked_server

STACK = ["--torch", "2.4", "--cuda", "12.4", "--out", "out"]
TORCH = "torch-2.4.1+cu124-py3-none-any.whl"


@pytest.fixture(autouse=True)
def files(tiny):
    del tiny.env["ENVBUILDER_TORCH_SOURCE"]
    second_host = stocked_server()
    tiny.server.torch_files = second_host.url
    yield second_host
    second_host.close()


def from_index(tiny):
    return {
        package.filename
        for package in read_lock(tiny.root / "out/conda-lock.yml").python
        if "/whl/" in package.url
    }


@pytest.mark.parametrize("fault", [403, "closed"])
def test_with_the_files_blocked_torch_comes_from_pypi(tiny, files, fault):
    files.close() if fault == "closed" else files.fail(".whl", fault)
    assert tiny.json("lock", *STACK)["stack"]["id"] == ROW


def test_a_row_that_needs_the_blocked_files_names_the_way_out(tiny, files):
    files.fail(".whl", 403)
    assert "--torch-source pypi" in tiny.run("lock", "--id", ROW_FROM_INDEX, code=3).stderr


def test_a_companion_is_the_newest_that_the_index_has_for_this_cuda(tiny, files):
    for version in ("0.19.2", "0.19.3"):
        tiny.server.add(packages.wheel("torchvision", version, ["torch==2.4.1"]))
    tiny.run("lock", *STACK, "--with", "torchvision")
    assert from_index(tiny) == {TORCH, "torchvision-0.19.1+cu124-py3-none-any.whl"}


@pytest.mark.parametrize(
    "page",
    [
        "/whl/{build}",
        *(pytest.param(page, marks=pytest.mark.slow) for page in ("/whl", "/whl/simple/{name}")),
    ],
)
def test_a_mirror_that_is_laid_out_otherwise(tiny, page):
    tiny.server.torch_page = page
    assert tiny.json("make", *STACK)["stack"]["id"] == ROW_FROM_INDEX
    assert from_index(tiny) == {TORCH}  # and none of its old copies of other packages


@pytest.mark.parametrize(
    "page", ["/whl/{build}/{name}", pytest.param("/whl/{build}", marks=pytest.mark.slow)]
)
def test_a_wheel_with_no_hash_is_downloaded_once(tiny, files, page):
    tiny.server.torch_hashes, tiny.server.torch_page, files.ranges = False, page, True
    tiny.run("make", "--id", ROW_FROM_INDEX)  # by id, so with no probe, which starts a download and drops it
    assert files.downloads == [TORCH]
