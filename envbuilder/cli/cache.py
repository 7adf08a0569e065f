"""`envbuilder cache`."""

from typing import Annotated

import typer

from envbuilder.cli.output import Json, print_json, print_text
from envbuilder.support import cache
from envbuilder.support.errors import BadInput
from envbuilder.support.paths import cache_dir

app = typer.Typer(help="See or clear the cache of downloads and built wheels.", rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: Json = False) -> None:
    if not context.invoked_subcommand:
        show(as_json)


@app.command()
def show(as_json: Json = False) -> None:
    """Where the cache is, and the size of each part."""
    sizes = cache.sizes()
    if as_json:
        print_json({"folder": str(cache_dir()), "bytes": sizes})
        return
    print_text(str(cache_dir()))
    for name, size in {**sizes, "total": sum(sizes.values())}.items():
        print_text(f"  {name:<8}{size / 1e6:>10,.0f} MB")


@app.command()
def clear(
    parts: Annotated[
        list[str] | None, typer.Argument(help=f"{', '.join(cache.PARTS)}. Default: all.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Empty the cache. Environments that were made from it keep working."""
    if unknown := set(parts or ()) - set(cache.PARTS):
        raise BadInput(
            f"The cache has no part called {min(unknown)}.", hint=f"Known: {', '.join(cache.PARTS)}."
        )
    cache.clear(parts or cache.PARTS)
    show(as_json)
