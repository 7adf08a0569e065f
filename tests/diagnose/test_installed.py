"""A pin chosen against the environment that wrote the log. The requirements are those of the real releases."""

import os
import random

import pytest
from packaging.requirements import Requirement

from envbuilder.diagnose import explain, history
from tests.diagnose.test_cures import KEYWORD, REQUIRED, pins

NO_CACHE = "ImportError: cannot import name 'EncoderDecoderCache' from 'transformers'"
IN_PEFT = "peft/peft_model.py <module> from transformers import Cache, EncoderDecoderCache"
LLAVA = {"transformers": "4.37.2", "accelerate": "0.21.0", "peft": "0.17.1", "torch": "2.1.2+cu121"}
LATE = {"transformers": "4.37.2", "accelerate": "1.10.1", "peft": "0.17.1", "trl": "0.23.0", "torch": "2.6.0"}


class Machine:
    def __init__(self, folder):
        self.site, self.project = folder / "env/lib/python3.11/site-packages", folder / "project"
        (self.project / ".git").mkdir(parents=True)

    def install(self, versions, **requires):
        for name, version in versions.items():
            info = self.site / f"{name.replace('-', '_')}-0.dist-info"
            info.mkdir(parents=True, exist_ok=True)
            lines = [f"Name: {name}", f"Version: {version}"]
            lines += [f"Requires-Dist: {one}" for one in requires.get(name, ())]
            (info / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines, ""]))

    def raised(self, error, *frames):
        """A traceback whose files are really there."""
        text = "Traceback (most recent call last):\n"
        for frame in (f"{self.project}/src/train.py <module> main()", *frames):
            name, function, source = frame.split(" ", 2)
            path = self.site / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"# one\n    {source}\n")
            text += f'  File "{path}", line 2, in {function}\n    {source}\n'
        return f"{text}{error}\n"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def exact(diagnosis):
    return {
        name: next(iter(pin)).version for name, pin in pins(diagnosis.pip, None).items() if "==" in str(pin)
    }


def test_transformers_rises_where_it_is_the_one_that_does_not_fit(machine):
    machine.install(LATE, trl=["transformers>=4.56.1", "vllm==0.10.2; extra == 'vllm'"])
    diagnosis = explain(machine.raised(NO_CACHE, IN_PEFT))
    assert list(exact(diagnosis)) == ["transformers"]
    assert exact(diagnosis)["transformers"] in Requirement("a>=4.56.1,<5").specifier
    assert "move transformers from 4.37.2 to 4.56" in diagnosis.fix
    assert "if installed" not in diagnosis.fix


@pytest.mark.parametrize(
    "saved", [b"transformers==4.37.2\n", b"\xef\xbb\xbfTransformers == 4.37.2  # why\r\n\r\n-e .\r\n"]
)
def test_the_projects_pin_stays(machine, saved):
    machine.install(LATE, trl=["transformers>=4.56.1"])
    (machine.project / "requirements.txt").write_bytes(saved)
    (machine.project / "setup.py").write_text(f"open({str(machine.project / 'ran')!r}, 'w')")
    assert list(exact(explain(machine.raised(NO_CACHE, IN_PEFT)))) == ["peft"]
    assert not (machine.project / "ran").exists()


def test_the_lower_peft_also_suits_the_old_accelerate(machine):
    machine.install({**LLAVA, "llava": "1.2.2"}, llava=["transformers==4.37.2", "accelerate==0.21.0", "peft"])
    chosen = exact(explain(machine.raised(NO_CACHE, IN_PEFT)))
    assert list(chosen) == ["peft"]
    assert chosen["peft"] in Requirement("a>=0.5,<0.14").specifier


def test_a_pin_keeps_within_what_the_trainer_accepts(machine):
    error = KEYWORD.format("Mine.compute_loss", "num_items_in_batch")
    versions = {"transformers": "4.49.0", "peft": "0.12.0", "llamafactory": "0.9.0"}
    machine.install(versions, llamafactory=["transformers<=4.43.4,>=4.41.2"])
    log = machine.raised(error, "transformers/trainer.py training_step self.compute_loss(")
    assert exact(explain(log))["transformers"] in Requirement("a>=4.43,<=4.43.4").specifier


def test_a_lower_transformers_keeps_as_many_models_as_it_can(machine):
    machine.install({"transformers": "4.49.0", "peft": "0.8.2", "accelerate": "0.27.2"})
    error = KEYWORD.format("Mine.compute_loss", "num_items_in_batch")
    log = machine.raised(error, "transformers/trainer.py training_step self.compute_loss(")
    assert exact(explain(log)) == {"transformers": "4.45.2"}


def test_a_stated_floor_brings_what_it_needs_and_names_who_objects(machine):
    versions = {"transformers": "4.42.4", "peft": "0.11.1", "accelerate": "1.10.1", "diffusers": "0.35.1"}
    machine.install({**versions, "tool": "1.0"}, tool=["peft<0.12"])
    error = REQUIRED.format("peft", ">=0.17.0", "0.11.1").strip()
    diagnosis = explain(machine.raised(error, "diffusers/utils/constants.py <module> check()"))
    assert set(exact(diagnosis)) == {"peft", "transformers"}
    assert history.find("transformers", "transformers.EncoderDecoderCache").includes(
        exact(diagnosis)["transformers"]
    )
    assert "That goes against tool, which asks for peft<0.12." in diagnosis.fix


@pytest.mark.parametrize("change", ["another machine", "mended since", "a pipe", "binary"])
def test_an_environment_that_is_not_the_logs_is_not_believed(machine, change):
    machine.install(LATE, trl=["transformers>=4.56.1"])
    log, file = machine.raised(NO_CACHE, IN_PEFT), machine.site / "peft/peft_model.py"
    if change == "mended since":
        machine.install({"transformers": "4.56.1"})
    elif change == "a pipe":
        file.unlink()
        os.mkfifo(file)
    else:
        file.write_bytes(b"\xff\xfe\xfa" if change == "binary" else b"import os\nimport sys\n")
    assert explain(log).pip == "pip install 'peft<0.14.0'"


def test_what_a_broken_install_has_left_is_passed_over(machine):
    machine.install(
        {**LATE, "odd": "not a version", "old": "1.0"}, trl=["transformers>=4.56.1"], old=["a>=1.*.x ("]
    )
    (machine.site / "~ransformers-4.1.dist-info").mkdir()
    (machine.site / "bad-1.dist-info").mkdir()
    (machine.site / "bad-1.dist-info/METADATA").write_bytes(b"\xff\xfe")
    (machine.project / "requirements.txt").write_text("not a requirement !\n")
    assert list(exact(explain(machine.raised(NO_CACHE, IN_PEFT)))) == ["transformers"]


def test_a_list_in_the_log_narrows_the_pin_and_keeps_its_side():
    listed = "".join(f"{name:<20}{version}\n" for name, version in LATE.items())
    log = f'{listed}  File "/e/site-packages/peft/peft_model.py", line 37, in <module>\n    import x\n{NO_CACHE}\n'
    assert list(exact(explain(log))) == ["peft"]


@pytest.mark.parametrize("seed", range(12))
def test_no_environment_makes_it_keep_a_version_that_the_log_rejects(machine, seed):
    chance = random.Random(seed)
    names = ("transformers", "accelerate", "peft", "trl", "datasets", "huggingface-hub")
    versions = {name: chance.choice(history.versions(name)[-25:]) for name in names}
    name = chance.choice(names)
    bound = chance.choice([one for one in history.versions(name)[-25:] if one != versions[name]])
    within = f">={bound}" if versions[name] in Requirement(f"a<{bound}").specifier else f"<={bound}"
    machine.install({**versions, "tool": "1.0"}, tool=[f"{name}=={versions[name]}"])
    log = machine.raised(REQUIRED.format(name, within, versions[name]), "tool/a.py check require()")
    assert exact(explain(log))[name] in Requirement(f"a{within}").specifier


def test_a_missing_package_comes_in_the_release_that_the_project_pins(machine):
    (machine.project / "requirements.txt").write_text("PyTorch_Lightning==1.6.5\ntimm\n")
    log = machine.raised("ModuleNotFoundError: No module named 'pytorch_lightning'")
    assert pins(explain(log).pip, None)["pytorch-lightning"] == "==1.6.5"


@pytest.mark.parametrize(
    ("later", "ceiling"),
    [
        ("from huggingface_hub import (\n    cached_download,\n)", "<0.26.0"),
        ("try:\n    from huggingface_hub import cached_download\nexcept ImportError:\n    pass", "<1.0.0"),
        ("print 'not Python 3'", "<1.0.0"),
    ],
)
def test_the_pin_has_what_the_file_imports_further_down(machine, later, ceiling):
    first, script = "from huggingface_hub import HfFolder", machine.project / "a.py"
    script.write_text(f"{first}\n{later}\n")
    log = f'  File "{script}", line 1, in <module>\n    {first}\n'
    log += "ImportError: cannot import name 'HfFolder' from 'huggingface_hub'"
    assert pins(explain(log).pip, None)["huggingface-hub"] == ceiling
