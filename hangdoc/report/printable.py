"""All text for a reader passes here. It then holds no secret that can be recognised, and stays text: it cannot move the
cursor, change colours or fake a line of the report."""

from hangdoc.evidence.redaction import without_secrets


def printable(text: str) -> str:
    text = without_secrets(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in text)
