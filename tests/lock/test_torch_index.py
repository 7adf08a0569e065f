from urllib.parse import urlsplit

from envbuilder.sources.mirrors import Sources
from envbuilder.sources.torch_index import default_torch_index


def test_uv_gives_pytorchs_own_address_whatever_the_ambient_settings(monkeypatch):
    for name, value in {
        "UV_TORCH_BACKEND": "cpu",
        "UV_INDEX": "https://127.0.0.1:9/cu124",
        "RUST_LOG": "off",
    }.items():
        monkeypatch.setenv(name, value)
    default_torch_index.cache_clear()
    page = urlsplit(Sources(None, None, None, {}).torch_pages("12.8", ["torch"])["UV_FIND_LINKS"])
    assert (page.scheme, page.path) == ("https", "/whl/cu128/torch/")
    assert "pytorch" in page.hostname.split(".")
