"""`lock` and `make`, step by step."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from envbuilder import host
from envbuilder.certificate.model import Certificate, is_current, read_certificate
from envbuilder.certify import plan, store
from envbuilder.image.render import base_of, rendered, rendered_names
from envbuilder.inside.build.hook import MODULE
from envbuilder.install import drift, preflight
from envbuilder.lock.model import Lock
from envbuilder.matrix import Hardware, summary
from envbuilder.support import cache
from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter
from envbuilder.support.templates import render
from envbuilder.workflow.folder import Folder
from envbuilder.workflow.locking import Locked, LockPlan, choose, obtain, refuse_unfit
from envbuilder.workflow.options import MakeOptions

ACTIVATE = "activate"


@dataclass(frozen=True)
class Made:
    folder: Folder
    lock: Lock
    certificate: Certificate | None = None  # None when no check was asked for
    in_service: bool = True  # False when it failed its checks and the previous environment stays
    unchanged: bool = False
    image: str | None = None  # its local tag, when an image was made in place of an environment


def announce(order: MakeOptions, choice: LockPlan, hardware: Hardware, reporter: Reporter) -> None:
    stack = choice.stack
    reporter.say(f"Stack  {stack.id} (in the matrix: {order.matrix.level_of(stack)})")
    reporter.say(f"       {summary(stack)}, gcc {stack.gcc}, numpy {stack.numpy}")
    source = "PyPI" if stack.torch_source == "pypi" else "PyTorch's index"
    reporter.say(f"       torch from {source}; ops for GPUs {', '.join(stack.gpus)} and {choice.ops.cpu}")
    for warning in order.matrix.warnings(stack, Hardware() if order.request.gpus else hardware):
        reporter.say(f"note: {warning.message}")


def publish_lock(folder: Folder, locked: Locked) -> None:
    folder.write_lock(locked.lock, locked.text)
    folder.write(rendered(locked.lock, base_of(folder.path)))


def lock(order: MakeOptions, reporter: Reporter) -> Made:
    hardware = host.hardware()
    choice = choose(order, hardware, reporter)
    announce(order, choice, hardware, reporter)
    folder = choice.folder
    folder.refuse_foreign(rendered_names(), environment=False)
    with folder.held(reporter), cache.in_use():
        locked = obtain(order, choice, reporter)
        publish_lock(folder, locked)
    return Made(folder, locked.lock, unchanged=choice.locked is not None)


def make(
    order: MakeOptions, reporter: Reporter, *, checks: bool = True, scripts: Sequence[Path] = ()
) -> Made:
    hardware = host.hardware()
    choice = choose(order, hardware, reporter)
    announce(order, choice, hardware, reporter)
    folder = choice.folder
    if choice.locked:
        refuse_unfit(order, choice.stack, hardware)
    plan.check_scripts(scripts)
    preflight.check_machine(order.matrix.specs(choice.stack).glibc)
    preflight.check_prefix(folder.next_prefix)
    folder.refuse_foreign([ACTIVATE, *rendered_names()], environment=True)
    with folder.held(reporter), cache.in_use():
        locked = obtain(order, choice, reporter)
        previous = folder.prefix
        found = drift.inspect(previous, locked.lock) if previous else None
        if previous and found and not found.problems:
            _publish(folder, locked, previous)
            if not checks or (standing := standing_certificate(folder, locked.lock, hardware, scripts)):
                return Made(folder, locked.lock, standing if checks else None, unchanged=True)
            folder.withdraw_certificate()
            certificate = _check(folder, previous, locked.lock, scripts, reporter)
            store.save(folder.path, certificate)
            return Made(folder, locked.lock, certificate)
        if found:
            reporter.say("The environment will be made again:\n  " + "\n  ".join(found.problems[:10]))
            if found.drifted:
                folder.withdraw_certificate()
        else:
            folder.withdraw_certificate()
            publish_lock(folder, locked)  # so that a rerun after a failure solves nothing
        return _make_anew(folder, locked, reporter, checks=checks, scripts=scripts)


def _make_anew(
    folder: Folder,
    locked: Locked,
    reporter: Reporter,
    *,
    checks: bool,
    scripts: Sequence[Path],
) -> Made:
    from envbuilder.install.context import Installation
    from envbuilder.install.environment import install
    from envbuilder.sources.mirrors import find_sources

    lock, prefix, previous = locked.lock, folder.next_prefix, folder.prefix
    preflight.check_disk(lock, folder.path)
    folder.work.mkdir(exist_ok=True)
    install(Installation(lock, prefix, folder.work, folder.logs, find_sources(), reporter), locked.text)
    certificate = _check(folder, prefix, lock, scripts, reporter) if checks else None
    if certificate and certificate.level == "failed" and previous and not _known_to_fail(folder):
        store.save(folder.logs, certificate)
        return Made(folder, lock, certificate, in_service=False)
    if previous and (foreign := drift.inspect(previous, lock).foreign):
        kept = folder.rescue(foreign)
        reporter.say(f"note: the files that were added or changed in the old environment are kept in {kept}")
    folder.withdraw_certificate()
    _publish(folder, locked, prefix)
    if certificate:
        store.save(folder.path, certificate)
    return Made(folder, lock, certificate)


def _publish(folder: Folder, locked: Locked, prefix: Path) -> None:
    hook = folder.env / f"lib/python{locked.lock.stack.python}/site-packages/{MODULE}.py"
    places = {"activate": folder.path / ACTIVATE, "python": folder.env / "bin/python", "hook": hook}
    publish_lock(folder, locked)
    folder.write({ACTIVATE: render("activate.sh.j2", stack_id=locked.lock.stack.id, **places)})
    folder.put_in_service(prefix)


def _known_to_fail(folder: Folder) -> bool:
    try:
        return read_certificate(folder.certificate).level == "failed"
    except BadInput:
        return False


def standing_certificate(
    folder: Folder, lock: Lock, hardware: Hardware, scripts: Sequence[Path], image_digest: str | None = None
) -> Certificate | None:
    try:
        certificate = read_certificate(folder.certificate)
    except BadInput:
        return None
    return certificate if is_current(certificate, lock, hardware, scripts, image_digest) else None


def _check(
    folder: Folder, prefix: Path, lock: Lock, scripts: Sequence[Path], reporter: Reporter
) -> Certificate:
    from envbuilder.certify import suite, targets

    return suite.certify(
        targets.environment(prefix, lock), reporter=reporter, logs=folder.logs, scripts=scripts
    )
