import shlex
from pathlib import Path

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from envbuilder.matrix import Gpu, Hardware, Matrix, Request, satisfies, serves
from envbuilder.matrix.catalog import facts_of
from envbuilder.matrix.request import FIELDS, overlap
from envbuilder.project.reading import read_project
from envbuilder.support.errors import EnvbuilderError

MATRIX = Matrix(Path(__file__).parents[2] / "matrices")
KNOWN = MATRIX.catalog.known
CAPABILITIES = st.sampled_from(["5.2", "6.1", "7.0", "7.5", "8.0", "8.9", "9.0", "10.0", "10.3", "12.0"])
DRIVERS = st.sampled_from(["470.82.01", "525.60.13", "550.54.15", "570.124.06", "580.95.05", "610.43.02"])
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def spec(field):
    versions = st.sampled_from(KNOWN[field])
    return versions | versions.map(">={}".format) | versions.map(lambda v: ".".join(v.split(".")[:2]))


@st.composite
def requests(draw):
    choices = {
        **{field: spec(field) for field in FIELDS},
        "torch_source": st.sampled_from(["pypi", "pytorch"]),
        "gpus": st.lists(CAPABILITIES, min_size=1, max_size=2),
        "driver": DRIVERS,
    }
    named = draw(st.lists(st.sampled_from(sorted(choices)), max_size=4, unique=True))
    return Request(**{name: draw(choices[name]) for name in named})


HOSTS = st.just(Hardware()) | st.builds(
    Hardware, gpus=st.tuples(st.builds(Gpu, name=st.just("GPU"), capability=CAPABILITIES)), driver=DRIVERS
)


def where_it_runs(request, host):
    if request.gpus:
        return Hardware(gpus=[Gpu(name="GPU", capability=gpu) for gpu in request.gpus], driver=request.driver)
    return Hardware(gpus=host.gpus, driver=request.driver or host.driver)


@settings(seeded, max_examples=200)
@given(requests(), HOSTS)
def test_whatever_is_selected_or_offered_passes_every_rule(request, host):
    verdict = MATRIX.check(request, host)
    assert verdict.ok == (not verdict.problems)
    for stack in filter(None, (verdict.stack if verdict.ok else verdict.nearest, verdict.fallback)):
        assert MATRIX.problems(stack, where_it_runs(request, host)) == ()
        assert all(serves(stack.gpus, gpu.capability) for gpu in where_it_runs(request, host).gpus)
        assert satisfies(stack, request) == verdict.ok
        assert MATRIX.stack(stack.id).model_dump(exclude={"gpus"}) == stack.model_dump(exclude={"gpus"})
    if verdict.command:
        words = shlex.split(verdict.command)
        flags = dict(zip(words[2::2], words[3::2], strict=True))
        gpus = [flags["--gpu"]] if "--gpu" in flags else []
        pasted = Request(id=flags["--id"], gpus=gpus, driver=flags.get("--driver"))
        assert MATRIX.select(pasted, host) == (verdict.nearest or verdict.stack)


@settings(seeded, max_examples=100)
@given(st.sampled_from(MATRIX.rows()), st.sets(st.sampled_from([*FIELDS, "torch_source"])))
def test_any_part_of_a_row_resolves(row, fields):
    assert MATRIX.check(Request(**{field: getattr(row, field) for field in fields}), Hardware()).ok


def test_every_row_passes_every_rule_and_is_what_its_id_selects():
    for row in MATRIX.rows():
        assert not MATRIX.rules.problems(facts_of(row))
        assert MATRIX.select(Request(id=row.id), Hardware()) == row


BOUNDS = st.builds(
    "{}{}.{}".format, st.sampled_from(["==", ">=", ">", "<", "<=", "!=", "~="]), *[st.integers(1, 3)] * 2
)


@settings(seeded, max_examples=100)
@given(BOUNDS, BOUNDS, BOUNDS)
def test_overlap_agrees_with_a_search(first, second, third):
    every = [f"{major}.{minor}.{patch}" for major in range(5) for minor in range(5) for patch in range(2)]
    assert overlap(f"{first},{second}", third) == any(SpecifierSet(f"{first},{second},{third}").filter(every))


PIECES = [
    *"@;#[]=<,'\"\\ /+*.0",
    "torch",
    "2.4",
    "cu124",
    "git+https://",
    "-e ",
    "-i ",
    ".whl",
    "python_version",
    "==",
    "~=",
]


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join), st.sampled_from(FIELDS))
@example("torch===what", "torch")
@example("file://[/x.whl", "cuda")
@example("torchvision===what", "python")
def test_odd_text_gets_an_answer_or_one_of_our_errors(text, field):
    for make_request in (
        lambda: Request(**{field: text}),
        lambda: read_project([text]).apply(Request(), MATRIX.catalog),
    ):
        try:
            said = MATRIX.check(make_request(), Hardware()).advice()
        except EnvbuilderError as error:
            said = error.message
        assert said
