"""The matrix with a team's rows in place of the shipped ones. The rules stay the same."""

import functools
from collections.abc import Mapping
from pathlib import Path

from envbuilder.matrix import wishes
from envbuilder.matrix.core import Matrix
from envbuilder.matrix.entries import Entries, Entry, Refusal
from envbuilder.matrix.rules import Problem
from envbuilder.matrix.search import Search
from envbuilder.matrix.stack import Hardware, Request, Stack, TorchSource
from envbuilder.matrix.team import Combination, Team, request_of, row_id
from envbuilder.support.errors import BadInput, Refused


class TeamMatrix(Matrix):
    def __init__(self, shipped: Matrix, path: Path, torch_source: TorchSource | None) -> None:
        vars(self).update(vars(shipped))
        self.team = Team(path)
        self._torch_source = torch_source
        self._entries: Entries | None = None
        self._capabilities = functools.cache(lambda text: self.capabilities(Request(gpus=(text,))))
        for axes in (*self.team.axes, *self.team.includes, *self.team.excludes):
            for name, text in ((name, text) for name, texts in axes.items() for text in texts):
                try:
                    super()._search(request_of({name: text}), Hardware())
                except BadInput as error:
                    raise BadInput(f"{path}: {error.message}", hint=error.hint) from None

    def resolve(self, request: Request) -> Request:
        if request.id is None:
            shared = self.team.projects.get("")
            return shared.apply(request, self.catalog) if shared else request
        stack_id, gpus, project = self.team.split_id(request.id)
        return project.apply(
            request.model_copy(update={"id": stack_id, "gpus": request.gpus or gpus}), self.catalog
        )

    def notes(self) -> list[str]:
        return [note for project in self.team.projects.values() for note in project.notes]

    def _search(self, request: Request, host: Hardware) -> Search:
        if request.id is not None and not self.catalog.is_id(request.id):
            request = self.resolve(request)
        return super()._search(request, host)

    def stack(self, stack_id: str) -> Stack:
        if self.catalog.is_id(stack_id):
            return super().stack(stack_id)
        request = self.resolve(Request(id=stack_id))
        stack = super().stack(request.id or "")
        return stack.model_copy(update={"gpus": self.capabilities(request) or stack.gpus})

    def rows(self) -> tuple[Stack, ...]:
        return tuple(dict.fromkeys(entry.stack for entry in self.entries().rows))

    def _matches(
        self, exclude: Mapping[str, list[str]], combination: Combination, stack: Stack | None
    ) -> bool:
        """Versions are compared with the stack, so an exclude also catches what the axes left open."""

        def same(name: str, text: str) -> bool:
            if name == "gpu":
                return name in combination and self._capabilities(text) == self._capabilities(
                    combination[name]
                )
            if stack is None or name in ("extras", "driver") or text == combination.get(name):
                return text == combination.get(name)
            wanted = wishes.wishes(request_of({name: text}))
            return all(wishes.accepts(field, wish, getattr(stack, field)) for field, wish in wanted.items())

        return all(any(same(name, text) for text in texts) for name, texts in exclude.items())

    def _answer(self, combination: Combination) -> tuple[Stack | None, Request, list[Problem]]:
        request = request_of(
            {"torch_source": self._torch_source, **combination} if self._torch_source else combination
        )
        try:
            request = self.team.projects[combination["extras"]].apply(request, self.catalog)
        except Refused as clash:
            return (
                None,
                request,
                [Problem(rule="extras-pin", message=clash.message, source=str(self.team.path))],
            )
        search = self._search(request, Hardware())
        if stack := next(search.working(), None):
            return stack, request, []
        stack = search.as_asked()
        return stack, request, search.problems(stack)

    def entries(self) -> Entries:
        """No host plays a part, so the file gives the same rows on every machine."""
        if self._entries is None:
            rows: dict[str, Entry] = {}
            refused = []
            for groups, excludes in ((self.team.axes, self.team.excludes), (self.team.includes, [])):
                for combination in self.team.combinations(groups):
                    stack, request, problems = self._answer(combination)
                    if any(self._matches(exclude, combination, stack) for exclude in excludes):
                        continue
                    if stack and not problems:
                        name = row_id(stack, combination)
                        rows.setdefault(name, Entry(id=name, stack=stack, extras=request.extras))
                    else:
                        asked = {name: text for name, text in combination.items() if text}
                        refused.append(Refusal(combination=asked, problems=tuple(problems)))
            self._entries = Entries(rows=tuple(rows.values()), refused=tuple(refused))
        return self._entries
