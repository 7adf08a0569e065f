"""The versions that a log shows."""

import re

from envbuilder.diagnose.entries import LogEntry
from envbuilder.diagnose.modules import distribution
from envbuilder.diagnose.signatures import folded

_V = r"(\d{1,3}\.\d{1,3}(?:\.\d{1,3})?)"
_MINOR = r"(\d{1,2}\.\d{1,2})"
_IS = r"(?: version)?(?: ?\.{3,99} | ?: |==|=| {1,99}|-)v?"  # as ds_report, collect_env, pip and wheels write it
_NAME = r"(?<![\w/-])"

# For each fact, a word to look for and the expression to try around it, the most trustworthy first.
_SOURCES: dict[str, list[tuple[str, str]]] = {
    "torch": [
        ("sparse_attn requires a torch", rf"but detected {_V}"),
        (
            "torch version",
            rf"{_NAME}(?<!Install )(?<!requires a )(?:py)?torch version ?(?:\.{{3,99}} |: |=){_V}",
        ),
        ("but you have torch", rf"but you have torch {_V}"),
        ("(you have ", rf"PyTorch \S+ with CUDA \S+ \(you have {_V}"),
        ("torch", rf"{_NAME}(?<!requires )(?<!require )(?<!install )(?:py)?torch(?:: |==|=| {{2,99}}|-){_V}"),
        ("+cu", rf"(?<!for: )(?<!for:    )\btorch {_V}\+cu"),
    ],
    "torch_cuda": [
        ("torch was compiled with", rf"torch was compiled with {_MINOR}"),
        ("used to compile pytorch", rf"used to compile PyTorch \({_MINOR}"),
        ("torch cuda version", rf"torch cuda version{_IS}{_MINOR}"),
        ("used to build pytorch", rf"CUDA used to build PyTorch: {_MINOR}"),
        ("torch_extensions/py", r"torch_extensions/py\d+_cu(\d\d)(\d)"),
        ("(you have ", r"\(you have [\d.]+\+cu(\d\d)(\d)"),
        ("+cu", r"\b(?:py)?torch[ =:.a-z-]{1,40}[\d.]+\+cu(\d\d)(\d)"),
    ],
    "cuda": [
        ("installed cuda version", rf"Installed CUDA version {_MINOR}"),
        ("detected cuda version (", rf"detected CUDA version \({_MINOR}"),
        ("nvcc version", rf"nvcc{_IS}{_MINOR}"),
        ("compilation tools, release", rf"release {_MINOR}"),
        ("/bin/nvcc", rf"cuda[-/]{_MINOR}[.\d]*/bin/nvcc"),
    ],
    "python": [
        ("-packages/", r"/python(3)\.(\d\d?)t?/(?:site|dist)-packages/"),
        ("torch_extensions/py", r"torch_extensions/py(3)(\d\d?)_"),
        ("python version", rf"python version: {_MINOR}"),
        ("/python3.", r"/python(3)\.(\d\d?)\b"),
        ("python  ", rf"{_NAME}python {{2,99}}(3)\.(\d\d?)\."),  # conda's list
    ],
    "deepspeed": [
        ("deepspeed info", rf"deepspeed info(?:: version=| \.{{3,99}} ){_V}"),
        ("deepspeed", rf"{_NAME}(?<!install )deepspeed{_IS}{_V}"),
    ],
    "triton": [
        ("untested triton version", rf"untested triton version \({_V}"),
        ("triton", rf"{_NAME}(?<!install )triton(?:: |==| {{2,99}}|-){_V}"),
    ],
    "bitsandbytes": [("bitsandbytes", rf"(?<!install )bitsandbytes{_IS}{_V}")],
    "numpy": [
        ("cannot be run in", rf"cannot be run in\sNumPy {_V}"),
        ("numpy", rf"{_NAME}numpy(?:: |==| {{2,99}}){_V}"),
    ],
    "driver": [("driver version", r"driver version: ?(\d{3}\.\d{1,3}(?:\.\d{1,3})?)\b")],
    "gpu": [
        ("cuda capability", r"CUDA capability (?:sm_)?(\d\d?)\.?(\d)\b"),
        (
            "compute capability",
            r"(?:has compute capability|capability among GPUs detected:|Highest Compute Capability:) (\d\d?)\.(\d)\b",
        ),
        (
            "unsupported gpu architecture",
            r"architecture 'compute_(9|1\d|8(?=[69]))(\d)'",
        ),  # an older one may be a default
        ("no machine code for", r"no machine code for compute capability (\d\d?)\.(\d)"),
        ("option 'gpu-name'", r"Value 'sm_(\d\d?)(\d)a?'"),
    ],
}
_INTERPRETER = [
    ("/bin/python", r"(?<![\w./-])(/[\w./+-]{0,200}bin/python[\d.]{0,5})(?![\w/])"),
    (
        "/site-packages/",
        r"(?<![\w./-])(/[\w./+-]{1,200}?)(?<!/\.local)(?<!/usr)/lib/python3\.\d+/site-packages/",
    ),
]
_STAMP = re.compile(r"(?m)^\[?(?:[A-Z]+\|)?(20\d\d)-(\d\d)-\d\d[T ]\d\d:\d\d")
_LAST_LINES = 50_000  # characters
_TRIES = 200
_AROUND = 250


def _first(text: str, lower: bytes, sources: list[tuple[str, str]]) -> str | None:
    for word, expression in sources:
        place = -_AROUND
        for _ in range(_TRIES):
            if (place := lower.find(word.encode(), max(place + _AROUND // 2, 0))) < 0:
                break
            pattern = re.compile(expression, re.IGNORECASE | re.ASCII)
            # The second look, with no end, keeps a version that the first one's end cut short.
            near = pattern.search(text, max(place - _AROUND, 0), place + _AROUND)
            if near and (found := pattern.match(text, near.start())):
                return ".".join(found.groups())
    return None


def shown(text: str) -> dict[str, str]:
    """Keyed as the matrix's rules name them. `gpu` is a compute capability."""
    lower = folded(text)
    return {fact: version for fact, sources in _SOURCES.items() if (version := _first(text, lower, sources))}


def installed(text: str, library: str) -> str | None:
    """A library's version, as `pip list` or a report of the environment shows it. `NAME==` may be only a wish."""
    name = library.replace("_", "[-_]")
    expression = rf"{_NAME}{name}`?(?: version: |: | {{2,99}})(\d{{1,3}}\.\d{{1,3}}\.\d{{1,3}})(?![.\d]*dev)"
    return _first(text, folded(text), [(library.partition("_")[0], expression)])


def month(text: str) -> int | None:
    """When the job ran, in months since the year 0, by the last of the times that begin its lines."""
    stamps = _STAMP.findall(text[-_LAST_LINES:])
    return max((12 * int(year) + int(number) for year, number in stamps), default=None)


def interpreter(text: str) -> str | None:
    """The Python that ran, as a path that needs no quoting."""
    found = _first(text, folded(text), _INTERPRETER)
    return found if found is None or "/bin/python" in found else f"{found}/bin/python"


def environment(text: str) -> str | None:
    """The folder of the environment that ran, unless it is the system's."""
    found = re.search(
        r"(?<![^\s\"(])((?:/|[A-Za-z]:\\)[^\s\"()]{1,200}?)[/\\][lL]ib(?:/python[\d.]+)?[/\\]site-packages",
        text,
    )
    return found[1] if found and not re.search(r"^/usr|\.local$|pip-build-env", found[1]) else None


def _before_f_strings(text: str) -> bool:
    """Python 2 points at the closing quote of an f-string. Python 3 would point at the start of a token."""
    place = text.find("SyntaxError: invalid syntax")
    *_, source, caret, _ = ["", "", *text[max(place - 2000, 0) : max(place, 0)].replace("\r", "").split("\n")]
    strings = re.finditer(r"""(?<![\w"'])f(["']).*?\1""", source)
    return caret.count("^") == 1 and any(one.end() - 1 == caret.index("^") for one in strings)


def python_2(entry: LogEntry, text: str) -> bool:
    """Whether Python 2 has failed on code for Python 3. It alone leaves a missing module's name unquoted."""
    if entry.error == "SyntaxError":
        return _before_f_strings(text) or any("/python2.7/" in frame.path for frame in entry.frames[-1:])
    missing = re.fullmatch(r"ImportError: No module named (\w+)\.[\w.]*\w", entry.text)
    said = any(frame.raises for frame in entry.frames[-1:]) or re.search("[Pp]ython3", text)
    return bool(missing and not said and distribution(missing[1]))


def on_windows(text: str) -> bool:
    return bool(re.search(r"\b[A-Za-z]:\\\\?\w|\\site-packages\\|\[WinError ", text))
