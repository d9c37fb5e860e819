"""What a frame is: whose, and what it does. Matched on module path and function, never on line numbers.

Each framework has one module, which frames.py lists. names.py has what their names mean in the user's code.
"""

from hangdoc.diagnose.frameworks.engines import turns_to_an_engine
from hangdoc.diagnose.frameworks.frames import (
    HOOKS,
    caller,
    host_tasks,
    innermost,
    is_a_timer,
    is_user_code,
    library_frames,
    may_copy,
    meaning,
    origin,
    own_frame,
    package,
    resting_role,
    role,
    runs_a_trainer,
)

__all__ = [
    "HOOKS",
    "caller",
    "host_tasks",
    "innermost",
    "is_a_timer",
    "is_user_code",
    "library_frames",
    "may_copy",
    "meaning",
    "origin",
    "own_frame",
    "package",
    "resting_role",
    "role",
    "runs_a_trainer",
    "turns_to_an_engine",
]
