"""Hosts on a switch, as network namespaces that exist only for one test. None has a route to anywhere else."""

import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

from tests.support.machine import program


def _ip(*arguments):
    subprocess.run([program("ip"), *arguments], check=True, capture_output=True)


@dataclass
class Network:
    name: str

    @staticmethod
    def address(host):
        return f"10.77.0.{host + 1}"

    def on(self, host):
        return [program("ip"), "netns", "exec", f"{self.name}-{host}"]

    def cut(self, host):
        """At the switch, so that the host's own interface stays up and nothing reports an error."""
        _ip("-n", self.name, "link", "set", f"port{host}", "nomaster")

    def connect(self, host):
        _ip("-n", self.name, "link", "set", f"port{host}", "master", "switch", "up")


@contextmanager
def hosts(count):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    network = Network(f"hangdoc-{uuid.uuid4().hex[:8]}")
    with ExitStack() as made:
        for name in (network.name, *(f"{network.name}-{host}" for host in range(count))):
            _ip("netns", "add", name)
            made.callback(_ip, "netns", "delete", name)
        _ip("-n", network.name, "link", "add", "switch", "up", "type", "bridge")
        for host in range(count):
            own = f"{network.name}-{host}"
            _ip("-n", network.name, "link", "add", f"port{host}", "type", "veth", "peer", "name", "eth0", "netns", own)
            _ip("-n", own, "address", "add", f"{network.address(host)}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                _ip("-n", own, "link", "set", interface, "up")
            network.connect(host)
        yield network
