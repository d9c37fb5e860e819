"""What the names in a batch usually mean."""

from __future__ import annotations

import re

_MEDIA = {
    "video": re.compile(r"video|clips?$"),
    "audio": re.compile(r"audio|speech|wave?(form)?s?$|(?<![a-z])mels?(?![a-z])|fbank|^input_(features|values)$"),
    "image": re.compile(r"image|(?<![a-z])imgs?(?![a-z])|pixel|picture|vision|visual"),
}
TOKEN_IDS = re.compile(r"(\w+_)?(input_ids|token_ids|text_ids|tokens)|ids")
# Every batch of a language model has these, whatever else it holds.
OF_THE_TEXT = re.compile(rf"{TOKEN_IDS.pattern}|attention_mask|labels|position_ids|inputs?_embeds|\w*token_type_ids")


def medium(name: str) -> str | None:
    return next((kind for kind, pattern in _MEDIA.items() if pattern.search(name.lower())), None)
