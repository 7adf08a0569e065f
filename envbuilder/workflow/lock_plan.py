"""Whether a folder's lock is the one that the options mean, and if not, what is to be solved."""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from envbuilder.inside.layout import LOCK_NAME
from envbuilder.lock.file import SIZE_LIMIT, format_lock, parse_lock
from envbuilder.lock.model import NATIVE, Lock, OpSettings
from envbuilder.lock.ops import ALL, as_asked, load_ops
from envbuilder.matrix import Extras, Hardware, Matrix, Request, Stack, satisfies, serves, summary
from envbuilder.matrix.stack import Specs
from envbuilder.matrix.verdict import Incompatible
from envbuilder.project.model import STACK
from envbuilder.support import cache
from envbuilder.support.errors import BadInput, Refused
from envbuilder.support.files import read_text
from envbuilder.support.progress import Reporter, listed, typed
from envbuilder.workflow import inputs
from envbuilder.workflow.folder import Folder
from envbuilder.workflow.options import MakeOptions
from envbuilder.workflow.wanted import Wanted, names, want

if TYPE_CHECKING:
    from envbuilder.lock.solve import Solver


@dataclass(frozen=True)
class Locked:
    lock: Lock
    text: str
    fresh: bool = False  # it was solved just now
    previous: Lock | None = None  # the lock whose versions that solve kept
    files: tuple[Path, ...] = ()  # the project's files that were read for it


def as_file(lock: Lock, folder: Folder) -> Locked:
    """What is installed now is what the file will give later."""
    text = format_lock(lock, folder.root)
    return Locked(parse_lock(text, folder.lock_file), text)


@dataclass(frozen=True)
class LockPlan:
    """Everything that can be settled before a solve. `locked` is set when none is needed."""

    options: MakeOptions
    host: Hardware
    folder: Folder
    wanted: Wanted
    stack: Stack  # the first choice, which a solve may give up
    ops: OpSettings
    old: Lock | None = None
    locked: Locked | None = None
    requests: Sequence[Request] = ()  # to solve, each if the one before it cannot be
    upgrade: Sequence[str] = ()
    seen: bytes | None = None  # the folder's lock, as it was when this was planned

    @property
    def matrix(self) -> Matrix:
        return self.options.flags.matrix()

    @property
    def specs(self) -> Specs:
        return self.matrix.specs(self.stack)


def announce(plan: LockPlan, stack: Stack, reporter: Reporter) -> None:
    reporter.say(f"Stack  {stack.id} (in the matrix: {plan.matrix.level_of(stack)})")
    reporter.say(listed("       ", [*summary(stack).split(", "), f"gcc {stack.gcc}", f"numpy {stack.numpy}"]))
    source = "PyPI" if stack.torch_source == "pypi" else "PyTorch's index"
    reporter.say(f"       torch from {source}; ops for GPUs {', '.join(stack.gpus)} and {plan.ops.cpu}")
    for warning in plan.matrix.warnings(stack, Hardware() if plan.wanted.request.gpus else plan.host):
        reporter.say(f"note: {warning.message}")
    if left_out := plan.wanted.asked.without:
        reporter.say(f"note: left out by --without, until --with names it: {', '.join(left_out)}")


def read_locked(path: Path) -> Locked:
    text = read_text(path, limit=SIZE_LIMIT)
    return Locked(parse_lock(text, path), text)


def _starting_lock(options: MakeOptions, folder: Folder) -> Path | None:
    """A project that is made in another folder starts from its own lock, and with --locked keeps to it."""
    own = folder.lock_file if folder.read_lock() else None  # refuses someone else's
    path = options.flags.project and options.flags.project / LOCK_NAME
    projects = path if path and path.exists() else None
    return options.lock_file or (projects or own if options.locked else own or projects)


def plan_for(options: MakeOptions, folder: Folder, host: Hardware, reporter: Reporter) -> LockPlan:
    seen, path = folder.lock_bytes(), _starting_lock(options, folder)
    found = read_locked(path) if path else None
    old = found.lock if found else None
    wanted = want(options.flags, old, folder.root)
    upgrade = names(options.upgrade)
    if old and (unknown := set(upgrade) - {package.name for package in old.packages}):
        raise BadInput(f"{path} has no package named {min(unknown)[:80]}.", hint="Add one with --with.")
    if path and found and old and not options.update:
        changed = inputs.changed_files(old)
        if not _must_change(options, wanted, old, path, list(changed.values())) and not upgrade:
            locked = (
                as_file(old, folder) if old.asked.project and path.resolve() != folder.lock_file else found
            )
            return LockPlan(options, host, folder, wanted, old.stack, old.ops, old, locked, seen=seen)
        upgrade += changed
    elif options.locked:
        raise Refused(
            f"--locked was given, and {typed(folder.lock_file)} does not exist.", hint=_WITHOUT_LOCKED
        )
    # --update with a version flag starts an --out folder's stack afresh.
    kept = None if options.update and wanted.names_versions and not options.flags.project else old
    requests = _requests(options, wanted, kept, upgrade, host)
    requests = [one for one in requests[:-1] if options.flags.matrix().works(one, host)] + requests[-1:]
    stack = select_row(options, requests[0], host, reporter, by_folder=False)
    if any(ALL in item.lower().split(",") for item in options.ops):
        for name, reason in load_ops().unbuildable(stack).items():
            reporter.say(f"note: `all` does not include {name}: {reason}")
    if kept:
        options = replace(
            options, ops=options.ops or as_asked(kept.ops), native=options.native or kept.ops.cpu == NATIVE
        )
    ops = load_ops().settings(stack, options.ops, native=options.native)
    return LockPlan(options, host, folder, wanted, stack, ops, old, None, requests, upgrade, seen)


_WITHOUT_LOCKED = "Run it without --locked, and commit the lock."


def _must_change(
    options: MakeOptions, wanted: Wanted, lock: Lock, path: Path, changed: Sequence[Path]
) -> bool:
    """Refuses a change that the options do not allow. A flag that is left out asks for nothing."""
    stack, extras = _stack_differs(options, wanted, lock), extras_differ(lock.extras, wanted.extras)
    if not (reason := stack or extras or next((f"{typed(file)} has changed" for file in changed), None)):
        return False
    flags, shown = options.flags, typed(path.absolute())
    if options.locked:
        raise Refused(f"--locked was given, and {shown} is out of date: {reason}.", hint=_WITHOUT_LOCKED)
    other_files = flags.from_python or flags.matrix_file or wanted.asked.files != lock.asked.files
    if options.lock_file:
        hint = (
            "Leave out the flags that differ."
            if stack or extras
            else "Put the locked file back, or lock again."
        )
    elif not flags.project and (stack or (extras and other_files)):
        hint = "Add --update to solve it again, or choose another --out."
    else:
        return True
    raise BadInput(f"{shown} does not match this request: {reason}.", hint=hint)


def _stack_differs(options: MakeOptions, wanted: Wanted, lock: Lock) -> str | None:
    by_variable = wanted.names_versions and not options.flags.project
    if not satisfies(lock.stack, wanted.request if by_variable else wanted.explicit_request):
        return f"it is for {lock.stack.id} on GPUs {', '.join(lock.stack.gpus)}"
    ops = as_asked(lock.ops)
    if options.ops and as_asked(load_ops().settings(lock.stack, options.ops, native=False)) != ops:
        return f"its ops are {', '.join(ops)}"
    return "its ops are portable, not native" if options.native and lock.ops.cpu != NATIVE else None


def extras_differ(held: Extras, asked: Extras) -> str | None:
    def items(extras: Extras) -> set[tuple[str, str]]:
        lists = {**dict(extras), "as_of": [f"the date {extras.as_of}"] * bool(extras.as_of)}
        lists["editables"] = [f"{local.name} in {local.path}" for local in extras.editables]
        return {(kind, text) for kind, texts in lists.items() for text in texts}

    sides = {"it lacks": items(asked) - items(held), "it also has": items(held) - items(asked)}
    said = [
        f"{verb} {', '.join(sorted(text for _, text in some)[:5])}" for verb, some in sides.items() if some
    ]
    return ", and ".join(said) or None


def _unserved(stack: Stack, host: Hardware) -> list[str]:
    return sorted({gpu.capability for gpu in host.gpus if not serves(stack.gpus, gpu.capability)})


def _requests(
    options: MakeOptions, wanted: Wanted, old: Lock | None, upgrade: Sequence[str], host: Hardware
) -> list[Request]:
    """The old lock's row, where it may stay, and then any row, where it may go."""
    if not old:
        return [wanted.request]
    matrix, request, project = options.flags.matrix(), wanted.explicit_request, options.flags.project
    unserved = _unserved(old.stack, host)
    gpus = request.gpus if request.gpus and options.update else (*old.stack.gpus, *(request.gpus or unserved))
    row: dict[str, object] = {"id": old.stack.id, "torch_source": None}
    if not project and request.torch_source not in (None, old.stack.torch_source):
        row = old.stack.model_dump(include={"torch", "cuda", "python", "deepspeed", "bitsandbytes"})
    same = request.model_copy(update={**row, "gpus": gpus})
    moves = any(name in STACK or name == "python" for name in upgrade)
    if not project and not moves:
        return [same]
    own_targets = matrix.catalog.is_id(old.stack.id) and matrix.stack(old.stack.id).gpus != old.stack.gpus
    free = _with_remembered_versions(wanted).model_copy(
        update={"gpus": request.gpus or (gpus if own_targets else ())}
    )
    stays = not (moves or options.update) and satisfies(old.stack, request.model_copy(update={"gpus": ()}))
    return [same, free] if stays and matrix.check(same, host).ok else [free]


def _with_remembered_versions(wanted: Wanted) -> Request:
    """They give way to whatever the project has come to say."""
    flags = wanted.flags
    versions = {name: text for name, text in wanted.asked.versions if name not in flags.settings}
    try:
        request = replace(flags, **versions).request()  # type: ignore[arg-type]
        flags.matrix().select(request, Hardware())
    except Refused:
        return wanted.request
    return request.model_copy(update={"extras": wanted.extras})


def select_row(
    options: MakeOptions, request: Request, host: Hardware, reporter: Reporter, *, by_folder: bool
) -> Stack:
    matrix = options.flags.matrix()

    def reachable(stack: Stack) -> bool:
        """A row that has its folder here already is kept, so that a rerun does not depend on the network."""
        for assumed in (True, False) if by_folder else ():
            row = matrix.select(request, host, pytorch_index_reachable=lambda _: assumed)  # noqa: B023
            if Path(row.id, LOCK_NAME).exists():
                return assumed
        return pytorch_reachable(reporter, stack)

    try:
        return matrix.select(request, host, pytorch_index_reachable=reachable)
    except Incompatible as error:
        if not error.verdict.overrides:
            raise
        from envbuilder.lock.resolve import explained

        logs = Path(tempfile.mkdtemp(prefix="lock-", dir=cache.part("logs")))
        raise explained(error, solver_for(options, host, logs, reporter), request, reporter) from None


def solver_for(options: MakeOptions, host: Hardware, logs: Path, reporter: Reporter) -> "Solver":
    from envbuilder.lock.solve import Solver
    from envbuilder.sources.mirrors import find_sources

    ops = functools.partial(load_ops().settings, asked=options.ops, native=options.native)
    reachable = functools.partial(pytorch_reachable, reporter)
    return Solver(options.flags.matrix(), host, ops, find_sources(), logs, options.use_pins, reachable)


@functools.cache
def pytorch_reachable(reporter: Reporter, stack: Stack) -> bool:
    from envbuilder.sources import torch_index
    from envbuilder.sources.mirrors import find_sources

    if not (found := torch_index.reachable(find_sources(), stack.torch_cuda)):
        reporter.say("note: PyTorch's index or its files cannot be reached, so torch comes from PyPI")
    return found


def refuse_unfit(plan: LockPlan) -> None:
    """A lock is held to the same rules as a request. With --gpu, it is meant for another machine."""
    request = plan.wanted.request
    host = Hardware() if request.gpus else plan.host
    machine = Hardware(gpus=host.gpus, driver=request.driver or host.driver)
    if plan.locked and (problems := plan.matrix.problems(plan.stack, machine)):
        reasons = "".join(f"\n  - {problem.message} [{problem.rule}]" for problem in problems)
        hint = "Solve again with --update, or name the GPU that it is meant for with --gpu."
        if plan.options.flags.project and (unserved := _unserved(plan.stack, host)):
            hint = f"Add this machine's GPU to the lock with --gpu {','.join(unserved)}, and commit it."
        raise Refused(f"The lock's stack, {plan.stack.id}, cannot work here:{reasons}", hint=hint)


def replanned(plan: LockPlan, reporter: Reporter) -> LockPlan:
    """Call this once the folder is held: another make may have written its lock while this one waited."""
    return (
        plan
        if plan.folder.lock_bytes() == plan.seen
        else plan_for(plan.options, plan.folder, plan.host, reporter)
    )
