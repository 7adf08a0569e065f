"""Decide which lock the options mean: the given one, the folder's own, or a new one."""

import importlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from envbuilder.host import hardware
from envbuilder.lock.file import LOCK_NAME, SIZE_LIMIT, format_lock, parse_lock
from envbuilder.lock.model import NATIVE, Lock, OpSettings
from envbuilder.lock.ops import ALL, as_asked, load_ops
from envbuilder.matrix import Extras, Hardware, Request, Stack, satisfies, serves, summary
from envbuilder.matrix.stack import Specs
from envbuilder.support.errors import BadInput, Refused
from envbuilder.support.files import read_text
from envbuilder.support.progress import Reporter
from envbuilder.workflow.folder import Folder
from envbuilder.workflow.options import MakeOptions


@dataclass(frozen=True)
class Locked:
    lock: Lock
    text: str
    fresh: bool = False  # it was solved just now
    previous: Lock | None = None  # the lock whose versions that solve kept
    files: tuple[Path, ...] = ()  # the project's files that were read for it


@dataclass(frozen=True)
class LockPlan:
    """Everything that can be settled before a solve. `locked` is set when none is needed."""

    options: MakeOptions
    host: Hardware
    folder: Folder
    stack: Stack
    extras: Extras
    ops: OpSettings
    locked: Locked | None = None
    seen: bytes | None = None  # the folder's lock, as it was when this was planned

    @property
    def specs(self) -> Specs:
        return self.options.flags.matrix().specs(self.stack)


def plan_lock(options: MakeOptions, reporter: Reporter) -> LockPlan:
    plan = _plan(options, hardware(), reporter)
    matrix, stack = options.flags.matrix(), plan.stack
    reporter.say(f"Stack  {stack.id} (in the matrix: {matrix.level_of(stack)})")
    reporter.say(f"       {summary(stack)}, gcc {stack.gcc}, numpy {stack.numpy}")
    source = "PyPI" if stack.torch_source == "pypi" else "PyTorch's index"
    reporter.say(f"       torch from {source}; ops for GPUs {', '.join(stack.gpus)} and {plan.ops.cpu}")
    for warning in matrix.warnings(stack, Hardware() if options.flags.request().gpus else plan.host):
        reporter.say(f"note: {warning.message}")
    return replace(plan, seen=plan.folder.lock_bytes())


def _plan(options: MakeOptions, host: Hardware, reporter: Reporter) -> LockPlan:
    def select(folder: Folder | None, request: Request, ops: Sequence[str], native: bool) -> LockPlan:
        stack = _select(options, request, host, reporter, by_folder=folder is None)
        known = load_ops()
        if any(ALL in item.lower().split(",") for item in ops):
            for name, reason in known.unbuildable(stack).items():
                reporter.say(f"note: `all` does not include {name}: {reason}")
        settings = known.settings(stack, ops, native=native)
        return LockPlan(options, host, folder or Folder(Path(stack.id)), stack, request.extras, settings)

    asked = (options.flags.request(), options.ops, options.native)
    if options.lock_file:
        path, locked = options.lock_file, _read(options.lock_file)
        folder = Folder(options.out or Path(locked.lock.stack.id))
        folder.read_lock()  # refuses someone else's
        hint = "Leave out the flags that differ."
    else:
        fresh = None if options.out else select(None, *asked)
        folder = fresh.folder if fresh else Folder(options.out or Path())
        old = folder.read_lock()
        if old and options.update and not options.names_versions:
            native = options.native or old.ops.cpu == NATIVE
            return select(folder, _amended(options, old, host), options.ops or as_asked(old.ops), native)
        if not old or options.update:
            return fresh or select(folder, *asked)
        path, locked = folder.lock_file, _read(folder.lock_file)
        hint = "Add --update to solve it again, or choose another --out."
    if mismatch := _mismatch(options, locked.lock):
        raise BadInput(f"{path} does not match this request: {mismatch}.", hint=hint)
    return LockPlan(options, host, folder, locked.lock.stack, locked.lock.extras, locked.lock.ops, locked)


def _read(path: Path) -> Locked:
    text = read_text(path, limit=SIZE_LIMIT)
    return Locked(parse_lock(text, path), text)


def _mismatch(options: MakeOptions, lock: Lock) -> str | None:
    """What the options ask for and the lock lacks. A flag that is left out asks for nothing."""
    request = options.flags.request() if options.names_versions else options.flags.explicit_request()
    if not satisfies(lock.stack, request):
        return f"it is for {lock.stack.id} on GPUs {', '.join(lock.stack.gpus)}"
    asked, held = request.extras.model_dump(), lock.extras.model_dump()
    if options.names_extras and any(set(asked[kind]) != set(held[kind]) for kind in asked):
        return f"its extras are {', '.join((*lock.extras.wheels, *lock.extras.conda)) or 'none'}"
    if options.ops and as_asked(load_ops().settings(lock.stack, options.ops, native=False)) != as_asked(
        lock.ops
    ):
        return f"its ops are {', '.join(as_asked(lock.ops))}"
    return "its ops are portable, not native" if options.native and lock.ops.cpu != NATIVE else None


def _select(
    options: MakeOptions, request: Request, host: Hardware, reporter: Reporter, *, by_folder: bool
) -> Stack:
    matrix = options.flags.matrix()

    def reachable() -> bool:
        """A row that has its folder here already is kept, so that a rerun does not depend on the network."""
        for assumed in (True, False) if by_folder else ():
            row = matrix.select(request, host, pytorch_index_reachable=partial(bool, assumed))
            if Path(row.id, LOCK_NAME).exists():
                return assumed
        from envbuilder.sources.mirrors import find_sources

        if not (found := find_sources().pytorch_reachable()):
            reporter.say("note: PyTorch's index cannot be connected to, so torch comes from PyPI")
        return found

    return matrix.select(request, host, pytorch_index_reachable=reachable)


def _amended(options: MakeOptions, lock: Lock, host: Hardware) -> Request:
    """--update with no version flag keeps whatever of the old lock the options do not mention."""
    request = options.flags.explicit_request()
    unserved = [gpu.capability for gpu in host.gpus if not serves(lock.stack.gpus, gpu.capability)]
    kept: dict[str, object] = {"id": lock.stack.id, "torch_source": None}
    if request.torch_source not in (None, lock.stack.torch_source):
        kept = lock.stack.model_dump(include={"torch", "cuda", "python", "deepspeed", "bitsandbytes"})
    kept["gpus"] = request.gpus or (*lock.stack.gpus, *unserved)
    kept["extras"] = request.extras if options.names_extras else lock.extras
    return request.model_copy(update=kept)


def refuse_unfit(plan: LockPlan) -> None:
    """A lock is held to the same rules as a request. With --gpu, it is meant for another machine."""
    request = plan.options.flags.request()
    host = Hardware() if request.gpus else plan.host
    machine = Hardware(gpus=host.gpus, driver=request.driver or host.driver)
    if plan.locked and (problems := plan.options.flags.matrix().problems(plan.stack, machine)):
        reasons = "".join(f"\n  - {problem.message} [{problem.rule}]" for problem in problems)
        raise Refused(
            f"The lock's stack, {plan.stack.id}, cannot work here:{reasons}",
            hint="Solve again with --update, or name the GPU that it is meant for with --gpu.",
        )


def obtain(plan: LockPlan, reporter: Reporter) -> Locked:
    """Call this while holding the folder."""
    if plan.folder.lock_bytes() != plan.seen:  # another make wrote it while this one waited
        plan = replace(_plan(plan.options, plan.host, reporter), folder=plan.folder)
    if plan.locked:
        return plan.locked
    from envbuilder.lock.pins import Pins, read_pins
    from envbuilder.lock.solve import solve
    from envbuilder.sources.mirrors import find_sources

    sources = find_sources()
    # A second's worth of imports, done while the solvers run.
    loader = threading.Thread(target=importlib.import_module, args=("conda_lock.lockfile.v1.models",))
    loader.start()
    try:
        lock = solve(
            plan.stack,
            plan.specs,
            plan.extras,
            plan.ops,
            pins=read_pins(plan.stack.id) if plan.options.use_pins else Pins({}),
            sources=sources,
            reporter=reporter,
            logs=plan.folder.run_logs,
        )
    finally:
        loader.join()
    text = format_lock(lock)
    return Locked(parse_lock(text), text, fresh=True)  # what is installed is what the file will give later
