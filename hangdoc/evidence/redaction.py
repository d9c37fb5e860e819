"""What may be kept of a name, a path or a line of source, and the last check of all text that leaves hangdoc."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from hangdoc.evidence.values import MASK

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|passcode|credential|bearer|cookie|apikey|authorization"
    r"|(?:^|_)(?:key|token|auth|pwd?|pword|pass|pin|pat|dsn|otp|psk|jwt|cred)s?$",
    re.IGNORECASE,
)
# In training code these count pieces of text.
_NOT_SECRET = re.compile(r"tokens$", re.IGNORECASE)
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_THREAD_NAME = re.compile(r"MainThread|QueueFeederThread|(?:Thread|Dummy|ThreadPoolExecutor)-[\d_]+(?: \(\w+\))?")

_PREFIXES = (
    "hf_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ sk- xoxa- xoxb- xoxc- xoxd- xoxe- xoxp- xoxr- xoxs- xapp- glpat- eyJ"
)
_TOKEN_PREFIX = "|".join(_PREFIXES.split())
# A cache may name its files after a URL: its query, its password, or a token that is known by its prefix.
_SECRET_IN_PATH = re.compile(rf"\?.*|[^/:]+:[^/]+(?=@)|(?<![a-z0-9])(?:{_TOKEN_PREFIX}|AKIA|ASIA)[A-Za-z0-9-]{{16,}}")

# These meet code and commands too, which must still paste.
_TOKEN = re.compile(
    rf"(?<![A-Za-z0-9])(?:(?:{_TOKEN_PREFIX})(?P<rest>[\w-]{{16,}}(?:\.[\w-]{{16,}})*)|(?:AKIA|ASIA)[A-Z0-9]{{16}})",
    re.ASCII,
)
# As opposed to words: hf_deepspeed_config_weak_ref.
_RANDOM = re.compile(r"[A-Za-z0-9]{20}|(?:[a-z][A-Z0-9].{0,8}?){4}")
_IN_A_URL = re.compile(r"(?<=:/)(/?)[^\s/]{1,300}(?=@)")
_QUERY = re.compile(r"\?[\w.%-]{1,60}=[^\s/:\]]*")
# Only within a path, an option or a test's parameters. In code, `key=len` and `mask[token==pad]` are no secrets.
_SETTING = re.compile(r"(?<=[/&\[-])(\w{1,60})=(?!=)[^\s/&\]]+")
_TEST = re.compile(r"\.py::[\w:]{1,400}\[.*\]")

_PARAMETERS = re.compile(r"(?<=\[).*(?=\])", re.DOTALL)
_LOGIN = re.compile(r":(//)?.*@", re.DOTALL)
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d{1,6}")
_LONG_WORD = re.compile(r"[a-z]{1,16}|(?:[A-Z][a-z]{2,11}){1,6}[A-Z]{0,3}")
_SURELY_A_WORD = re.compile(r"(?=.*[g-z])[a-z]{2,12}\d{0,2}|bf16|True|False|None")

_STRING_OR_COMMENT = re.compile(
    r"#[^\n]*|" + "|".join(rf"{q * 3}(?s:\\.|[^\\])*?{q * 3}|{q}(?:(?s:\\.)|[^\\\n{q}])*{q}" for q in "\"'")
)
_GETS_IN = re.compile(r"log_?[io]n|sign_?in|connect|authenticat|webhook|crypt|hmac", re.IGNORECASE)
_SPEAKS_OF_ONE = re.compile(
    r"secret|passw|passphrase|passcode|credential|bearer|api.?key|private key|login"
    r"|\s(?:-u|--user)\s+\S+:|--[\w-]{0,40}(?:token|key|auth)\s",
    re.IGNORECASE,
)
# Words, also run together, and the few that hold digits. No run of letters has more than five without a vowel.
_ORDINARY_WORD = re.compile(
    r"(?!.*(?i:[^\Waeiouy]{6}))(?:[a-z]{1,20}|[A-Z]{1,12}|(?:[a-z]{2,12}|[A-Z]{1,4})?(?:[A-Z][a-z]{2,14}){1,8}[A-Z]{0,4})"
    r"|b?float\d\d|resnet\d+"
)

# Text without any of these passes `without_secrets` as it is. In JSON they stand only within strings.
_SIGNS = {*(prefix[:3] for prefix in _PREFIXES.split()), "AKIA", "ASIA", "@", "=", "::"}
_ESCAPES = {0: "\\\\", 1: '\\"'}


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(_HUMP.sub("_", name))) and not _NOT_SECRET.search(name)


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


def pytest_name(name: str) -> str:
    """Of a test's parameters, those that read as words and small numbers."""
    return _PARAMETERS.sub(lambda found: _plain_parameters(found[0]), _without_known_secrets(name))


def _plain_parameters(text: str) -> str:
    fields = _LOGIN.sub(rf":\1{MASK}@", text).split("-")
    hidden = [not _is_plain(field) for field in fields]
    # pytest joins parameters with the "-" that a secret may hold too, so the rest of one may stand on either side.
    for places, side in ((range(1, len(fields)), -1), (range(len(fields) - 2, -1, -1), 1)):
        for at in places:
            hidden[at] |= hidden[at + side] and not _SURELY_A_WORD.fullmatch(fields[at])
    shown = (MASK if hides else field for field, hides in zip(fields, hidden, strict=True))
    return re.sub(f"{MASK}(?:-{MASK})+", MASK, "-".join(shown))


def _is_plain(field: str) -> bool:
    if not re.fullmatch(rf"[\w./:,=@{MASK}]*", field):
        return False
    if any(map(is_secret_name, re.findall(rf"(\w+)[=:](?!{MASK})", field))):
        return False
    words = re.findall(r"[^\W_]+", field)
    return all(_LONG_WORD.fullmatch(word) or (len(word) <= 11 and len(_PIECE.findall(word)) <= 4) for word in words)


def without_secrets(text: str) -> str:
    """Every output passes this, for what collection must keep as it is: a path, say, or the error of a command."""
    text = _without_known_secrets(text)
    return _TEST.sub(lambda found: pytest_name(found[0]), text) if "::" in text else text


def _without_known_secrets(text: str) -> str:
    if len(text) >= 19:
        text = _TOKEN.sub(lambda found: MASK if not found["rest"] or _RANDOM.search(found["rest"]) else found[0], text)
    if "@" in text:
        text = _IN_A_URL.sub(rf"\1{MASK}", text)
    if "=" in text:
        text = _QUERY.sub(f"?{MASK}", text)
        text = _SETTING.sub(lambda found: f"{found[1]}={MASK}" if is_secret_name(found[1]) else found[0], text)
    return text


def json_without_secrets(document: str) -> str:
    """Only strings with a sign of one are decoded: the evidence of a large job holds millions."""
    # JSON cannot hold these two characters as they are, so they can stand in for the escapes that hide a string's end.
    plain = document.replace("\\\\", "\0").replace('\\"', "\1")
    masked = {}
    for piece in {piece for sign in _SIGNS for piece in _strings_with(sign, plain)}:
        text = json.loads(piece.translate(_ESCAPES))
        if (kept := without_secrets(text)) != text:
            masked[piece] = json.dumps(kept)
    if not masked:
        return document
    return re.sub(r'"[^"]*"', lambda found: masked.get(found[0], found[0]), plain).translate(_ESCAPES)


def _strings_with(sign: str, plain: str) -> Iterator[str]:
    end = 0
    while (at := plain.find(sign, end)) >= 0:
        end = plain.index('"', at) + 1
        yield plain[plain.rindex('"', 0, at) : end]


def code_may_hold_a_secret(statement: str) -> bool:
    """For source that is wanted with its strings and comments. Unlike a snapshot's masking, this has to guess."""
    texts = _STRING_OR_COMMENT.findall(statement)
    strings = [text.strip("\"'") for text in texts if not text.startswith("#")]
    code = _STRING_OR_COMMENT.sub("", statement)
    names = [*re.findall(r"\w+", code), *(text.replace("-", "_") for text in strings if " " not in text)]
    has_a_value = bool(strings or re.search(r"\b\d{4}", code))
    if has_a_value and any(is_secret_name(name) or _GETS_IN.search(name) for name in names):
        return True
    return without_secrets(code) != code or any(map(text_may_hold_a_secret, texts))


def text_may_hold_a_secret(text: str) -> bool:
    """Of a string, a comment, or a line of a configuration."""
    if without_secrets(text) != text or _SPEAKS_OF_ONE.search(text):
        return True
    if any(is_secret_name(name) for name in re.findall(r"""\b(\w+)["']?(?:\s*[:=]| is\b)""", text)):
        return True
    return not all(_ORDINARY_WORD.fullmatch(word) for word in re.findall(r"[A-Za-z0-9]{7,}", text))


def trailing_comment(line: str) -> str:
    """With the space before it. The line must not begin or end within a string."""
    comment = next((found for found in _STRING_OR_COMMENT.finditer(line) if found[0].startswith("#")), None)
    return line[len(line[: comment.start()].rstrip()) :] if comment else ""
