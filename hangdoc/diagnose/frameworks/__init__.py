"""What a frame is: whose, and what it does. Matched on module path and function, never on line numbers.

Each framework has one module, which frames.py lists. names.py has what their names mean in the user's code.
"""

from hangdoc.diagnose.frameworks.engines import turns_to_an_engine
from hangdoc.diagnose.frameworks.frames import (
    HOOKS,
    host_tasks,
    innermost,
    is_user_code,
    may_copy,
    meaning,
    origin,
    package,
    role,
    runs_a_trainer,
)

__all__ = [
    "HOOKS",
    "host_tasks",
    "innermost",
    "is_user_code",
    "may_copy",
    "meaning",
    "origin",
    "package",
    "role",
    "runs_a_trainer",
    "turns_to_an_engine",
]
