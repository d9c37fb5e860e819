"""Imports the frameworks once, then forks a job for each line of JSON on standard input. See warm.py."""

import ctypes
import importlib
import json
import os
import runpy
import signal
import sys
import traceback
from contextlib import suppress

import torch.multiprocessing

PR_SET_CHILD_SUBREAPER = 36


def rank_main(rank, request, keyboard):
    os.dup2(keyboard, 0)  # multiprocessing takes standard input away, and torchrun does not
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    sys.argv = request["arguments"]
    sys.path.insert(0, request["folder"])
    runpy.run_path(os.path.join(request["folder"], sys.argv[0]), run_name="__main__")


def launch(request):
    os.setsid()
    sys._hangdoc_agent.listen()  # a real launcher is no bare fork, and has its agent from the start
    os.chdir(request["folder"])
    if "TESTBED_LIBRARY" in request["env"]:  # this Python has started, and will not look at PYTHONPATH again
        sys.path.append(request["env"].pop("PYTHONPATH").split(os.pathsep)[0])
        importlib.import_module("pretend_cuda").install()
    os.environ.update(request["env"])
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    keyboard, _never_typed_on = os.pipe()
    torch.multiprocessing.start_processes(rank_main, (request, keyboard), request["ranks"], start_method="fork")


def keep(request, answers):
    """Stays above the job and adopts its orphans, so that the test finds all that it has to end."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    if (launcher := os.fork()) == 0:
        try:
            os.close(answers)
            launch(request)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.write(answers, f"{os.getpid()} {launcher}\n".encode())
    status = os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1])
    with open(request["status"], "w") as file:
        file.write(str(status))
    signal.pause()


def serve():
    answers = os.dup(1)
    os.dup2(2, 1)
    for name in sys.argv[1:]:
        with suppress(ModuleNotFoundError):  # an old torch lacks some, and a job that needs one says so itself
            importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            keep(json.loads(line), answers)
            os._exit(0)


if __name__ == "__main__":
    serve()
