"""`make` mends clashes between packages that exist only here, so no shipped data can know of them."""

import pytest

from envbuilder.lock.file import read_lock
from tests.support import packages

# gearbox drops `shift` in 4.0, and declares nothing. Every trainkit but the first needs it.
TRAINKIT = "def train():\n    from gearbox import shift\n    return shift()\n"
SCRIPT = "import trainkit\ntrainkit.train()\n"


@pytest.fixture
def stack(tiny):
    for major in range(1, 8):
        files = {"gearbox/__init__.py": "def shift(): pass\n" if major < 4 else ""}
        tiny.server.add(packages.wheel("gearbox", f"{major}.0", files=files))
    tiny.server.add(packages.wheel("trainkit", "2.0", ["gearbox"], files={"trainkit/__init__.py": TRAINKIT}))
    (tiny.root / "train.py").write_text(SCRIPT)
    return tiny


def make(stack, *wanted, code=0, more=()):
    extras = [word for one in wanted for word in ("--with", one)]
    done = stack.run(
        "make", "--torch", "2.4", *extras, "--check", "train.py", "--out", "out", *more, code=code
    )
    lock = read_lock(stack.root / "out/conda-lock.yml")
    return done.stderr, lock, {package.name: package.version for package in lock.python}


def test_a_clash_is_mended_and_the_lock_reproduces(stack):
    said, lock, versions = make(stack, "trainkit==2.0")
    assert (versions["trainkit"], versions["gearbox"]) == ("2.0", "3.0")
    assert "Try 1 of 12: gearbox 7.0 -> 6.0: script:train.py failed" in said
    assert [(one.name, one.was, one.now, one.check) for one in lock.mended] == [
        ("gearbox", "7.0", "3.0", "script:train.py")
    ]
    assert lock.extras.wheels == ("trainkit==2.0",)
    stack.run("run", "out", "--", "python", "train.py")
    again = stack.run("make", "--lock", "out/conda-lock.yml", "--check", "train.py", "--out", "copy")
    assert "Try" not in again.stderr
    assert read_lock(stack.root / "copy/conda-lock.yml") == lock


def test_pins_stay_and_are_named(stack):
    said, _, versions = make(stack, "trainkit==2.0", "gearbox==6.0", code=1)
    assert versions["gearbox"] == "6.0"
    assert "Try 1" not in said
    assert "trainkit==2.0, gearbox==6.0" in said


def test_a_range_is_kept_and_a_failed_search_leaves_the_first_versions(stack):
    said, lock, versions = make(stack, "trainkit==2.0", "gearbox>=6", code=1)
    assert "Try 1 of 12: gearbox 7.0 -> 6.0" in said
    assert "Try 2" not in said
    assert (versions["gearbox"], lock.mended) == ("7.0", ())
    assert list((stack.root / "out").glob("env/lib/*/site-packages/gearbox-7.0.dist-info"))


def test_an_existing_lock_is_left_alone_until_it_is_updated(stack):
    stack.run("lock", "--torch", "2.4", "--with", "trainkit", "--out", "out")
    before = (stack.root / "out/conda-lock.yml").read_bytes()
    said, *_ = make(stack, "trainkit", code=1)
    assert "Try 1" not in said
    assert "--update" in said
    assert (stack.root / "out/conda-lock.yml").read_bytes() == before
    assert make(stack, "trainkit", more=["--update"])[2]["gearbox"] == "3.0"


def test_a_mistake_in_the_script_starts_no_search(stack):
    (stack.root / "train.py").write_text("import trainkit\nprint(tariner)\n")
    assert "Try 1" not in make(stack, "trainkit", code=1)[0]
