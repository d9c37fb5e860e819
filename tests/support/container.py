"""A job in mount, PID, network and user namespaces of its own, with a root of its own and a user who is not root.

The image has the system's programs and one Python. The job's folder is at WORKSPACE, a link to an absolute path.
"""

import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support import machine
from tests.support.jobs import started

WORKSPACE = "/workspace-in-the-image"
MOUNTED_AT = "/volume-in-the-image"
ID = "c0ffee123456" + "0" * 52
_AS_ITS_OWNER = ["setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups"]
_NAMESPACES = ["unshare", "--map-user=1000", "--map-group=1000", "--pid", "--fork", "--mount-proc", "--net"]
_NAMESPACES += ["--keep-caps", "sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"', "sh"]
_NAMESPACES += ["setpriv", "--inh-caps", "-all", "--ambient-caps", "-all"]
_SET_UP = f"""
set -e
root=$1 job=$2 hostname=$3 shared=$4; shift 4
mount -t tmpfs -o mode=755 image "$root"
cd "$root"
mkdir etc old .{MOUNTED_AT}
mkdir -m 1777 tmp
for folder in /usr /bin /sbin /lib /lib64 /dev /proc $shared; do
    if [ -L "$folder" ]; then cp -P "$folder" ".$folder"
    elif [ -d "$folder" ]; then mkdir -p ".$folder"; mount --rbind "$folder" ".$folder"; fi
done
printf 'nobody:x:65534:65534::/:\\njob:x:1000:1000::/tmp:\\n' > etc/passwd
echo nogroup:x:65534: > etc/group
echo 127.0.0.1 localhost $(uname -n) > etc/hosts
touch etc/hostname
mount --bind "$hostname" etc/hostname
mount --bind "$job" .{MOUNTED_AT}
ln -s {MOUNTED_AT} .{WORKSPACE}
PATH=$PATH:/usr/sbin pivot_root . old
umount -l /old
cd {WORKSPACE}
exec "$@"
"""


@contextmanager
def contained(folder, python, command, shared=(), env=None):
    """`folder`/job has the job's files. The mounts are those by which Docker is known."""
    machine.program("unshare"), machine.program("pivot_root"), machine.program("ip")
    asked = [python, "-c", "import sys; print(sys.base_prefix)"]
    shared = [subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip(), *map(str, shared)]
    (hostname := folder / "containers" / ID / "hostname").parent.mkdir(parents=True)
    hostname.touch()
    (folder / "root").mkdir()
    (folder / "job").chmod(0o777)
    set_up = ["unshare", "--mount", "sh", "-c", _SET_UP, "sh", folder / "root", folder / "job", hostname]
    # DEMO_TRACER lets any process of its user read the stand-in under Yama.
    env = {"PYTHONPATH": "", "TMPDIR": "/tmp", "HOME": "/tmp", "DEMO_TRACER": "-1", **(env or {})}
    with started([*set_up, " ".join(shared), *_AS_ITS_OWNER, *_NAMESPACES, python, *command], folder, env) as job:
        yield job


def first_process(job):
    return psutil.Process(job.pid).children()[0]


def entering(job):
    enter = ["nsenter", "--target", str(first_process(job).pid), "--preserve-credentials"]
    enter += ["--user", "--mount", "--pid", "--net"]
    return [*_AS_ITS_OWNER, *enter, "env", "-u", "PYTHONPATH", "TMPDIR=/tmp"]


def inside(job, *command, **options):
    return subprocess.run([*entering(job), *map(str, command)], capture_output=True, timeout=90, **options)


def with_a_mock_docker(job, folder):
    """A PATH on which `docker exec -i OPTIONS NAME COMMAND` enters this job's namespaces, if NAME is its own."""
    mock = Path(folder, "bin", "docker")
    mock.parent.mkdir()
    skipping = f'while [ "$1" != {ID[:12]} ]; do shift; done; shift'
    mock.write_text(f'#!/bin/sh\nset -e\n{skipping}\nexec {shlex.join(entering(job))} "$@"\n')
    mock.chmod(0o755)
    return f"{mock.parent}{os.pathsep}{os.environ['PATH']}"
