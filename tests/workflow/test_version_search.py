"""The search alone, in made-up worlds where the right answer is known."""

from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from envbuilder.workflow.version_search import Fault, VersionSearch


def among(texts):
    releases = [Version(text) for text in texts]
    return lambda _, limit: max((one for one in releases if not limit or one < limit), default=None)


def search(start, faults_of, *, newest=30, limit=12, solvable=lambda _: True):
    """Packages have the releases 1 to `newest`. Returns what was found, and each set that was tested."""
    tested = []

    def solve(wanted):
        found = start | {name: version.major for name, version in wanted.items()}
        return found if solvable(found) else None

    def test(found):
        tested.append(found)
        return faults_of(found)

    def versions(found):
        return {name: Version(str(number)) for name, number in found.items()}

    before = among(map(str, range(1, newest + 1)))
    return VersionSearch(start, versions, before, solve, test, limit).run(faults_of(start)), tested


def blames(name, *others):
    return Fault(name, (name, *others), (name,))


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 29), st.integers(1, 30))
def test_each_package_ends_at_its_newest_version_that_works(a, b):
    def faults(found):
        return [blames(name) for name, last in (("a", a), ("b", b)) if found[name] > last]

    found, tested = search({"a": 30, "b": 30, "bystander": 30}, faults, limit=20)
    assert found == {"a": a, "b": b, "bystander": 30}
    assert len({str(one) for one in tested}) == len(tested)


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(1, 11)), st.integers(1, 12))
def test_only_what_passed_is_given_and_the_limit_holds(working, limit):
    found, tested = search(
        {"a": 12}, lambda s: [] if s["a"] in working else [blames("a")], newest=12, limit=limit
    )
    assert len(tested) <= limit
    assert (found is not None) == any(one["a"] in working for one in tested)
    assert found is None or found["a"] in working
    assert found or not working or limit < 11


def test_a_fault_that_another_hid_is_mended_too():
    def faults(found):
        return [blames("a")] if found["a"] > 28 else [blames("b")] if found["b"] > 26 else []

    assert search({"a": 30, "b": 30}, faults)[0] == {"a": 28, "b": 26}


def test_the_wrong_suspect_goes_back_to_where_it_was():
    found, _ = search({"a": 30, "b": 30}, lambda s: [blames("a", "b")] if s["b"] > 29 else [])
    assert found == {"a": 30, "b": 29}


def test_a_package_that_is_too_old_moves_forward():
    found, tested = search({"a": 5}, lambda s: [Fault("check", ("a",))] if s["a"] < 20 else [])
    assert (found, len(tested)) == ({"a": 30}, 1)


def test_versions_that_do_not_solve_cost_no_try():
    found, tested = search({"a": 30}, lambda s: [blames("a")] * (s["a"] > 3), solvable=lambda s: s["a"] == 3)
    assert (found, tested) == ({"a": 3}, [{"a": 3}])


def test_a_broken_patch_release_is_tried_apart_from_its_series():
    before, tested = among(["1.0.0", "1.0.1", "1.1.0", "1.1.1", "1.1.2"]), []

    def test(found):
        tested.append(str(found["a"]))
        return [blames("a")]

    assert VersionSearch({"a": Version("1.1.2")}, dict, before, dict, test, 9).run([blames("a")]) is None
    assert tested == ["1.1.1", "1.0.1"]


def test_a_package_that_the_error_names_goes_far_back_before_a_guess_moves():
    fault = Fault("check", ("a", "b"), ("a",), guesses=("b",))
    found, tested = search({"a": 30, "b": 30}, lambda s: [fault] * (s["a"] > 10))
    assert found == {"a": 10, "b": 30}
    assert all(one["b"] == 30 for one in tested)
