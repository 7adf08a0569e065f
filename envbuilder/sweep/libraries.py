"""Find, for each torch, the newest training libraries that pass their checks together."""

import datetime
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from envbuilder.certificate.levels import CHECK_SET
from envbuilder.certify import suite, targets
from envbuilder.install import preflight
from envbuilder.install.environment import install
from envbuilder.lock.file import format_lock
from envbuilder.lock.model import OpSettings
from envbuilder.lock.ops import load_ops
from envbuilder.lock.resolve import resolve
from envbuilder.lock.solve import Hints, Solver
from envbuilder.matrix import Extras, Hardware, Matrix, Request
from envbuilder.matrix.libraries import FailedSet, LibrarySet, library_names, write_library_set
from envbuilder.matrix.versions import minor
from envbuilder.sources.mirrors import find_sources
from envbuilder.support import cache
from envbuilder.support.errors import Refused
from envbuilder.support.progress import Reporter, listed
from envbuilder.support.stack import Stack
from envbuilder.sweep.cache_limit import CacheLimit
from envbuilder.workflow.mending import Mender, library_checks

_TRIES = 40
_MESSAGE_LENGTH = 300


def _without_ops(stack: Stack) -> OpSettings:
    """The libraries' checks use none."""
    return load_ops().settings(stack, (), native=False).model_copy(update={"names": ()})


def _search(matrix: Matrix, stack: Stack, scratch: Path, logs: Path, reporter: Reporter) -> LibrarySet | None:
    solver, prefix, work = (
        Solver(matrix, Hardware(), _without_ops, find_sources(), logs),
        scratch / "env",
        scratch / "work",
    )
    request = Request(id=stack.id, extras=Extras(wheels=tuple(library_names())))
    # With a date, the set that is recorded now plays no part.
    first = resolve(solver, request, reporter, Hints(as_of=datetime.date.today().isoformat()), explain=False)
    preflight.check_disk(first, scratch)
    install(first, format_lock(first), prefix, work, logs, reporter)
    only = ["packages", *library_checks()]
    ran = suite.certify(targets.environment(prefix, first), reporter=reporter, logs=logs, only=only)
    mender = Mender(solver, first, prefix=prefix, work=work, logs=logs, reporter=reporter, tries=_TRIES)
    found = first if all(check.status == "passed" for check in ran.checks) else mender.mend(ran.checks)
    if not found:
        return None
    names, versions = (
        library_names(),
        {one.name: one.version for one in found.python if one.group == "extras"},
    )
    failed = [
        FailedSet(
            versions={
                one.name: one.version for one in lock.python if one.name in names or one not in found.python
            },
            failures={check.name: check.message[:_MESSAGE_LENGTH] for check in checks},
        )
        for lock, checks in mender.history
        if checks
    ]
    return LibrarySet(
        row=stack.id,
        date=ran.date[:10],
        check_set=CHECK_SET,
        gpus=tuple(gpu.name for gpu in ran.host.gpus),
        libraries={name: versions[name] for name in names},
        companions={name: version for name, version in versions.items() if name not in names},
        failed=tuple(failed),
    )


def search(
    matrix: Matrix,
    stacks: Sequence[Stack],
    out: Path,
    record: Path | None,
    cache_limit: float,
    reporter: Reporter,
) -> dict[str, LibrarySet | None]:
    """On the first sound row with each minor version of torch. None where no set passed."""
    firsts: dict[str, Stack] = {}
    for stack in sorted(
        stacks, key=lambda one: bool(matrix.catalog.column("deepspeed", one.deepspeed, "instead"))
    ):
        firsts.setdefault(minor(stack.torch), stack)
    results: dict[str, LibrarySet | None] = {}
    limit, out = CacheLimit(cache_limit, reporter), out.expanduser().absolute()
    out.mkdir(parents=True, exist_ok=True)
    for stack in firsts.values():
        reporter.say(f"Stack  {stack.id}")
        with limit.row(), cache.in_use(), tempfile.TemporaryDirectory(dir=out) as scratch:
            try:
                found = _search(matrix, stack, Path(scratch), out / stack.id, reporter)
            except Refused as error:
                reporter.say(f"error: {error.message}")
                found = None
        results[stack.id] = found
        if found and record:
            write_library_set(record.expanduser(), stack.torch, found)
    return results


def table(results: Mapping[str, LibrarySet | None]) -> str:
    return "\n".join(
        listed(
            f"{row}  ", [" ".join(pair) for pair in found.libraries.items()] if found else ["no set passed"]
        )
        for row, found in results.items()
    )
