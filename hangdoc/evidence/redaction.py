"""What may be kept of a name, a path or a line of source, from a live job or from a file."""

from __future__ import annotations

import re
from functools import lru_cache

from hangdoc.evidence.values import MASK

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|bearer|cookie|apikey|(?:^|_)(?:key|token|auth|pwd|pass|pin|pat|dsn)s?$",
    re.IGNORECASE,
)
# In training code these count pieces of text.
_NOT_SECRET = re.compile(r"tokens$", re.IGNORECASE)
_THREAD_NAME = re.compile(r"MainThread|QueueFeederThread|(?:Thread|Dummy|ThreadPoolExecutor)-[\d_]+(?: \(\w+\))?")
# A cache may name its files after a URL: its query, its password, or a token that is known by its prefix.
_SECRET_IN_PATH = re.compile(
    r"\?.*|[^/:]+:[^/]+(?=@)|(?<![a-z0-9])(?:hf_|gh[pousr]_|github_pat_|sk-|xox.-|glpat-|AKIA|ASIA|eyJ)[A-Za-z0-9-]{16,}"
)


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET.search(name)


def thread_name(name: str | None) -> str | None:
    """Python's own names pass. One that the job chose may hold anything, such as the URL being fetched."""
    return name if name is None or _THREAD_NAME.fullmatch(name) else "named thread"


def path(text: str) -> str:
    def setting(found: re.Match[str]) -> str:
        return f"{found[1]}={MASK}" if is_secret_name(found[1]) or found[1].lower().startswith("sig") else found[0]

    return re.sub(r"(\w+)=[^/&]+", setting, _SECRET_IN_PATH.sub(MASK, text))


def mask_line(line: str) -> str:
    """For a line whose file was not parsed: cut at the first string or comment."""
    code, *rest = re.split(r"""(["'#])""", line, maxsplit=1)
    return code.rstrip() if not rest or rest[0] == "#" else f'{code}"{MASK}'
