"""This kernel may have no Yama, so its setting is given here. Real refusals are in test_refusals.py."""

import os
import sys
import threading

import pytest

from hangdoc.collect.discovery import access, restart_line
from hangdoc.collect.system import deadline, procfs

PTRACE = f"{1 << 19:x}"


def refusal(monkeypatch, scope=0, user=1000, owner=1000, bounding=PTRACE, under_hangdoc=False, arguments=("dump", "7")):
    monkeypatch.setattr(access, "_yama_scope", lambda: scope)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(sys, "argv", ["hangdoc", *arguments])
    monkeypatch.setattr(procfs, "status", lambda pid: {"Uid": f"{owner} {owner}", "CapEff": "0", "CapBnd": bounding})
    monkeypatch.setattr(restart_line, "origin", lambda pid: restart_line.Origin("torchrun train.py", 5, under_hangdoc))
    return access.refusal(7)


@pytest.mark.parametrize(
    ("machine", "cause", "remedy"),
    [
        ({"scope": 1}, "ptrace_scope is 1", "Run it as root: sudo "),
        ({"scope": 2}, "ptrace_scope is 2", "Run it as root: sudo "),
        ({"scope": 3}, "ptrace_scope is 3", "administrator"),
        ({"scope": 3, "owner": 54321}, "ptrace_scope is 3", "administrator"),
        ({"scope": 1, "bounding": "0"}, "ptrace_scope is 1", "--cap-add SYS_PTRACE"),
        ({"user": 0, "owner": 0, "bounding": "0"}, "lacks the capability", "--cap-add SYS_PTRACE"),
        ({"owner": 54321}, "belongs to user 54321", "Run it as user 54321, or as root: sudo "),
        ({"scope": 1, "owner": 54321}, "belongs to user 54321", "Run it as root: sudo "),
        ({"user": 0, "owner": 54321, "bounding": "0"}, "belongs to user 54321", "sudo -u '#54321' "),
        ({"scope": 1, "owner": 54321, "bounding": "0"}, "belongs to user 54321", "--cap-add SYS_PTRACE"),
    ],
)
def test_remedy_fits_the_obstacle(monkeypatch, machine, cause, remedy):
    told, advice = refusal(monkeypatch, **machine)
    assert cause in told and remedy in advice.splitlines()[0]
    assert "hangdoc run -- torchrun train.py\n" in advice


@pytest.mark.parametrize("arguments", [["run", "--", "train", "--key=SECRET"], ["watch", "--on-hang=curl SECRET"]])
def test_under_run_neither_a_restart_nor_a_secret_is_told(monkeypatch, arguments):
    _, advice = refusal(monkeypatch, scope=2, under_hangdoc=True, arguments=arguments)
    assert "sudo " in advice and "hangdoc run" not in advice and "SECRET" not in advice


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ("--nproc-per-node 8 src/train.py", "--nproc-per-node 8 src/train.py"),
        ("--nnodes=2 --rdzv-conf token=abc train.py --nnodes 2", "--nnodes=2 ... train.py ..."),
        ("--pin 1234 --standalone 1234 --nnodes=2 1234 train.py", "... --standalone ... --nnodes=2 ... train.py"),
        ("launch --num_processes abc other.py abc", "launch --num_processes ..."),
    ],
)
def test_restart_line_keeps_only_the_size_and_the_script(arguments, kept):
    assert " ".join(restart_line.allowed(arguments.split(), "train.py")) == kept


def test_read_that_never_returns_costs_only_itself():
    release = threading.Event()
    try:
        assert deadline.each(lambda stuck: release.wait() if stuck else "read", [False, True], 0.2) == ["read", None]
    finally:
        release.set()
