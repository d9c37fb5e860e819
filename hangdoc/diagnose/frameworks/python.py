"""Python itself, and what any program may use: threads, children, sockets, lock files and debuggers."""

import re

from hangdoc.diagnose.model.roles import OF_THE_INTERPRETER, Framework, Meaning, Role, Table

_DEBUGGER, _QUESTION = Meaning(Role.PROMPT, "debugger"), Meaning(Role.PROMPT, "question")
_EXIT = Meaning(Role.TEARDOWN, OF_THE_INTERPRETER)
_LOCK_FILES = r"filelock(/|\.py)|fasteners/process_lock\.py|portalocker/"

# `multiprocess` is a copy of `multiprocessing`, which datasets uses.
_TABLE: Table = (
    (r"typing_extensions\.py", ".*", Meaning(Role.WRAPPER)),
    (r"threading\.py", r"_shutdown", _EXIT),
    (r"multiprocessing/util\.py", r"_exit_function", _EXIT),
    (r"concurrent/futures/", r"_python_exit", _EXIT),
    (r"weakref\.py", r"_exitfunc", _EXIT),
    # Not all of a debugger's frames: a program that runs freely under one has some beneath its own.
    (r"(pdb|bdb)\.py|(pudb|ipdb|pdbpp|pdbr|remote_pdb|web_pdb|IPython)\b", r"interaction|_?cmdloop", _DEBUGGER),
    (r"(pudb/remote|remote_pdb|rpdb|ray/util/rpdb)\b", r"__init__|listen", _DEBUGGER),
    (r"debugpy/|_pydevd_bundle/|pydevd\.py", r"wait_for_client|_?do_wait_suspend|_?wait_for_attach", _DEBUGGER),
    (r"code\.py|IPython/terminal/", r"interact|mainloop", _DEBUGGER),
    (r"getpass\.py|(click/termui|rich/prompt)\.py", r"\w*getpass|prompt|confirm|get_input", _QUESTION),
    (r"<frozen importlib", ".*", Meaning(Role.HOST_WORK, "importing")),
    (r"(threading|queue)\.py", r"_?wait.*|join|_shutdown|acquire|get|put|__enter__", Meaning(Role.THREAD_WAIT)),
    (r"concurrent/futures/thread\.py|multiprocess(ing)?/pool\.py", r"run|worker", Meaning(Role.POOL_TASK)),
    (r"concurrent/futures/|multiprocess(ing)?/pool\.py", r"(?!_worker|_process_|_handle).*", Meaning(Role.POOL_WAIT)),
    (r"subprocess\.py|multiprocess(ing)?/(connection|queues|popen_\w+)\.py", ".*", Meaning(Role.CHILD_WAIT)),
    (r"(socket|ssl|http/client)\.py", ".*", Meaning(Role.SOCKET_WAIT)),
    (r"asyncio/base_events\.py", r"_run_once|run_forever", Meaning(Role.EVENT_LOOP)),
    (r"asyncio/tasks\.py", "sleep", Meaning(Role.EVENT_LOOP)),
    (_LOCK_FILES, ".*", Meaning(Role.FILE_LOCK)),
    (r"selectors\.py", ".*", Meaning(Role.FILE_WAIT)),
)  # fmt: skip
FRAMEWORK = Framework(_TABLE)

# Children that every user of multiprocessing has, and that nobody waits for.
HOUSEKEEPER = re.compile(r".*/multiprocess(ing)?/(resource_tracker|forkserver)\.py")
SERVES_A_QUEUE = re.compile(r".*/multiprocess(ing)?/managers\.py")
BETWEEN_PROCESSES = re.compile(r".*/(multiprocess(ing)?/|subprocess\.py|concurrent/futures/process\.py)")
COMPILER_PROGRAM = re.compile(
    r"([\w.]+-)*(cc1|cc1plus|lto1|gcc|cc|[cg]\+\+|clang(\+\+)?|nvcc|cicc|ptxas|cudafe\+\+|hipcc|ninja|collect2)(-[\d.]+)?"
)
SHARED_FILE_SYSTEM = re.compile(r"nfs\d?|lustre|gpfs|ceph|cifs|smb\d?|beegfs|wekafs|panfs|9p|virtiofs|fuse(\..*)?")
# A server's thread or task has nothing to do while one of these is the innermost frame of a package's.
AWAITS_REQUESTS = re.compile(r"serve_forever|_run_once|run_forever|accept|_worker|main_loop|wait_closed")
