"""Frames in which a rank joins the job, leaves it, or waits for a person."""

import re

from hangdoc.diagnose.meaning.roles import Meaning, Role, Table

_C10D = r"torch/distributed/distributed_c10d\.py|deepspeed/comm/"
# The operations of Role.TEARDOWN.
OF_THE_GROUP, OF_THE_INTERPRETER = "destroy_process_group", "interpreter shutdown"
_DEBUGGER, _QUESTION = Meaning(Role.PROMPT, "debugger"), Meaning(Role.PROMPT, "question")
_EXIT = Meaning(Role.TEARDOWN, OF_THE_INTERPRETER)

TABLE: Table = (
    (_C10D, r"init_process_group|_new_process_group_helper|_store_based_barrier", Meaning(Role.RENDEZVOUS)),
    (r"torch/distributed/rendezvous\.py", ".*", Meaning(Role.RENDEZVOUS)),
    (_C10D, r"destroy_process_group|_(shutdown|abort)_(backend|process_group)", Meaning(Role.TEARDOWN, OF_THE_GROUP)),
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
    (r"transformers/dynamic_module_utils\.py", r"resolve_trust_remote_code", _QUESTION),
)  # fmt: skip

PROMPT_IN_SOURCE = re.compile(r"(?<![\w.])(input|breakpoint)\(|\bsys\.stdin\.read(line)?\(")
# Calls that open a debugger, or wait for one, by their whole dotted name.
DEBUGGER_CALL = re.compile(
    r"(.*\.)?(breakpoint|set_trace|post_mortem|wait_for_client|wait_for_attach)|(IPython\.)?embed|code\.interact|pudb\.\w+"
)
QUESTION_CALL = re.compile(r"input|sys\.stdin\.read(line)?|(getpass\.)?getpass|click\.(prompt|confirm|pause)")
EXIT_CALL = re.compile(r"(sys\.|os\._)?exit|quit|os\.abort")
# The call that forms the job. new_group() has the same frames beneath it.
JOINS_THE_JOB = "init_process_group"
# Files that call collectives in native code, with no Python frame to show it, and what to call a wait there.
COMMUNICATES_NATIVELY = (
    (re.compile(r"torch/nn/parallel/distributed\.py|torch/distributed/(utils\.py|algorithms/)"), "DDP"),
    (re.compile(r"torch/distributed/(_composable/)?fsdp/"), "FSDP"),
    (re.compile(r"torch/distributed/(_?tensor|pipelining|optim|nn)/"), "torch.distributed"),
)
STORE_TYPES = frozenset({"TCPStore", "PrefixStore", "FileStore", "Store"})
# What a rank's error says when it only follows from another rank's trouble.
LOST_ITS_PEERS = re.compile(r"connection (closed|reset)|timed out|timeout|broken pipe", re.IGNORECASE)
