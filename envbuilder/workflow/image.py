"""`make --image`, step by step."""

from pathlib import Path

from envbuilder.certify import containers, suite
from envbuilder.certify.plan import check_scripts
from envbuilder.image import build, engine, render
from envbuilder.image.context import check_sources
from envbuilder.inside.layout import IMAGE_PREFIX
from envbuilder.install import editables, preflight
from envbuilder.install.environment import HostInstaller
from envbuilder.lock.model import NATIVE
from envbuilder.sources.mirrors import find_sources
from envbuilder.support import cache
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.progress import Reporter
from envbuilder.workflow.locking import obtain, plan_lock, refuse_unfit
from envbuilder.workflow.make import Made, valid_certificate, write_lock
from envbuilder.workflow.options import MakeOptions


def _os_image(name: str, glibc: str, reporter: Reporter) -> engine.Image:
    """Everything about the engine that can be known before a build of several minutes."""
    build.check_builder()
    try:
        image = engine.obtain(name, reporter)
    except Unavailable as error:
        hint = error.hint or "Name an OS image that this machine has or can pull with --base."
        raise Unavailable(error.message, hint=hint) from None
    build.check_os_image(name, image, glibc)
    return image


def make_image(options: MakeOptions, reporter: Reporter) -> Made:
    plan = plan_lock(options, reporter)
    folder, checks = plan.folder, not options.build_only
    if plan.ops.cpu == NATIVE:
        raise BadInput("An image is for other machines too, so its ops cannot be --native.")
    refuse_unfit(plan)
    check_scripts(options.scripts)
    preflight.check_machine("2")  # the image brings its own glibc
    folder.refuse_foreign(render.rendered_names(), environment=False)
    name = render.check_reference(options.base or render.base_of(folder.path) or render.default_base())
    sources = find_sources()
    check_sources(sources)
    os_image = _os_image(name, plan.specs.glibc, reporter)
    if checks:
        containers.require_gpu_access(os_image)
    with folder.exclusive(reporter), cache.in_use():
        locked = obtain(plan, reporter)
        lock = locked.lock
        write_lock(folder, locked, name)
        folder.store.mkdir(parents=True, exist_ok=True)
        found = build.already_built(lock, name, os_image)
        job = HostInstaller(lock, Path(IMAGE_PREFIX), folder.work, folder.run_logs, reporter)
        image = found or build.build(job, locked.text, name, os_image)
        digest = engine.config_digest(image)
        tag = build.local_name(lock.stack.id, image)
        if valid := valid_certificate(plan, lock, digest):
            return Made(folder, lock, valid if checks else None, unchanged=True, image=tag)
        folder.withdraw_certificate()
        if not checks:
            return Made(folder, lock, image=tag)
        target = containers.docker_image(image, editables.import_roots(lock) if options.scripts else ())
        certificate = suite.certify(target, reporter=reporter, logs=folder.run_logs, scripts=options.scripts)
        # Any lock with this digest may have built the image.
        certificate = certificate.model_copy(
            update={"editable": tuple(one.name for one in lock.extras.editables)}
        )
        folder.save_certificate(certificate)
        return Made(folder, lock, certificate, image=tag)
