"""The scan of the machine's processes."""

import os
import threading

from hangdoc.collect.discovery import table


def test_a_reader_that_was_abandoned_does_not_change_the_table(monkeypatch):
    may_answer, has_answered = threading.Event(), threading.Event()

    def describe_late(process):
        may_answer.wait()
        process.environment = {"RANK": "1"}
        has_answered.set()

    monkeypatch.setattr(table.procfs, "pids", lambda: [os.getppid()])
    monkeypatch.setattr(table, "_describe", describe_late)
    monkeypatch.setattr(table, "_SECONDS", 0)
    (process,) = table.scan().by_pid.values()
    may_answer.set()
    assert has_answered.wait(30) and process.environment is None
