"""YAML as people write it, with every scalar kept as text: an unquoted 2.10 is not 2.1."""

from pathlib import Path
from typing import Any

import yaml

from envbuilder.support.errors import BadInput
from envbuilder.support.files import read_text


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for name in (name for name, _ in node.value if isinstance(name, yaml.ScalarNode)):
            if name.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{name.value} is given twice", problem_mark=name.start_mark
                )
            seen.add(name.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(
            read_text(path, limit=1 << 18).replace("\xa0", " "), _Loader
        )  # as pasted from a web page
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a password
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise BadInput(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise BadInput(
            f"{path} is not valid YAML: it has control characters or is nested too deeply."
        ) from None
