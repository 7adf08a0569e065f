"""The command line, joined with the flags that the existing lock remembers."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envbuilder.lock.model import Asked, Lock
from envbuilder.matrix import Extras, Request
from envbuilder.project.model import name_of
from envbuilder.support.errors import BadInput, Refused
from envbuilder.workflow.options import StackFlags


@dataclass(frozen=True)
class Wanted:
    flags: StackFlags
    extras: Extras
    asked: Asked  # for the next lock to remember

    @property
    def request(self) -> Request:
        return self.flags.request().model_copy(update={"extras": self.extras})

    @property
    def explicit_request(self) -> Request:
        return self.flags.explicit_request().model_copy(update={"extras": self.extras})

    @property
    def files(self) -> tuple[Path, ...]:
        """Those that the next `make` of a project reads again."""
        if not (project := self.flags.project):
            return ()
        from envbuilder.project.reading import project_files

        return (*project_files(project), *(self.flags.configured.files or ()))

    @property
    def names_versions(self) -> bool:
        others = {"torch_source", "gpus", "driver", "extras"}
        return bool(self.request.model_dump(exclude=others, exclude_none=True))


def names(texts: Iterable[str] | None) -> list[str]:
    return [name_of(name.strip()) for text in texts or () for name in text.split(",") if name.strip()]


def _other_than(specs: Iterable[str], dropped: Iterable[str]) -> tuple[str, ...]:
    return tuple(spec for spec in specs if name_of(spec) not in dropped)


def _joined(*lists: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for texts in lists for text in texts))


def want(flags: StackFlags, old: Lock | None, folder: Path) -> Wanted:
    """--with, --extra, --group and --override add to those of the lock in `folder`, and --without takes one back."""
    had, home = old.asked if old else Asked(), flags.project or folder
    packages = _standalone(flags.packages or ())
    overrides, gone = (
        [text.strip() for text in flags.overrides or ()],
        set(names(map(os.path.normpath, flags.without or ()))),
    )
    files = [os.path.relpath(path.resolve(), home.resolve()) for path in flags.files or ()]
    kept_files = [name for name in had.files if name not in map(os.path.normpath, flags.without or ())]
    added = set(map(name_of, packages))
    asked = Asked(
        project=had.project or bool(flags.project),
        files=_joined(kept_files, files) if flags.project else tuple(files or kept_files),
        packages=_joined(_other_than(had.packages, gone | added), packages),
        without=_other_than(had.without, added),
        extras=_joined(_other_than(had.extras, gone), names(flags.extras)),
        groups=_joined(_other_than(had.groups, gone), names(flags.groups)),
        overrides=_joined(_other_than(had.overrides, gone | set(map(name_of, overrides))), overrides),
        as_of=flags.as_of or had.as_of,
        versions=(tuple(flags.versions.items()) or had.versions) if flags.project else (),
    )
    # A name that took back a flag is not also a package to leave out, unless both were there to remove.
    known = {*had.extras, *had.groups, *had.without, *map(name_of, (*had.packages, *had.overrides))}
    known |= set(names(set(had.files) - set(kept_files)))
    if old and not (flags.project or flags.files or flags.from_python or flags.matrix_file):
        _require_known(gone - known, _names_in(old.extras), old)
        extras = _amended(old.extras, flags.request().extras, gone | added, overrides)
        return Wanted(
            flags, extras, asked.model_copy(update={"without": _joined(asked.without, gone - known)})
        )
    if gone:
        present = _names_in(_recalled(flags, asked, home).request().extras)
        _require_known(gone - known, present, old)
        left_out = gone & present - {*had.extras, *had.groups, *map(name_of, had.overrides)}
        asked = asked.model_copy(update={"without": _joined(asked.without, sorted(left_out))})
    whole = _recalled(flags, asked, home)
    try:
        return Wanted(whole, whole.request().extras, asked)
    except (BadInput, Refused) as error:
        if remembered := [
            word for word in whole.words if word not in flags.words and not word.startswith("-")
        ]:
            advice = f"The lock remembers {', '.join(remembered)} from earlier flags; --without NAME takes one back."
            error.hint = f"{error.hint or ''} {advice}".strip()
        raise


def _standalone(specs: Sequence[str]) -> list[str]:
    if not specs:
        return []
    from envbuilder.project.reading import standalone

    return [standalone(spec, Path()) for spec in specs]


def _recalled(flags: StackFlags, asked: Asked, home: Path) -> StackFlags:
    has_package = flags.project or flags.files
    return replace(
        flags,
        files=[home / name for name in asked.files] if flags.project else flags.files,
        packages=asked.packages,
        without=asked.without,
        extras=asked.extras if has_package else flags.extras,
        groups=asked.groups if has_package else flags.groups,
        overrides=asked.overrides,
        as_of=flags.as_of if flags.as_of is not None else flags.settings.get("as-of") or asked.as_of,
    )


def _names_in(extras: Extras) -> set[str]:
    specs = (*extras.wheels, *extras.conda, *extras.exported, *extras.constraints)
    return {*map(name_of, specs), *(local.name for local in extras.editables)}


def _require_known(removed: set[str], present: set[str], lock: Lock | None) -> None:
    for name in sorted(removed - present):
        needed = lock and any(package.name == name for package in lock.packages)
        why = "the stack or another package needs it" if needed else "nothing asks for it"
        hint = f"Those that can be removed: {', '.join(sorted(present)) or 'none'}."
        raise BadInput(f"--without cannot remove {name[:80]}: {why}.", hint=hint)


def _amended(old: Extras, new: Extras, dropped: set[str], overrides: Sequence[str]) -> Extras:
    """A lock's extras with others added, where there are no files to read again."""
    replaced = [text for text in overrides if name_of(text) in map(name_of, old.wheels)]
    dropped = dropped | set(map(name_of, overrides))
    lists = {
        kind: _joined(_other_than(getattr(old, kind), dropped), getattr(new, kind))
        for kind in ("wheels", "constraints", "conda", "indexes", "forced", "exported")
    }
    lists["wheels"] += tuple(replaced)
    editables = (*(local for local in old.editables if local.name not in dropped), *new.editables)
    return Extras.model_validate({**lists, "editables": editables, "as_of": new.as_of or old.as_of})
