"""A last check of text in a report that is made to be passed on.

Collection drops strings and the environment. What it must keep as it is, such as a path, a test's name or the error of
a command that failed to reach a host, may still hold a credential.
"""

from __future__ import annotations

import re

from hangdoc.evidence.redaction import is_secret_name
from hangdoc.evidence.values import MASK
from hangdoc.report.printable import printable

_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf_|gh[pousr]_|github_pat_|sk-|xox.-|glpat-|eyJ)(?P<rest>[\w-]{16,}(?:\.[\w-]{16,})*)"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16})",
    re.ASCII,
)
# As opposed to words: hf_deepspeed_config_weak_ref.
_RANDOM = re.compile(r"[A-Za-z0-9]{20}|(?:[a-z][A-Z0-9].{0,8}?){4}")
_IN_A_URL = re.compile(r"(?<=:/)(/?)[^\s/@]{1,300}(?=@)")
_QUERY = re.compile(r"\?[\w.%-]{1,60}=[^\s/:\]]*")
# Only within a path, an option or a test's parameters. In code, `key=len` is no secret.
_SETTING = re.compile(r"(?<=[/&\[-])(\w{1,60})=[^\s/&\]]+")
_PARAMETER_WORD = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}")
_PARAMETERS = re.compile(r"(::\w{1,200}\[)(.*)")


def shareable(text: str) -> str:
    """Printable, too."""
    text = _TOKEN.sub(lambda found: MASK if not found["rest"] or _RANDOM.search(found["rest"]) else found[0], text)
    text = _QUERY.sub(f"?{MASK}", _IN_A_URL.sub(rf"\1{MASK}", text))
    text = _SETTING.sub(lambda found: f"{found[1]}={MASK}" if is_secret_name(found[1]) else found[0], text)
    return printable(_PARAMETERS.sub(lambda found: found[1] + _PARAMETER_WORD.sub(MASK, found[2]), text))
