"""The agent is in the job, and the job cannot tell."""

import os
import subprocess
import sys

import pytest

from tests.support import machine
from tests.support.jobs import HANGDOC

pytestmark = [pytest.mark.live, pytest.mark.light]
RUN = [*HANGDOC, "run", "--"]
SHOWS_ITS_PATH = "import sys; print(sys.path); print(hasattr(sys, '_hangdoc_agent'), file=sys.stderr)"


def both_ways(command, folder, run=RUN, **variables):
    """The output without hangdoc, which must be the same with it, and what went to standard error with it."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    plain, watched = (
        subprocess.run([*prefix, *command], cwd=folder, env=env, capture_output=True, text=True, timeout=60)
        for prefix in ([], run)
    )
    assert (plain.returncode, watched.returncode, watched.stdout) == (0, 0, plain.stdout), plain.stderr + watched.stderr
    return plain.stdout, watched.stderr


def with_a_script(folder, line, **options):
    """The line is in a file that the job's script sources, as it often is."""
    (scripts := folder / "scripts").mkdir()
    (scripts / "show.py").write_text(SHOWS_ITS_PATH)
    (scripts / "env.sh").write_text(f"{line}\n")
    (scripts / "start.sh").write_text(f'. "$(dirname "$0")/env.sh"\n{sys.executable} scripts/show.py\n')
    return both_ways(["sh", "scripts/start.sh"], folder, **options)


@pytest.mark.parametrize(
    ("line", "reaches_the_folder", "has_the_agent"),
    [
        ("", False, True),
        ("export PYTHONPATH=$PYTHONPATH:/x", True, True),
        ('export PYTHONPATH="/x:${PYTHONPATH:-}"', True, True),
        ("export PYTHONPATH=/x:$PYTHONPATH; export PYTHONPATH=$PYTHONPATH:/y:$PWD", True, True),
        ("export PYTHONPATH=/x${PYTHONPATH:+:${PYTHONPATH}}", False, True),
        ("# export PYTHONPATH=${PYTHONPATH:-$PWD}", False, True),
        ("export PYTHONPATH=${PYTHONPATH:-$PWD}", True, True),
        ("cd scripts; export PYTHONPATH=${PYTHONPATH:-$PWD}; cd ..", False, False),
        (f"{sys.executable} scripts/show.py 2>/dev/null; export PYTHONPATH=${{PYTHONPATH:-$PWD}}", True, False),
        ("PYTHONPATH=$PYTHONPATH:/x", False, False),
        ('if [ -z "$PYTHONPATH" ]; then export PYTHONPATH=/x; fi', False, False),
    ],
)
def test_a_script_that_builds_on_an_unset_pythonpath(line, reaches_the_folder, has_the_agent, tmp_path):
    path, errors = with_a_script(tmp_path, line)
    assert (repr(str(tmp_path)) in path, errors) == (reaches_the_folder, f"{has_the_agent}\n")


@pytest.mark.parametrize("value", ["$PYTHONPATH:/x", "/x:$PYTHONPATH", '"${PYTHONPATH:-$PWD}"'])
def test_the_same_for_one_command(value, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/job.py").write_text(f"import library; {SHOWS_ITS_PATH}")
    (tmp_path / "library.py").touch()
    assert both_ways(["bash", "-c", f"PYTHONPATH={value} {sys.executable} elsewhere/job.py"], tmp_path)[1] == "True\n"


def test_a_pythonpath_that_is_set_keeps_the_agent_whatever_the_script_asks(tmp_path):
    assert with_a_script(tmp_path, "cd .; export PYTHONPATH=${PYTHONPATH:-$PWD}", PYTHONPATH="/y")[1] == "True\n"


def test_one_run_beneath_another(tmp_path):
    assert with_a_script(tmp_path, "export PYTHONPATH=/x:$PYTHONPATH", run=[*RUN, *RUN])[1] == "True\n"


@pytest.mark.parametrize("version", [machine.JOB_PYTHONS[0], "3.13"])
def test_a_rank_that_dumps_counts_and_joins_its_threads(version, tmp_path):
    (tmp_path / "torch/distributed").mkdir(parents=True)
    for name in ("__init__.py", "distributed/distributed_c10d.py"):
        (tmp_path / "torch" / name).touch()
    script = """if 1:
        from sys import _current_frames
        import os, sys, threading
        import torch.distributed.distributed_c10d
        print(len(os.listdir("/proc/self/task")), file=sys.stderr)
        done = threading.Event()
        threading.Thread(target=done.wait, name="own").start()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        print(sorted(names[ident] for ident in _current_frames()), _current_frames()[threading.get_ident()].f_lineno)
        print([names[ident] for ident in getattr(sys, "_current_exceptions", dict)()])
        done.set()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        print(threading.active_count())
    """
    assert both_ways([machine.python(version), "-c", script], tmp_path, RANK="0")[1] == "2\n"


@pytest.mark.parametrize(
    ("version", "setting", "variable"),
    [
        ("2.10.0+cu128", "", "TORCH_FR_BUFFER_SIZE"),
        ("2.7.1", "", "TORCH_NCCL_TRACE_BUFFER_SIZE"),
        ("2.8.0", "os.environ['TORCH_NCCL_TRACE_BUFFER_SIZE'] = '0'", None),
        ("2.8.0", "os.environ.setdefault('TORCH_FR_BUFFER_SIZE', '9')", None),
        ("2.11.0", "", None),
    ],
)
def test_the_flight_recorder_is_turned_on_and_leaves_no_variable(version, setting, variable, tmp_path):
    (tmp_path / "torch/distributed").mkdir(parents=True)
    (tmp_path / "torch/distributed/distributed_c10d.py").write_text("def _check_valid_timeout(timeout): pass")
    (tmp_path / "torch/__init__.py").write_text(f"""if 1:
        import ctypes, sys, types
        __version__ = {version!r}
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        def first_use(with_entries, only_open):
            print(with_entries, getenv(b"{variable}"), file=sys.stderr)
        sys.modules["torch._C._distributed_c10d"] = types.SimpleNamespace(_dump_nccl_trace_json=first_use)
    """)
    script = f"""if 1:
        import os
        from torch.distributed import distributed_c10d
        {setting}
        distributed_c10d._check_valid_timeout(1)
        distributed_c10d._check_valid_timeout(2)
        print([each for each in os.environ.items() if "BUFFER" in each[0]], flush=True)
        os.system("env | grep BUFFER")
    """
    assert both_ways([sys.executable, "-c", script], tmp_path)[1] == ("False b'2000'\n" if variable else "")


def test_a_new_user_namespace_in_a_ranks_process_without_torch(tmp_path):
    (tmp_path / "job.py").write_text("""if 1:
        import ctypes, multiprocessing, sys

        def enter():
            print(ctypes.CDLL(None).unshare(0x10000000), flush=True)
            print(hasattr(sys, "_hangdoc_agent"), file=sys.stderr)

        if __name__ == "__main__":
            for way in ("fork", "spawn"):
                (child := multiprocessing.get_context(way).Process(target=enter)).start()
                child.join()
            enter()
    """)
    results, errors = both_ways([sys.executable, "job.py"], tmp_path, RANK="0", SLURM_PROCID="0")
    if "-1" in results:
        pytest.skip("needs user namespaces")
    assert (results, errors) == ("0\n" * 3, "True\n" * 3)
