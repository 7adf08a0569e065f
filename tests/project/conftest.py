import pytest

from envbuilder.matrix import load_matrix


@pytest.fixture
def matrix():
    return load_matrix()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ENVBUILDER_TORCH_SOURCE", raising=False)
    monkeypatch.setattr("envbuilder.workflow.options._told", set())
