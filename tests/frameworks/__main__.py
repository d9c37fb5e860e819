"""Runs each framework's checks in an environment of its own: python -m tests.frameworks [NAME...]

A framework is a folder here, with `requirements.txt` and `check_*.py`. hangdoc itself stays in this environment.
"""

import subprocess
import sys

from tests.frameworks.environments import HERE, NAMES, environment


def main(names):
    if unknown := set(names) - set(NAMES):
        return f"No framework is called {min(unknown)}. There are: {' '.join(NAMES)}"
    for name in names:
        environment(name)
    folders = [HERE / name for name in names]
    return subprocess.run([sys.executable, "-m", "pytest", "-o", "python_files=check_*.py", *folders]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or NAMES))
