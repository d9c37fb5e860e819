"""The code blocks of the manual's pages."""

import re


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def is_from(excerpt, output):
    """A line of three dots stands for lines that the page leaves out."""
    return bool(re.search(".*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", excerpt))), output, re.DOTALL))
