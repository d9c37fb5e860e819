"""PATH, where hangdoc was not installed onto it, as under `uvx` and `pipx run`."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path

from hangdoc.supervise.output.streams import tell


def undo_uvx() -> None:
    """It puts hangdoc's environment first, so a job's `python` would be ours. `uv run` means to, and names its own."""
    prefix = Path(sys.prefix)
    first, _, rest = os.environ.get("PATH", "").partition(os.pathsep)
    is_a_tools = (prefix / "uv-receipt.toml").exists() or (prefix.parent.parent / "CACHEDIR.TAG").exists()
    if "UV" in os.environ and is_a_tools and Path(first) == prefix / "bin" and os.getenv("VIRTUAL_ENV") != sys.prefix:
        os.environ["PATH"] = rest


def advise() -> None:
    """Reports suggest further commands by their bare name."""
    script = Path(sys.argv[0]).absolute()
    if script.name == "hangdoc" and not shutil.which("hangdoc"):
        tell(f'To make `hangdoc` a command in this shell: export PATH="$PATH":{shlex.quote(str(script.parent))}')
