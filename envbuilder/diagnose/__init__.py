"""What a failed log means. No network and no subprocess.

The engine is imported on first use, so that importing this package costs nothing.
"""

from io import BufferedReader

from envbuilder.diagnose.model import Blame, Diagnosis

__all__ = ["Blame", "Diagnosis", "explain", "explain_stream"]


def explain(text: str, *, suggest: bool = True) -> Diagnosis:
    """The first real cause in a tool's output. With no error in it, the kind is `no-error`.

    Without `suggest` the fix has no `make` command, which is no advice when `make` itself has failed.
    """
    from envbuilder.diagnose import engine, excerpt

    return engine.diagnose(excerpt.excerpt([text.encode(errors="ignore")]), suggest=suggest)


def explain_stream(stream: BufferedReader, name: str) -> Diagnosis:
    """The same for a log of any size, gzipped or not. One that is empty or binary is BadInput."""
    from envbuilder.diagnose import engine, excerpt

    return engine.diagnose(excerpt.excerpt(excerpt.chunks(stream, name), name))
