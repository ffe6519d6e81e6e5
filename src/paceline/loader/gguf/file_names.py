"""What the name of a GGUF file says. This imports nothing, so that a server's front process can list a folder."""

import re

SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
NO_MODEL = re.compile(r"mmproj|imatrix\.gguf$", re.IGNORECASE)
# What the name of a draft head's file begins with, in the order of the tokens a round that their authors report.
HEAD_KINDS = ("dflash2", "dspark", "dflash", "mtp", "eagle3")
DRAFTER = re.compile(rf"(?:^|/)({'|'.join(HEAD_KINDS)})-[^/]*$", re.IGNORECASE)


def is_later_part(filename: str) -> bool:
    """A split file is named by its first part."""
    suffix = SUFFIX.search(filename)
    return bool(suffix and suffix[1] and not suffix[1].startswith("-00001-"))


def head_kind(filename: str) -> str | None:
    """Returns None unless this is the name of a draft head's file, or of the first part of one."""
    match = DRAFTER.search(filename)
    return match[1].lower() if match and SUFFIX.search(filename) and not is_later_part(filename) else None
