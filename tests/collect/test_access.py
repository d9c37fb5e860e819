"""This kernel may have no Yama, so its setting is given here. Real refusals are in tests/live/test_refusals.py."""

import os
import threading

import pytest

from hangdoc.collect import access, deadline, procfs


@pytest.mark.parametrize(("scope", "remedy"), [(1, "prctl(0x59616D61"), (2, "sudo "), (3, "administrator")])
def test_yama_is_named_with_its_remedy(monkeypatch, scope, remedy):
    monkeypatch.setattr(access, "_yama_scope", lambda: scope)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(procfs, "status", lambda pid: {"Uid": "1000 1000", "CapEff": "0"})
    cause, advice = access.refusal(1)
    assert f"ptrace_scope is {scope}" in cause
    assert remedy in advice
    assert ("prctl" in advice) == (scope == 1)


def test_read_that_never_returns_costs_only_itself():
    release = threading.Event()
    try:
        assert deadline.each(lambda stuck: release.wait() if stuck else "read", [False, True], 0.2) == ["read", None]
    finally:
        release.set()
