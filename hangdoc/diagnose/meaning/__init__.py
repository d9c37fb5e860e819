"""What a frame is: whose, and what it does. Matched on module path and function, never on line numbers.

All that `diagnose` knows of a library's frames is in the tables here: training.py, lifecycle.py and host.py.
source.py has what it knows of the libraries' names in the user's code.
"""

from hangdoc.diagnose.meaning.frames import (
    host_tasks,
    innermost,
    is_installed,
    is_user_code,
    meaning,
    origin,
    package,
    role,
)
from hangdoc.diagnose.meaning.host import SLEEP_IN_SOURCE
from hangdoc.diagnose.meaning.lifecycle import PROMPT_IN_SOURCE
from hangdoc.diagnose.meaning.roles import HOST_WAITS, TRAINING, WAITS_FOR_CHILDREN, WAITS_FOR_THREADS, Meaning, Role
from hangdoc.diagnose.meaning.training import (
    AFTER_FIRST_TOKEN,
    DEVICE_WAIT_IN_SOURCE,
    NATIVE_WAITS,
    REQUEST_WAIT_IN_SOURCE,
)

__all__ = [
    "AFTER_FIRST_TOKEN",
    "DEVICE_WAIT_IN_SOURCE",
    "HOST_WAITS",
    "NATIVE_WAITS",
    "PROMPT_IN_SOURCE",
    "REQUEST_WAIT_IN_SOURCE",
    "SLEEP_IN_SOURCE",
    "TRAINING",
    "WAITS_FOR_CHILDREN",
    "WAITS_FOR_THREADS",
    "Meaning",
    "Role",
    "host_tasks",
    "innermost",
    "is_installed",
    "is_user_code",
    "meaning",
    "origin",
    "package",
    "role",
]
