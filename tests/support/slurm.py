"""A real Slurm with its own keys and ports: one node on loopback, or the nodes of a test cluster."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.jobs import free_port, started, wait_until
from tests.support.machine import program


def _end_step_daemons(folder):
    """slurmstepd detaches and overwrites its environment. Ours are those with a socket in our spool folder."""
    sockets = psutil.net_connections("unix")
    pids = {each.pid for each in sockets if each.pid and str(each.laddr).startswith(f"{folder}/")}
    for pid in pids:
        with suppress(psutil.Error):
            psutil.Process(pid).kill()
    return pids


@contextmanager
def slurm(folder, cluster=None, gpus=0, **more):
    """Gives the environment in which srun reaches it. Each node of a cluster has `gpus`, in name only.

    `more` goes into slurm.conf. Any user who can read `folder` may submit jobs.
    """
    # A socket's path may have 107 characters, which a batch step's exceeds beneath a test's folder.
    with tempfile.TemporaryDirectory(dir="/tmp") as spool, _slurm(folder, Path(spool), cluster, gpus, more) as env:
        yield env


@contextmanager
def _slurm(folder, spool, cluster, gpus, more):
    spool.chmod(0o755)
    key, munge_socket, host = folder / "munge.key", spool / "munge.socket", socket.gethostname().partition(".")[0]
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "SlurmUser": "root",
        "AuthInfo": f"socket={munge_socket}",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": spool,
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
        "MailProg": "/bin/true",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=4",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    if cluster:
        names, addresses = ",".join(cluster.names), ",".join(map(cluster.address, cluster.names))
        settings |= {
            "SlurmctldHost": f"{host}({cluster.address('login')})",
            "SlurmdSpoolDir": spool / "%n",
            "SlurmdPidFile": folder / "slurmd-%n.pid",
            "SelectType": "select/cons_tres",
            "NodeName": f"{names} NodeAddr={addresses} CPUs=4",
        }
    if gpus:
        settings |= {"GresTypes": "gpu", "NodeName": f"{settings['NodeName']} Gres=gpu:a100:{gpus}"}
        devices = ("null", "zero", "full")[:gpus]
        (folder / "gres.conf").write_text("".join(f"Name=gpu Type=a100 File=/dev/{each}\n" for each in devices))
    if "AuthInfo" in more:
        more["AuthInfo"] += f",{settings['AuthInfo']}"
    settings |= more
    login = cluster.on("login") if cluster else []
    slurmds = [[*cluster.on(name), program("slurmd"), "-N", name] for name in cluster.names] if cluster else None
    commands = [[*login, program("slurmctld")], *(slurmds or [[program("slurmd")]])]
    (folder / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    munged = [program("munged"), "--foreground", "--force", f"--key-file={key}", f"--socket={munge_socket}"]
    munged += [f"--pid-file={folder}/munged.pid", f"--seed-file={folder}/munged.seed"]
    with ExitStack() as daemons:
        daemons.callback(wait_until, lambda: not _end_step_daemons(spool), what="slurmstepd to end")
        daemons.enter_context(started(munged, folder))
        wait_until(munge_socket.exists, what="munged")
        servers = [daemons.enter_context(started([*command, "-D"], folder, env)) for command in commands]

        def node_is_idle():
            states = subprocess.run([*login, "sinfo", "-Nho%t"], env=os.environ | env, capture_output=True, text=True)
            return set(states.stdout.split()) == {"idle"}

        wait_until(node_is_idle, 60, lambda: "Slurm:\n" + "\n".join(server.log for server in servers))
        yield env
