"""`envbuilder matrix`: many stacks at once."""

import datetime
import json
import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from envbuilder.cli.certify import Require, Required, Scripts
from envbuilder.cli.output import Json, print_json, print_text
from envbuilder.cli.stack_flags import StackFlags, option, with_flags
from envbuilder.support.errors import BadInput, Refused
from envbuilder.support.progress import Reporter, printable

if TYPE_CHECKING:
    from envbuilder.report.merge import Report
    from envbuilder.sweep.rows import Selection

app = typer.Typer(
    help="Many stacks at once: rows for CI, sweeps, workflows, the report.", no_args_is_help=True
)


class Format(str, Enum):
    table = "table"
    ids = "ids"
    github = "github"


class System(str, Enum):
    github = "github"
    gitlab = "gitlab"


_SELECTORS = {
    "patterns": Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATTERN]...", help="Ids, parts of ids (torch2.4) or globs. Default: all."),
    ],
    "project": option(
        "--project", "DIR", "A project to make on each row; alone, its lock. Or give `.`.", Path
    ),
    "matrix_file": option("--matrix", "FILE", "A team's matrix file.", Path),
    "shard": option("--shard", "K/N", "Only the Kth of N equal parts, from 1."),
    "gpu": option("--gpu", "GPU", "The GPU that will check them: only rows that can run on it."),
    "driver": option("--driver", "VERSION", "Only rows that this driver can run."),
    "torch_source": option("--torch-source", "pypi|pytorch", "Only rows with torch from there."),
}


def _select(
    patterns: list[str] | None, project: Path | None, shard: str | None, gpu: str | None, **others: Any
) -> "Selection":
    from envbuilder.sweep.rows import Selection

    folders = [text for text in patterns or () if text.startswith(".") or "/" in text]  # no id looks so
    if len(folders) + bool(project) > 1:
        raise BadInput("Give one project.")
    project, patterns = (
        Path(folders[0]) if folders else project,
        [text for text in patterns or () if text not in folders],
    )
    flags = StackFlags(gpus=None if gpu is None else [gpu], **others)
    if refused := flags.matrix().entries().refused:
        Reporter().say(
            f"note: the rules refuse {len(refused)} combination(s). `envbuilder list --matrix FILE` says why."
        )
    return Selection(flags.matrix(), flags.filter(), patterns, flags.matrix_file, shard, project)


@app.command("list")
@with_flags("selection", _SELECTORS, _select)
def list_rows(
    selection: "Selection",
    skip_done: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Leave out rows with a certificate here for today's digest and checks, on --gpu or this host's.",
        ),
    ] = None,
    passed: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Only rows whose results here reach --require.")
    ] = None,
    require: Annotated[
        Required, typer.Option(case_sensitive=False, help="For --passed.")
    ] = Required.compiled,
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.table,
    as_json: Json = False,
) -> None:
    """The rows to build, each with `make --id`."""
    from envbuilder.sweep.rows import refuse_too_many, table

    rows = selection.rows()
    if skip_done or passed:
        from envbuilder.ci import done

        rows = done.passed(rows, passed, require.value) if passed else rows
        rows = done.not_done(selection, rows, skip_done) if skip_done else rows
    if form is Format.github:
        refuse_too_many(rows)
        print(json.dumps({"include": [row.fields() for row in rows]}))  # one line, as $GITHUB_OUTPUT needs
    elif as_json:
        print_json(
            [{**row.stack.model_dump(mode="json"), "id": row.id, "command": row.command} for row in rows]
        )
    elif rows:
        print_text("\n".join(row.id for row in rows) if form is Format.ids else table(rows))


def _show(report: "Report", page: Path, as_json: bool) -> None:
    from envbuilder.ci import announce
    from envbuilder.report import pages

    announce.rows(report, pages.write(report, page.expanduser()))
    if as_json:
        print_json(report.to_json())
    else:
        print_text(f"{pages.text(report)}\nReport: {page / 'index.html'}")


def _require(report: "Report", level: str, allowed: tuple[str, ...] = ()) -> None:
    if below := [line for line in report.below(level) if line.outcome not in allowed]:
        Reporter().say(f"error: {len(below)} of {len(report.rows)} rows are not {level}.")
        raise typer.Exit(Refused.exit_code)


@app.command()
@with_flags("selection", _SELECTORS, _select)
def run(
    selection: "Selection",
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets each row's folder, and the report.")] = Path(
        "sweep"
    ),
    require: Require = None,
    scripts: Scripts = None,
    again: Annotated[bool, typer.Option("--again", help="Also redo the rows that have passed.")] = False,
    no_pins: Annotated[bool, typer.Option("--no-pins", help="Solve as of the matrix's date.")] = False,
    record: Annotated[
        Path | None,
        typer.Option(metavar="MATRICES_DIR", help="Write pins and certificates into this matrix."),
    ] = None,
    cache_limit: Annotated[
        float, typer.Option(metavar="GB", min=0, help="Between rows, clear the cached downloads past this.")
    ] = 30,
    gpus: Annotated[
        str | None, typer.Option(metavar="N", help="GPUs for each row. Slurm also takes TYPE:N.")
    ] = None,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Build here, and check in a Slurm job array.")
    ] = False,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="Slurm's partition.")] = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="LIMIT", help="Slurm's limit for a task.")
    ] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="Slurm's account.")] = None,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION", help="Any other, as in --sbatch=--mem=32G. Repeatable."),
    ] = None,
    batch: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1000, help="Rows in each Slurm array. Default: 10.")
    ] = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Build and submit every row, then exit.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make and check every row, here or on Slurm. Run it again to resume."""
    from envbuilder.report import pages
    from envbuilder.report.merge import build_report
    from envbuilder.sweep import local
    from envbuilder.sweep import slurm as on_slurm
    from envbuilder.sweep.plan import Sweep

    if not slurm and (partition or time or account or sbatch or batch or no_wait):
        raise BadInput("--partition, --time, --account, --sbatch, --batch and --no-wait go with --slurm.")
    if not slurm and gpus is not None and not (gpus.isdecimal() and int(gpus) > 0):
        raise BadInput(f"--gpus takes a number from 1, not {gpus!r}.", hint="--gpu names a kind of GPU.")
    rows, folder = selection.rows(), out.expanduser().resolve()
    pages.refuse_foreign(folder / "report")
    sweep = Sweep(
        selection.matrix, rows, folder, again, not no_pins, scripts or (), record, cache_limit * 1e9
    )
    level = "compiled"  # a machine with a GPU gives `certified` or `failed`
    if slurm:
        cluster = on_slurm.SlurmOptions(
            partition, gpus, time, account, sbatch or (), batch or 10, not no_wait
        )
        on_slurm.run(sweep, cluster, Reporter())
        level = cluster.level
    else:
        local.run(sweep, Reporter(), int(gpus or 1))
    merged = build_report([folder / row.id for row in rows])
    _show(merged, out / "report", as_json)
    _require(merged, require.value if require else level, ("queued", "running") if no_wait else ())


@app.command(hidden=True)
def task(folder: Path, job: str, scripts: Scripts = None) -> None:
    """One task of a Slurm array."""
    from envbuilder.certificate.evidence import meets
    from envbuilder.sweep import slurm

    flags = [word for script in scripts or () for word in ("--check", str(script))]
    if not meets(slurm.task(folder, job, flags, Reporter()), "compiled"):
        raise typer.Exit(Refused.exit_code)


def _labels(text: str | None) -> list[str]:
    return [] if text is None else [label.strip() for label in text.split(",")]


@app.command()
@with_flags("selection", _SELECTORS, _select)
def ci(
    system: Annotated[System, typer.Argument(case_sensitive=False)],
    selection: "Selection",
    source: Annotated[
        str | None,
        typer.Option(metavar="URL|PATH", help="Where pip finds envbuilder. Default: CI's ENVBUILDER_SOURCE."),
    ] = None,
    require: Annotated[
        Required, typer.Option(case_sensitive=False, help="With `compiled`, there are no GPU jobs.")
    ] = Required.certified,
    cpu_runner: Annotated[
        str | None, typer.Option(metavar="LABELS", help="Labels or tags, with commas.")
    ] = None,
    gpu_runner: Annotated[
        str | None, typer.Option(metavar="LABELS", help="Labels or tags, with commas.")
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="REPO", help="Certify images, and push those that pass here.")
    ] = None,
    schedule: Annotated[
        str | None, typer.Option(metavar="CRON", help="GitHub only. Default: nightly.")
    ] = None,
    scripts: Scripts = None,
    jobs: Annotated[bool, typer.Option("--jobs", help="GitLab only: print the child pipeline.")] = False,
    as_json: Json = False,
) -> None:
    """Print a workflow that builds, certifies, publishes and reports every row."""
    from envbuilder.ci import workflows

    runners = _labels(cpu_runner), _labels(gpu_runner)
    workflow = workflows.Workflow(selection, source, require.value, *runners, push, schedule, scripts or ())
    text = workflows.generate(system.value, workflow, jobs=jobs)
    if as_json:
        print_json({"system": system.value, "rows": len(selection.rows()), "workflow": text})
    else:
        sys.stdout.write(text)


@app.command()
def report(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...", help="Certificates, or folders of results. Default: those shipped."
        ),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Gets index.html, report.md and report.json.")
    ] = Path("report"),
    baseline: Annotated[
        Path | None, typer.Option(metavar="PATH", help="An earlier report.json. Exit 1 if a row has fallen.")
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The rows to expect, from `matrix list --json`.")
    ] = None,
    require: Annotated[
        Required | None, typer.Option(case_sensitive=False, help="Exit 1 if a row is below this level.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Merge results into Markdown and one HTML page."""
    from envbuilder.report.merge import build_report

    merged = build_report(paths or (), plan, baseline)
    reporter = Reporter()
    for note in merged.ignored:
        reporter.say(f"note: {note}")
    if not merged.rows:
        raise BadInput(" ".join(["No results were found.", *merged.unreadable[:3]]))
    _show(merged, out, as_json)
    for problem in merged.unreadable:
        reporter.say(f"error: {problem}")
    if merged.fallen:
        reporter.say(f"error: {len(merged.fallen)} of {len(merged.rows)} rows fell against {baseline}.")
        raise typer.Exit(Refused.exit_code)
    if merged.unreadable:
        raise typer.Exit(BadInput.exit_code)
    if require:
        _require(merged, require.value)


@app.command()
@with_flags("selection", _SELECTORS, _select)
def libraries(
    selection: "Selection",
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets each row's logs.")] = Path("sweep"),
    record: Annotated[
        Path | None, typer.Option(metavar="MATRICES_DIR", help="Write the sets into this matrix.")
    ] = None,
    cache_limit: Annotated[
        float, typer.Option(metavar="GB", min=0, help="Between rows, clear the cached downloads past this.")
    ] = 30,
    as_json: Json = False,
) -> None:
    """For each minor version of torch, find the newest training libraries that pass their checks."""
    from envbuilder.sweep.libraries import search, table

    stacks = [row.stack for row in selection.rows()]
    results = search(selection.matrix, stacks, out, record, cache_limit * 1e9, Reporter())
    if as_json:
        print_json({row: found and found.model_dump(mode="json") for row, found in results.items()})
    else:
        print_text(table(results))
    if not all(results.values()):
        raise typer.Exit(Refused.exit_code)


@app.command()
def propose(
    index: Annotated[
        str | None, typer.Option(metavar="URL", help="A simple index. Default: the site's PyPI mirror.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a diff that adds new releases, with their pins, to matrices/. It changes no file."""
    from envbuilder.matrix import load_matrix
    from envbuilder.sources.mirrors import find_sources
    from envbuilder.sweep import propose as proposals

    reporter = Reporter()
    with reporter.step("Reading package metadata"):
        proposal = proposals.propose(load_matrix(), index, find_sources(), datetime.date.today().isoformat())
    if as_json:
        print_json(proposal.model_dump(mode="json"))
        return
    print(printable(proposal.diff), end="")
    for note in proposal.notes if proposal.releases else ["The matrix knows every release."]:
        reporter.say(note)
