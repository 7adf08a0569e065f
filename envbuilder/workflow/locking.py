"""Decide which lock an order means: the given one, the folder's own, or a new one."""

import importlib
import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from envbuilder.host import hardware
from envbuilder.lock.file import LOCK_NAME, SIZE_LIMIT, format_lock, parse_lock
from envbuilder.lock.model import NATIVE, Lock, OpSettings
from envbuilder.lock.recipe import ALL, load_recipe
from envbuilder.matrix import Extras, Hardware, Stack, satisfies, serves
from envbuilder.support.errors import BadInput, Refused
from envbuilder.support.files import read_text
from envbuilder.support.progress import Reporter
from envbuilder.workflow.folder import Folder
from envbuilder.workflow.options import MakeOptions


@dataclass(frozen=True)
class Locked:
    lock: Lock
    text: str


@dataclass(frozen=True)
class LockPlan:
    """Everything that can be settled before a solve. `locked` is set when none is needed."""

    folder: Folder
    stack: Stack
    extras: Extras
    ops: OpSettings
    locked: Locked | None = None
    seen: bytes | None = None  # the folder's lock, as it was when this was chosen


def _read(path: Path) -> Locked:
    text = read_text(path, limit=SIZE_LIMIT)
    return Locked(parse_lock(text, path), text)


def _difference(order: MakeOptions, lock: Lock) -> str | None:
    """What the order asks for and the lock lacks. A flag that is left out asks for nothing."""
    request = order.request
    if not (order.names_versions or order.names_source):
        request = request.model_copy(update={"torch_source": None})
    if not satisfies(lock.stack, request):
        return f"it is for {lock.stack.id} on GPUs {', '.join(lock.stack.gpus)}"
    asked, held = request.extras.model_dump(), lock.extras.model_dump()
    if order.names_extras and any(set(asked[kind]) != set(held[kind]) for kind in asked):
        return f"its extras are {', '.join((*lock.extras.wheels, *lock.extras.conda)) or 'none'}"
    if order.ops and load_recipe().settings(lock.stack, order.ops, native=False).names != lock.ops.names:
        return f"its ops are {', '.join(lock.ops.names)}"
    return "its ops are portable, not native" if order.native and lock.ops.cpu != NATIVE else None


def _pytorch_reachable(reporter: Reporter) -> bool:
    from envbuilder.sources.mirrors import find_sources

    if not (reachable := find_sources().pytorch_reachable()):
        reporter.say("note: PyTorch's index cannot be connected to, so torch comes from PyPI")
    return reachable


def _select(order: MakeOptions, folder: Folder | None, host: Hardware, reporter: Reporter) -> LockPlan:
    request, recipe = order.request, load_recipe()

    def reachable() -> bool:
        """An answer that has its folder here already stands, so that a rerun does not depend on the network."""
        for answer in (True, False) if folder is None else ():
            row = order.matrix.select(request, host, pytorch_index_reachable=partial(bool, answer))
            if Path(row.id, LOCK_NAME).exists():
                return answer
        return _pytorch_reachable(reporter)

    stack = order.matrix.select(request, host, pytorch_index_reachable=reachable)
    if any(ALL in item.lower().split(",") for item in order.ops):
        for name, reason in recipe.unbuildable(stack).items():
            reporter.say(f"note: `all` does not include {name}: {reason}")
    ops = recipe.settings(stack, order.ops, native=order.native)
    return LockPlan(folder or Folder(Path(stack.id)), stack, request.extras, ops)


def _amended(order: MakeOptions, lock: Lock, host: Hardware) -> MakeOptions:
    """--update with no version flag keeps whatever of the old lock the order does not mention."""
    unserved = [gpu.capability for gpu in host.gpus if not serves(lock.stack.gpus, gpu.capability)]
    kept = {
        "id": lock.stack.id,
        "torch_source": None,
        "gpus": order.request.gpus or (*lock.stack.gpus, *unserved),
        "extras": order.request.extras if order.names_extras else lock.extras,
    }
    request = order.request.model_copy(update=kept)
    if order.names_source and order.request.torch_source != lock.stack.torch_source:
        versions = lock.stack.model_dump(include={"torch", "cuda", "python", "deepspeed", "bitsandbytes"})
        request = request.model_copy(
            update={**versions, "id": None, "torch_source": order.request.torch_source}
        )
    return MakeOptions(
        order.matrix, request, ops=order.ops or lock.ops.names, native=order.native or lock.ops.cpu == NATIVE
    )


def choose(order: MakeOptions, host: Hardware, reporter: Reporter) -> LockPlan:
    choice = _choose(order, host, reporter)
    return replace(choice, seen=choice.folder.lock_bytes())


def _choose(order: MakeOptions, host: Hardware, reporter: Reporter) -> LockPlan:
    if order.lock_file and order.update:
        raise BadInput("--lock installs a lock as it is, and --update solves a new one. Give one of them.")
    if order.lock_file:
        path, locked = order.lock_file, _read(order.lock_file)
        folder = Folder(order.out or Path(locked.lock.stack.id))
        folder.read_lock()  # refuses someone else's
        hint = "Leave out the flags that differ."
    else:
        fresh = None if order.out else _select(order, None, host, reporter)
        folder = fresh.folder if fresh else Folder(order.out or Path())
        existing = folder.read_lock()
        if existing and order.update and not order.names_versions:
            return _select(_amended(order, existing, host), folder, host, reporter)
        if not existing or order.update:
            return fresh or _select(order, folder, host, reporter)
        path, locked = folder.lock_file, _read(folder.lock_file)
        hint = "Add --update to solve it again, or choose another --out."
    if difference := _difference(order, locked.lock):
        raise BadInput(f"{path} does not answer this request: {difference}.", hint=hint)
    return LockPlan(folder, locked.lock.stack, locked.lock.extras, locked.lock.ops, locked)


def refuse_unfit(order: MakeOptions, stack: Stack, host: Hardware) -> None:
    """A lock is held to the same rules as a request. With --gpu, it is meant for another machine."""
    elsewhere = bool(order.request.gpus)
    driver = order.request.driver or (None if elsewhere else host.driver)
    machine = Hardware(gpus=() if elsewhere else host.gpus, driver=driver)
    if problems := order.matrix.problems(stack, machine):
        reasons = "".join(f"\n  - {problem.message} [{problem.rule}]" for problem in problems)
        raise Refused(
            f"The lock's stack, {stack.id}, cannot work here:{reasons}",
            hint="Solve again with --update, or name the GPU that it is meant for with --gpu.",
        )


def obtain(order: MakeOptions, choice: LockPlan, reporter: Reporter) -> Locked:
    """Call this while holding the folder."""
    if choice.folder.lock_bytes() != choice.seen:  # another make wrote it while this one waited
        choice = replace(choose(order, hardware(), reporter), folder=choice.folder)
    if choice.locked:
        return choice.locked
    from envbuilder.lock.pins import Pins, read_pins
    from envbuilder.lock.solve import solve
    from envbuilder.sources.mirrors import find_sources

    sources = find_sources()
    # A second's worth of imports, done while the solvers run.
    loader = threading.Thread(target=importlib.import_module, args=("conda_lock.lockfile.v1.models",))
    loader.start()
    try:
        lock = solve(
            choice.stack,
            order.matrix.specs(choice.stack),
            choice.extras,
            choice.ops,
            pins=read_pins(choice.stack.id) if order.use_pins else Pins({}),
            sources=sources,
            reporter=reporter,
            logs=choice.folder.logs,
        )
    finally:
        loader.join()
    text = format_lock(lock)
    return Locked(parse_lock(text), text)  # what is installed now is what the file will give later
