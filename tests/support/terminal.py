"""A real terminal with a shell in it: tmux, on a socket of its own."""

import shlex
import subprocess
from contextlib import contextmanager

from tests.support.jobs import started, wait_until
from tests.support.machine import program


class Screen:
    def __init__(self, tmux):
        self._tmux = tmux

    def ask(self, *arguments):
        return subprocess.run([*self._tmux, *arguments], capture_output=True, text=True)

    @property
    def text(self):
        return self.ask("capture-pane", "-p", "-J", "-S", "-").stdout

    def press(self, *keys):
        self.ask("send-keys", *keys)

    def enter(self, *command):
        self.press("-l", shlex.join(map(str, command)))
        self.press("Enter")

    def wait_for(self, text, count=1):
        wait_until(lambda: self.text.count(text) >= count, 60, lambda: f"{text!r} in:\n{self.text}")


@contextmanager
def terminal(folder):
    """Its prompt shows the status of the last command."""
    tmux = [program("tmux"), "-u", "-f", "/dev/null", "-S", str(folder / "tmux")]
    with started([*tmux, "-D"], folder, {"PS1": "status $? $ ", "HISTFILE": "/dev/null", "LC_ALL": "C.UTF-8"}):
        screen = Screen(tmux)
        wait_until(lambda: (folder / "tmux").exists() and screen.ask("-N", "list-sessions").returncode == 0)
        screen.ask(
            "new-session", "-d", "-x", "100", "-y", "40", "-c", folder, "env", "PS1=status $? $ ", "bash", "--norc"
        )
        screen.wait_for("status 0")
        yield screen
