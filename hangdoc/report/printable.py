"""Text from a job or a file stays text: it cannot move the cursor, change colours or fake a line of the report."""


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in text)
