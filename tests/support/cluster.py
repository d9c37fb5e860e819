"""Hosts that each have a network, processes and a name of their own, and a real sshd. They share the file system."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support import network
from tests.support.jobs import HANGDOC, JOBS, started, wait_until
from tests.support.machine import program
from tests.support.standin import prepare

# With no line feed at its end, and with what looks like a failure.
PROFILE = r"""echo 'Welcome! \033[31mPermission denied (motd)'; printf 'module: no such file or directory: x '"""


@dataclass
class Cluster:
    folder: Path
    network: network.Network
    names: list
    inits: dict = field(default_factory=dict)  # the first process of each host

    def _number(self, name):
        return len(self.names) if name == "login" else self.names.index(name)

    def address(self, name):
        return self.network.address(self._number(name))

    def on(self, name):
        """What puts a command on that host."""
        if name == "login":
            return self.network.on(self._number(name))
        return [program("nsenter"), f"--target={self.inits[name].pid}", "--all", f"--wd={self.folder}"]

    @property
    def env(self):
        """In which `ssh` knows the hosts."""
        return {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"}

    def command(self, *arguments):
        return [*self.on("login"), *HANGDOC, *map(str, arguments)]

    def hangdoc(self, *arguments, env=None, **options):
        environment = os.environ | self.env | (env or {})
        return subprocess.run(
            self.command(*arguments), env=environment, capture_output=True, text=True, timeout=180, **options
        )

    def dump(self, *arguments, **options):
        done = self.hangdoc("dump", "--json", *arguments, **options)
        assert done.returncode in (0, 3), done.stderr
        report = json.loads(done.stdout)
        assert (done.returncode == 3) == (report["verdict"] == "hung")
        return report

    def dump_at_rest(self, *arguments, **options):
        def at_rest():
            return (report := self.dump(*arguments, **options))["still_seconds"] is not None and report

        return wait_until(at_rest, 120, "the job to rest")

    def processes(self, name):
        own = os.readlink(f"/proc/{self.inits[name].pid}/ns/pid")
        assert own != os.readlink("/proc/self/ns/pid"), "these would be all of this machine's processes"
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                found += [process] if os.readlink(f"/proc/{process.pid}/ns/pid") == own and process.cmdline() else []
        return found

    def running(self, name, word):
        found = []
        for process in self.processes(name):
            with suppress(psutil.Error):
                found += [process] if any(part.endswith(word) for part in process.cmdline()) else []
        return found

    def collectors(self, name):
        """Not their children, which show the same command line until they have called exec."""
        found, topmost = self.running(name, "collect"), []
        for process in found:
            with suppress(psutil.Error):
                topmost += [process] if process.parent() not in found else []
        return topmost

    def freeze(self, name):
        """Its kernel still accepts connections, and nothing answers them."""
        for process in self.processes(name):
            with suppress(psutil.Error):
                process.suspend()

    def thaw(self, name):
        for process in self.processes(name):
            with suppress(psutil.Error):
                process.resume()

    def power_off(self, name):
        """The cable first, so that no connection is closed."""
        self.network.cut(self._number(name))
        self.inits[name].kill()

    def cut_from_its_peers(self, name):
        """It sends to them at a wrong address. The login node still reaches it."""
        for peer in (other for other in self.names if other != name):
            wrong = ["neighbour", "replace", self.address(peer), "lladdr", "02:00:00:00:00:01", "dev", "eth0"]
            subprocess.run([*self.network.on(self._number(name)), program("ip"), *wrong], check=True)

    @contextmanager
    def standin(self, folder, *changes, each=2, prefix=(), env=None, names=None):
        """The demo's job on all hosts. Gives the command of each."""
        names = names or self.names
        prepare(folder, *changes)
        shutil.copy(JOBS / "one_node.py", folder / "torchrun")
        with ExitStack() as jobs:
            launch = [
                [sys.executable, folder / "torchrun", node, len(names), each, folder, folder / "train.py"]
                for node in range(len(names))
            ]
            commands = ([*self.on(name), *prefix, *own] for name, own in zip(names, launch, strict=True))
            nodes = [jobs.enter_context(started(command, folder, env)) for command in commands]
            for node in nodes:
                node.wait_for("step 2 done", each, 120)
            yield nodes


def _write_ssh_files(cluster):
    folder = cluster.folder
    for key in ("host_key", "user_key"):
        subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "banner").write_text("Authorized use only.\nConnection timed out means: try again.\n")
    server = f"""
        HostKey {folder}/host_key
        AuthorizedKeysFile {folder}/user_key.pub
        StrictModes no
        PidFile none
        PasswordAuthentication no
        KbdInteractiveAuthentication no
        KexAlgorithms curve25519-sha256
        Banner {folder}/banner
        SetEnv HOME={folder}
        ForceCommand {PROFILE}; eval "$SSH_ORIGINAL_COMMAND"
    """
    (folder / "sshd_config").write_text(server)
    (folder / "known_hosts").write_text(
        f"{','.join(map(cluster.address, cluster.names))} {(folder / 'host_key.pub').read_text()}"
    )
    client = "".join(f"Host {name}\n  HostName {cluster.address(name)}\n" for name in cluster.names)
    client += f"Host *\n  IdentityFile {folder}/user_key\n  IdentitiesOnly yes\n  IdentityAgent none\n"
    client += f"  UserKnownHostsFile {folder}/known_hosts\n  StrictHostKeyChecking yes\n"
    (folder / "ssh_config").write_text(client)
    (folder / "bin").mkdir()
    (folder / "bin" / "ssh").write_text(f'#!/bin/sh\nexec {program("ssh")} -F {folder}/ssh_config "$@"\n')
    (folder / "bin" / "ssh").chmod(0o755)


@contextmanager
def cluster_of(count, folder):
    """node0, node1 and so on, and a login node."""
    folder.mkdir(exist_ok=True)
    with network.hosts(count + 1) as switch, ExitStack() as hosts:
        cluster = Cluster(folder, switch, [f"node{number}" for number in range(count)])
        _write_ssh_files(cluster)
        os.makedirs("/run/sshd", exist_ok=True)
        (folder / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{cluster.address(name)} {name}\n" for name in cluster.names)
        )
        booted = []
        for number, name in enumerate(cluster.names):
            script = f"hostname {name}; mount --bind {folder}/hosts /etc/hosts; "
            script += f"{program('sshd')} -De -f {folder}/sshd_config & wait"
            own = [program("unshare"), "--pid", "--uts", "--mount-proc", "--kill-child"]
            booted.append(hosts.enter_context(started([*switch.on(number), *own, "sh", "-c", script], folder)))
        for name, host in zip(cluster.names, booted, strict=True):
            host.wait_for("Server listening", seconds=60)
            (cluster.inits[name],) = psutil.Process(host.pid).children()
        yield cluster
