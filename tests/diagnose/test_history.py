"""The generated histories, against what really installed releases offer."""

import json
import subprocess
import sys

import pytest
from packaging.version import Version

from envbuilder.diagnose import history

OFFERED = """
import importlib, json, sys
top = importlib.import_module(sys.argv[1])
def offered(name):
    try:
        return hasattr(top, name)
    except Exception:  # some explain a name that has gone with an error of another class
        return False
print(json.dumps(list(filter(offered, json.load(sys.stdin)))))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "pin", ["numpy==1.26.4", "networkx==2.8.8", "huggingface_hub==0.25.2", "transformers==4.52.4"]
)
def test_a_name_that_came_or_went_is_where_the_history_says(pin, tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, pin], check=True)
    library, version = pin.split("==")
    spans = history.matching(library, rf"{library}\.[A-Za-z]\w*")
    dated = {span.key.partition(".")[2]: span for span in spans if span.since or span.gone}
    names = [name for name in dated if not history.matching(library, rf"{library}\.{name}\.\w+")]
    ran = subprocess.run(
        [sys.executable, "-c", OFFERED, library],
        input=json.dumps(names), env={"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True, check=True,
    )  # fmt: skip
    at = history.index(library, Version(version))
    wrong = set(json.loads(ran.stdout)) ^ {name for name in names if at in dated[name].indices}
    assert len(names) > 50
    assert len(wrong) <= 0.1 * len(names), sorted(wrong)
