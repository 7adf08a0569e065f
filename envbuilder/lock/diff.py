"""What was added, removed and moved between two locks."""

from collections.abc import Iterator, Mapping

from envbuilder.lock.model import Lock
from envbuilder.support.progress import listed
from envbuilder.support.record import Record

Contents = Mapping[tuple[str, str], tuple[str, str]]  # layer and name: version and SHA-256


class Present(Record):
    name: str
    layer: str  # conda, python, editable or setting
    version: str


class Moved(Record):
    name: str
    layer: str
    old: str
    new: str  # the same as `old` when only the file differs


class Difference(Record):
    added: tuple[Present, ...]
    removed: tuple[Present, ...]
    changed: tuple[Moved, ...]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def __str__(self) -> str:
        groups = {
            "added": [_item(one, one.version) for one in self.added],
            "removed": [_item(one, one.version) for one in self.removed],
            "moved": [
                _item(one, f"{one.old} (another file)" if one.old == one.new else f"{one.old} -> {one.new}")
                for one in self.changed
            ],
        }
        return "\n".join(listed(f"  {title:<9}", items) for title, items in groups.items() if items)


def _item(one: Present | Moved, versions: str) -> str:
    return f"{one.name} {versions}" + " (conda)" * (one.layer == "conda")


def _contents(lock: Lock) -> Contents:
    settings = {
        "GPU targets": " ".join(lock.stack.gpus),
        "ops": " ".join(sorted(lock.ops.names)),
        "CPU": lock.ops.cpu,
        "op recipe": str(lock.ops.recipe),
    }
    return {
        **{("python", package.name): (package.version, package.sha256) for package in lock.python},
        **{("conda", package.name): (package.version, package.sha256) for package in lock.conda},
        **{("editable", local.name): ("(editable)", "") for local in lock.extras.editables},
        **{("setting", name): (value, "") for name, value in settings.items()},
    }


def compare(old: Contents, new: Contents) -> Difference:
    def only(these: Contents, others: Contents) -> Iterator[Present]:
        for layer, name in sorted(these.keys() - others.keys()):
            yield Present(name=name, layer=layer, version=these[layer, name][0])

    changed = (
        Moved(name=key[1], layer=key[0], old=old[key][0], new=new[key][0])
        for key in sorted(old.keys() & new.keys())
        if old[key] != new[key]
    )
    return Difference(added=tuple(only(new, old)), removed=tuple(only(old, new)), changed=tuple(changed))


def difference(old: Lock, new: Lock) -> Difference:
    return compare(_contents(old), _contents(new))
