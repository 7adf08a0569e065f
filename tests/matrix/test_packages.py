import pytest

from envbuilder.lock.ops import load_ops
from envbuilder.matrix.packages import Package, load_layers, load_package, load_packages
from envbuilder.support.errors import BadInput


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVBUILDER_MATRICES_DIR", str(tmp_path))
    (tmp_path / "packages").mkdir()
    return tmp_path / "packages"


def test_a_package_is_found_by_any_spelling_and_one_with_no_file_has_the_defaults():
    assert load_package("Flash_Attn") == load_packages()["flash-attn"] != Package()
    assert load_package("unheard-of") == Package()


def test_a_site_replaces_the_files_it_has_and_inherits_the_rest(site):
    (site / "Flash_Attn.toml").write_text("[build]\njob_gib = 3\n")
    assert load_package("flash-attn").build.job_gib == 3
    assert load_package("deepspeed").build.builder == "ops"
    assert "fused_adam" in load_ops().always
    groups = [load_layers().group(name) for name in ("nvidia-nccl-cu12", "nvidia-ml-py", "triton", "numpy")]
    assert groups == ["nvidia", "stack", "torch", "stack"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[build]\njob_gb = 3\n", "build.job_gb"),
        ('[[limits]]\nversions = "<2"\nreason = "r"\n', "limits.0.source"),
        ('[[limits]]\nversions = "2"\nreason = "r"\nsource = "s"\n', "limits.0.versions"),
    ],
)
def test_a_wrong_field_is_named_with_its_file(site, text, named):
    (site / "mine.toml").write_text(text)
    with pytest.raises(BadInput, match=f"mine.toml: {named}"):
        load_package("mine")
