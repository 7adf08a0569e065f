"""No answer leads to a stranger's package, or to the wrong side of a clash. The logs are model-written."""

import pytest

from envbuilder.diagnose import explain
from tests.diagnose.test_cures import KEYWORD, pins
from tests.diagnose.test_reasoning import raised
from tests.diagnose.test_side_effects import NO_MODULE, NO_NAME
from tests.diagnose.test_sides import taken


@pytest.mark.parametrize(
    ("module", "name", "package"),
    [
        ("whisper", "load_model", "openai-whisper"),
        ("hydra", "main", "hydra-core"),
        ("fitz", "open", "pymupdf"),
    ],
)
def test_pypis_package_of_the_same_name_is_replaced(module, name, package):
    answer = explain(raised(f"AttributeError: module '{module}' has no attribute '{name}'"))
    assert answer.blame == "environment"
    assert f"`pip uninstall {module}`, and install {package}." in answer.fix


def test_a_script_that_imports_itself_is_no_namesake():
    error = "AttributeError: partially initialized module 'whisper' has no attribute 'load_model'"
    assert explain(raised(f"{error} (most likely due to a circular import)")).blame != "environment"


@pytest.mark.parametrize(
    ("module", "package"), [("swift.llm", "ms-swift"), ("lycoris.later", "lycoris-lora")]
)
def test_advice_names_the_package_and_not_its_module(module, package):
    assert f" of {package} that" in explain(raised(NO_MODULE.format(module))).fix


def test_a_folder_that_a_release_lacks_is_not_taken_from_pypi():
    def answer(library):
        return explain(raised(NO_MODULE.format("src"), f"{library}/a.py <module> from src.b import c"))

    assert list(pins(answer("mamba_ssm").pip, None)) == ["mamba-ssm"]
    assert (answer("stranger").kind, answer("stranger").pip) == ("unshipped-module", None)


def test_a_constructor_of_pythons_own_lowers_nothing():
    assert explain(KEYWORD.format("Fraction.__new__", "_normalize")).pip is None


def test_an_emptied_package_comes_back_with_the_name():
    error = f"{NO_NAME.format('DDPOConfig', 'trl')} (unknown location)"
    assert "0.24.0" not in pins(explain(raised(error, top="from trl import DDPOConfig")).pip, None)["trl"]


def test_listed_neighbours_tell_that_a_name_is_still_to_come():
    error = "AttributeError: module 'trl.scripts.vllm_serve' has no attribute 'WeightSyncWorkerExtension'"
    assert taken(explain(f"{error}\nvllm    0.8.3").pip, "trl").startswith("0.17.")
    assert not taken(explain(f"{error}\nvllm    0.11.0").pip, "trl").startswith("0.17.")


def test_any_library_may_have_made_an_import_with_no_traceback():
    assert "raise that: setfit>=1.1.0" in explain(NO_NAME.format("DatasetFilter", "huggingface_hub")).fix


def test_a_library_that_only_loads_the_programs_module_is_not_raised():
    answer = explain(raised(NO_MODULE.format("models"), "joblib/worker.py work item = queue.get()"))
    assert (answer.kind, answer.pip) == ("own-module", None)


def test_the_programs_own_file_of_that_name_is_no_namesake():
    log = raised("AttributeError: module 'clip' has no attribute 'load'", "/job/clip.py <module> clip.load()")
    assert explain(log).kind == "own-module"
