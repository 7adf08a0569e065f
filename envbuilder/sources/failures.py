"""Turn an installer's output into a short error with the right exit code."""

import re
import shutil
from pathlib import Path

from envbuilder.inside import stall
from envbuilder.support import cache
from envbuilder.support.errors import EnvbuilderError, Refused, Unavailable
from envbuilder.support.paths import cache_dir

_DISK = re.compile(r"(?i)no space left|disk quota exceeded|os error (28|122)\b")
_DENIED = re.compile(r"\(os error (13|30)\)")
_NO_THREADS = re.compile(
    r"(?i)can't start new thread|failed to spawn (\w+ )?thread|can't spawn worker thread"
)
_HASH = re.compile(r"(?i)(hash|sha256|checksum) mismatch")
_NETWORK = re.compile(
    r"(?i)failed to (fetch|download)|error sending request|connection (refused|reset|closed)|timed out"
    r"|dns error|http status|status code|error decoding response|certificate|unexpected (eof|end of file)"
    r"|could not be queried|could not find subdir|unable to access|could not resolve host"
)
_UNTRUSTED = re.compile(r"UnknownIssuer|CERTIFICATE_VERIFY_FAILED|certificate verify failed")
_TORCH_INDEX = re.compile(r"(?i)(/|%2B|\+)cu\d{3}\b")
_UNSOLVABLE = re.compile(r"No solution found|Cannot solve")
_SHOWN_LINES = 14
_NEARLY_FULL = 8 << 20


def disk_is_full(output: str, *folders: Path) -> bool:
    return bool(_DISK.search(output)) or any(shutil.disk_usage(path).free < _NEARLY_FULL for path in folders)


def full_disk(doing: str, log: Path | None) -> Unavailable:
    return Unavailable(
        f"The disk filled up while {doing}.",
        hint="Free some space (see `envbuilder cache`), or move the cache with ENVBUILDER_CACHE_DIR. Then rerun.",
        log=log,
    )


def network_hint(output: str) -> str:
    if _UNTRUSTED.search(output):
        return "Add your site's CA to this machine's own store, or set SSL_CERT_FILE to a bundle that has it."
    hint = "Check the network, mirror and log-in, then rerun: finished downloads are kept."
    if _TORCH_INDEX.search(output):
        hint += " If PyTorch's index or its files are blocked here, pass --torch-source pypi."
    if "timed out" in output or "timeout" in output:
        hint += f" For a mirror that is slow to start, raise {stall.VARIABLE}."
    return hint


def is_transient(output: str) -> bool:
    """uv has already tried a stalled download several times."""
    return bool(_NETWORK.search(output)) and not (
        "UV_HTTP_TIMEOUT" in output or _HASH.search(output) or _DISK.search(output)
    )


def failure(doing: str, output: str, log: Path | None) -> EnvbuilderError:
    lines = [line.rstrip()[:400] for line in output.splitlines() if line.strip()]
    first = next((n for n, line in enumerate(lines) if re.match(r"\s*(error\b|\u00d7)", line)), None)
    lines = [line for line in lines if not re.search("--system-certs|--native-tls", line)]  # uv's, not ours
    cause = "\n".join(lines[-_SHOWN_LINES:] if first is None else lines[first : first + _SHOWN_LINES])
    if _DISK.search(output):
        return full_disk(doing, log)
    if _DENIED.search(cause):
        hint = cache.denied(cache_dir()).hint
        return Unavailable(f"Access was denied while {doing}:\n{cause}", hint=hint, log=log)
    if _NO_THREADS.search(output):
        return Unavailable(
            f"No more threads could be started while {doing}:\n{cause}",
            hint="Raise `ulimit -u`, end other processes, or run this in a job on a compute node.",
            log=log,
        )
    if _HASH.search(output):
        return Refused(
            f"A file does not have the hash that the lock expects, so nothing was installed:\n{cause}",
            hint="The lock was edited, or the mirror serves another file under that name.",
            log=log,
        )
    if _NETWORK.search(output) and not (_UNSOLVABLE.search(output) and "could not be queried" not in output):
        return Unavailable(
            f"A download failed while {doing}:\n{cause}",
            hint=network_hint(output),
            log=log,
        )
    return Refused(f"Failed while {doing}:\n{cause}", log=log)
