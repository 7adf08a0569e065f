"""matrices/ops.toml: which of DeepSpeed's ops a stack can build, and how."""

from collections.abc import Sequence

from packaging.specifiers import SpecifierSet
from pydantic import Field

from envbuilder.lock.model import NATIVE, RECIPE_VERSION, STOCK_RECIPE, OpSettings
from envbuilder.matrix.packages import read_facts
from envbuilder.support.errors import BadInput, Refused
from envbuilder.support.record import Record
from envbuilder.support.stack import Stack

ALL = "all"
STOCK = "stock"  # among the names of ops, it asks for DeepSpeed's own build of them


class Obstacle(Record):
    """Applies to a stack whose versions are within every range in `when`."""

    when: dict[str, str] = Field(default_factory=dict)
    reason: str


class Op(Record):
    deepspeed: str = ""  # the releases that have it
    min_gpu: str = "0"
    obstacles: tuple[Obstacle, ...] = ()

    def why_not(self, stack: Stack) -> str | None:
        if stack.deepspeed not in SpecifierSet(self.deepspeed):
            return f"it exists only in DeepSpeed {self.deepspeed}"
        if old := [gpu for gpu in stack.gpus if float(gpu) < float(self.min_gpu)]:
            return f"it needs a GPU of capability {self.min_gpu} or more, and {old[0]} is a target"
        for obstacle in self.obstacles:
            if all(getattr(stack, key) in SpecifierSet(within) for key, within in obstacle.when.items()):
                return obstacle.reason
        return None


class OpTable(Record):
    cpu: str
    cpu_flags: tuple[str, ...]
    always: tuple[str, ...]
    joined: tuple[str, ...] = ()
    one_ptx: tuple[str, ...] = ()
    ops: dict[str, Op] = Field(default_factory=dict)

    def unbuildable(self, stack: Stack) -> dict[str, str]:
        """Each op that this DeepSpeed has and this stack cannot build, with the reason."""
        present = {name: op for name, op in self.ops.items() if stack.deepspeed in SpecifierSet(op.deepspeed)}
        return {name: reason for name, op in present.items() if (reason := op.why_not(stack))}

    def settings(self, stack: Stack, asked: Sequence[str], *, native: bool) -> OpSettings:
        """The ops that the checks need, and those that were asked for."""
        names, recipe = set(self.always), RECIPE_VERSION
        for name in (text.strip().lower().replace("-", "_") for item in asked for text in item.split(",")):
            if name == ALL:
                names |= {known for known, op in self.ops.items() if not op.why_not(stack)}
            elif name == STOCK:
                recipe = STOCK_RECIPE
            elif name not in self.ops:
                raise BadInput(f"Unknown op {name!r}.", hint=f"Known: {', '.join([*self.ops, ALL, STOCK])}.")
            elif reason := self.ops[name].why_not(stack):
                raise Refused(f"{name} cannot be built for {stack.id}: {reason}.")
            else:
                names.add(name)
        return OpSettings(names=tuple(sorted(names)), cpu=NATIVE if native else self.cpu, recipe=recipe)


def as_asked(ops: OpSettings) -> tuple[str, ...]:
    """The --ops that gives these."""
    return (*ops.names, STOCK) if ops.recipe == STOCK_RECIPE else ops.names


def load_ops() -> OpTable:
    return read_facts(OpTable, "ops.toml")
