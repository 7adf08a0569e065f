"""What an error's words are about: the installed packages, the run's settings, or its data and tensors."""

import re
from typing import Literal

from envbuilder.diagnose.modules import packages_named

Subject = Literal["settings", "data"]
_READ = 400  # characters. What follows is mostly values.
_RELEASES = re.compile(
    r"(?i)__version__|\b(?:pip3? install|upgrade|downgrade|reinstall|not (?:been )?installed"
    r"|(?:buil[dt]|compiled) with(?:out)?|(?:incorrect|wrong) \S+ version|version mismatch"
    r"|(?:newer|older|latest|minimum|compatible|supported|requires?|required|needs?) (?:\S+ ){0,2}versions?"
    r"|versions? (?:\S+ ){0,3}(?:required|incompatible|not supported|too (?:old|low))|not supported yet)\b"
    r"|\brequires \S+ \d+\.[\d.]+ or (?:higher|later|newer)"
    r"|\binstalled `?[\w-]+>=\d|\bremoved in (?:v|version |\w+ )?\d+\.\d"
)
_SURELY_SETTINGS = re.compile(
    r"(?<![\w-])--[a-z][\w-]+|\b(?:\w*args|cfg|opt|\w*opts)\.\w"
    r"|(?i:batch[ _]size.{0,80}(?:divisible|multiple|must|should)"
    r"|should set \W?[a-z]+_\w+|equal chunk|multiple of the|divisible by"
    r"|(?:in|de)creas(?:e|ing) \W?[a-z]+_[a-z_]+|\bmax_\w+ must be"
    r"|please (?:specify|set|provide)|requires an eval_dataset)"
    r"|Error: (?!.*(?i:shape|dim|tensor|size|len|token|image|label))(?=.*\b[a-z]+_[a-z_]+\b)"
    r".*\b(?:must be|cannot be used|only (?:be used|support)|(?:not|in)compatible with)"
)
_WORDS: dict[Subject, re.Pattern[str]] = {
    "settings": re.compile(
        r"(?i)\b(?:config\w*|options?|settings?|flags?|yaml|strategy|stage|offload\w*|fsdp|zero-?[1-3]|lora|qlora"
        r"|quantiz\w+|[fb][fp]16|precision|optimizer|scheduler|world.size|parallel\w*|gpus|ranks?|nodes|accumulation"
        r"|resume|enabled?|disabled?|specif(?:y|ied)|(?:is|be|not|to) set|one of|(?:in|not )compatible|together"
        r"|not supported|does(?: not|n't) support|unsupported|unrecognized|unknown|template|backend"
        r"|already exists|output.dir\w*)\b"
        r"|_(?:steps|ratio|strategy|dir|type|name|size|path)\b|\bmax_\w+|\w=(?:True|False)\b"
    ),
    "data": re.compile(
        r"(?i)(?<![a-z])(?:data(?:set|loader)?s?|columns?|rows?|fields?|keys?|tokens?|labels?|images?|videos?|audio"
        r"|tensors?|shapes?|dims?|dimensions?|dtypes?|samples?|examples?|messages|conversations?|roles?|len|lengths?"
        r"|index|indices|empty|inputs?|masks?|logits|loss|embeds|pixel|arrays?|list|dict|str|strings?|class|instance"
        r"|iterable|subscriptable|operand|callable|convert|unpack)(?![a-z])"
    ),
}


def surely_settings(text: str) -> bool:
    return bool(_SURELY_SETTINGS.search(text))


def about_releases(text: str, package: str = "") -> bool:
    """`package` is the one that speaks. The program must name one."""
    return bool(
        _RELEASES.search(text[:_READ])
        and (
            package
            or re.search(
                r"removed in v|transformer version|Version mismatch|an (?:older|newer) version of", text
            )
            or packages_named(text[:_READ].lower())
        )
    )


def removed_in(text: str) -> str:
    """The release that, by the message, took something away."""
    found = re.search(r"\bremoved in (?:v|version )(\d{1,3}\.\d{1,3})", text[:_READ])
    return found[1] if found else ""


def subject(text: str) -> Subject | None:
    """Settings or data, by whichever has more words. None for a tie."""
    message = text.partition(": ")[2][:_READ]
    settings, data = (len(set(pattern.findall(message.lower()))) for pattern in _WORDS.values())
    return None if settings == data else "settings" if settings > data else "data"
