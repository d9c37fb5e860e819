"""fixtures/jobs/reward_server.py, beside a job."""

import shutil
import sys
from contextlib import contextmanager

from tests.support.jobs import JOBS, started
from tests.support.standin import at_step_3


def copy_to(folder):
    for name in ("reward_server.py", "reward_client.py"):
        shutil.copy(JOBS / name, folder)


def command(kind, trouble, seconds=3600):
    return [sys.executable, "reward_server.py", kind, trouble, str(seconds)]


@contextmanager
def reward_server(folder, kind, trouble, python=sys.executable):
    copy_to(folder)
    with started([python, *command(kind, trouble)[1:]], folder) as server:
        server.wait_for("serving", seconds=30)
        yield server


@contextmanager
def client(folder, how):
    (folder / "ask.py").write_text(f"import reward_client\nprint('asking', flush=True)\nreward_client.ask({how!r})\n")
    with started([sys.executable, "ask.py"], folder) as job:
        job.wait_for("asking", seconds=30)
        yield job


def asking(how):
    """Changes to the stand-in job."""
    return at_step_3(f"import reward_client\nprint('asking')\nreward_client.ask({how!r})")


def chain_of(report):
    (finding,) = report["findings"]
    return "\n".join(f"{link['who']} {link['does']}" for link in finding["chain"])


def marked_line(file, marker):
    lines = file.read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if text.endswith(f"# {marker}"))
