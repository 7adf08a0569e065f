"""Render the files in templates/."""

import shlex

import jinja2

from envbuilder.support.paths import templates_dir


def render(template: str, /, **values: object) -> str:
    """HTML templates escape by themselves. In a shell script, pass users' text through `| sh`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(templates_dir()),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["sh"] = lambda value: shlex.quote(str(value))
    return environment.get_template(template).render(**values)
