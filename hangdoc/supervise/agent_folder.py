"""`hangdoc agent FOLDER`: the agent on its own, for a job that another system starts."""

from __future__ import annotations

import shlex
import shutil
from pathlib import Path

from hangdoc import agent
from hangdoc.errors import CannotLook

_PACKAGE = "hangdoc_agent"


def write(folder: Path) -> str:
    """Gives the line that sets the variable."""
    source, folder = Path(agent.__file__).parent, folder.absolute()
    if ":" in str(folder):
        raise CannotLook(f"PYTHONPATH cannot hold {folder}, because of its colon.", "Choose another folder.")
    if (folder / "sitecustomize.py").exists() and not (folder / _PACKAGE).is_dir():
        raise CannotLook(f"{folder} has a sitecustomize.py that is not hangdoc's.", "Choose a folder of its own.")
    try:
        (folder / _PACKAGE).mkdir(parents=True, exist_ok=True)
        for file in source.glob("*.py"):
            shutil.copyfile(file, folder / _PACKAGE / file.name)
        shutil.copyfile(source / "boot" / "sitecustomize.py", folder / "sitecustomize.py")
    except OSError as error:
        raise CannotLook(f"Cannot write to {folder}: {error.strerror}.", "Choose another folder.") from None
    return f'export PYTHONPATH={shlex.quote(str(folder))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
