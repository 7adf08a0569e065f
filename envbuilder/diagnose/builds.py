"""A package that pip or uv could not build from its source: which one, and the way round."""

import re

from envbuilder.diagnose import modules
from envbuilder.diagnose.findings import Finding

_FAILED = re.compile(
    r"Failed building wheel for |Could not build wheels for |Failed to build |metadata-generation-failed"
    r"|[/\\]pip-(?:req-build|install)-|\[end of output\]|/uv/builds-v\d/"
    r"|Getting requirements to build wheel did not|setup\.py install for .{1,80}error"
)
_NAMED = re.compile(
    r"(?:Failed building wheel for |Failed to build `?|likely indicates that `|help: `|/pip-install-\w+/)"
    r"(?!installable )([A-Za-z][A-Za-z\d]*(?:[-_](?![\da-f]{32})[A-Za-z][A-Za-z\d]*)*)"
)


def failed(log: str) -> bool:
    """An editable package is the user's own, and does not count."""
    return bool(_FAILED.search(log)) and "building editable" not in log.lower()


def package(log: str) -> str:
    """Empty if the log does not say."""
    collected = (
        re.findall(r"Collecting ([A-Za-z][\w-]*)", log) if "subprocess-exited-with-error" in log else []
    )
    return "".join(_NAMED.findall(log)[-1:] or collected[-1:])


def well_known(log: str) -> list[str]:
    return modules.packages_named(package(log))


def obstacle(findings: list[Finding]) -> Finding | None:
    """What the build's own output names as lacking. Its traceback only says that it stopped."""
    told = (
        f
        for f in findings
        if f.signature.topic == "toolchain" or (f.signature.kind == "network" and not f.entry.warning)
    )
    return next((f for f in told if f.signature.blame != "unknown" and not f.signature.broad), None)


def way_round(log: str, python: str) -> str | None:
    """The cure where nothing tells why it failed: to take a wheel, so that nothing is built."""
    name = package(log)
    if int(python.partition(".")[2] or 0) >= 12:
        return (
            f"Make the environment with Python 3.10 or 3.11: a release from before {python} has no wheel for it."
            f" Or use a newer release of {name or 'the package'}, or install the tools that the build asks for."
        )
    if not name or modules.in_group(name, "compiled"):  # PyPI has no wheels of those
        return None
    torch = " torch==VERSION" * modules.in_group(name, "for_one_torch")
    return (
        f"Take a release that has a wheel: `pip install --only-binary {name} {name}{torch}`"
        f"{', with the version of the installed torch' if torch else ''}. If it has none, take conda-forge's build,"
        " or install the compiler, headers or tools that the build asks for."
    )
