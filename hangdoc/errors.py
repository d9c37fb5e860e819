"""The one error that users see."""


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
        super().__init__(cause, remedy)
        self.status = status
