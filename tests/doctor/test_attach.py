"""This kernel may have no Yama, so its refusal is given here. Real ones are in tests/doctor/test_command.py."""

import os
from contextlib import nullcontext

from hangdoc.collect.discovery import access
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.system import procfs
from hangdoc.doctor.checks import attach

CHILD, STRANGER = 7, 8


def test_stock_ubuntu_is_a_warning_with_both_ways_in(monkeypatch):
    def dump(pid):
        if pid == STRANGER:
            raise pyspy.SpyFailed("refused")
        main = pyspy.SpyThread([pyspy.SpyFrame("waiting", "<string>", 1)])
        return pyspy.Dump([main], main, None, None)

    monkeypatch.setattr(pyspy, "dump", dump)
    monkeypatch.setattr(pyspy, "dump_native", dump)
    monkeypatch.setattr(attach, "_target", lambda _: nullcontext(CHILD))
    monkeypatch.setattr(access, "_yama_scope", lambda: 1)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(procfs, "status", lambda _: {"Uid": "1000", "CapEff": "0", "CapBnd": f"{1 << 19:x}"})
    own, other = attach._both(STRANGER).values()
    assert (own.status, other.status) == ("ok", "warn") and "ptrace_scope is 1" in other.summary
    assert [remedy.commands[0].split()[0] for remedy in other.remedies] == ["sudo", "hangdoc"]
