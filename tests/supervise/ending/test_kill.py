import signal
import sys

from hangdoc.collect.system import procfs
from hangdoc.supervise.ending import kill
from tests.support.jobs import started, wait_until


def test_pid_that_has_gone_to_another_process_is_not_signalled(tmp_path):
    with started(["sleep", 999], tmp_path) as other:
        ticks = procfs.read_stat(other.pid).start_ticks
        kill.send(other.pid, ticks - 1, signal.SIGKILL)
        assert kill.end({other.pid: ticks - 1}).count == 0
        kill.send(other.pid, ticks, signal.SIGTERM)
        other.finish(status=-signal.SIGTERM)


def test_process_whose_main_thread_has_ended_is_ended(tmp_path):
    program = "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[999]).start()\n"
    with started([sys.executable, "-c", f"{program}ctypes.CDLL(None).pthread_exit(0)"], tmp_path) as job:
        wait_until(lambda: procfs.read_stat(job.pid).ended)
        assert kill.end({job.pid: procfs.read_stat(job.pid).start_ticks}) == kill.Outcome(1, [])
        job.finish(status=-signal.SIGTERM)
