"""The one error that users see."""

import os
import re
import sys

EXIT_CANNOT_LOOK = 2


def is_debugging() -> bool:
    return bool(os.environ.get("HANGDOC_DEBUG"))


def own_fault(error: Exception, detail: str | None = None) -> str:
    """Without the error's own text, which may quote the job."""
    return f"A fault in hangdoc itself ({type(error).__name__}{'' if detail is None else f': {detail}'})"


def without_arguments(text: str) -> str:
    """Cuts each of our arguments at its first space or `=`: it may be a whole command, or a variable with its value."""
    for word in sorted(sys.argv[1:], key=len, reverse=True):
        cut = re.sub(r"(?s)(?<=\S)([\s=]).+", r"\1…", word)
        if cut != word and not os.path.exists(word):
            text = text.replace(repr(word), repr(cut)).replace(word, cut)
    return text


class CannotLook(Exception):
    """hangdoc could not do what was asked. Shown as the cause and its remedy, with exit status 2."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


class NoRanksYet(CannotLook):
    """The process is a launcher or a script whose ranks may still come."""

    def __init__(self, cause: str, remedy: str, pid: int) -> None:
        super().__init__(cause, remedy)
        self.pid = pid


class CannotStart(CannotLook):
    """`hangdoc run` could not start its command. The status is a shell's."""

    def __init__(self, cause: str, remedy: str, status: int) -> None:
        super().__init__(without_arguments(cause), remedy)
        self.status = status
