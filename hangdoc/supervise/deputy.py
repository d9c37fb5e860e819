"""`hangdoc deputy`: looks at the job of a `run`, for a `dump` or `watch` that may not read it.

It answers on standard output until its standard input ends. All that it sends is evidence, redacted as it is collected.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import msgspec

from hangdoc.collect.capture import plain_job
from hangdoc.collect.capture.relay import Seen
from hangdoc.collect.capture.sampler import Capture
from hangdoc.collect.discovery import deputies, engines, ray, retitled, servers, spawn, strays
from hangdoc.collect.system import procfs, rights
from hangdoc.diagnose import frameworks
from hangdoc.diagnose.frameworks.engines import turns_to_an_engine
from hangdoc.supervise.dump import add_details

_PROBES = {
    deputies.name_of(probe): probe
    for probe in (
        engines.probe,
        ray.probe,
        retitled.rank_variables,
        spawn.probe_child,
        spawn.started_by,
        strays.is_joining,
    )
}


class _Deputy:
    def __init__(self, run: int) -> None:
        self._run = run
        self._captures: dict[int, Capture] = {}

    def answer(self, order: str, arguments: list[Any]) -> object:
        request: list[Any] = [order, *arguments]
        match request:
            case "probe", name, pid:
                return _PROBES[name](pid) if pid in procfs.descendants([self._run]) else None
            case "follow", number, job, ids, abandoned:
                self._follow(number, msgspec.convert(job, plain_job.PlainJob), ids)
                self._captures = {key: kept for key, kept in self._captures.items() if key not in abandoned}
            case "sample", number, ids:
                self._captures[number].sample(ids)
            case "tick", number, seconds, interval:
                return self._captures[number].tick(seconds, interval)
            case "profiles", number:
                self._captures[number].add_profiles()
            case "retry", number:
                return self._captures[number].retry_unresponsive()
            case "forget", number, kept:
                self._captures[number].forget(lambda id, samples: [s for s in samples if s.time in kept.get(id, ())])
            case "details", number:
                add_details(self._captures[number])
            case "unwind", number, id:
                self._captures[number].add_native_frames(id)
            case "snapshot", number, alive_at:
                capture = self._captures[number]
                refused = [reader.rank.id for reader in capture.readers if reader.is_refused]
                return Seen(capture.snapshot(math.inf if alive_at is None else alive_at), refused)
        return None

    def _follow(self, number: int, job: plain_job.PlainJob, ids: list[str]) -> None:
        if number not in self._captures:
            self._captures[number] = Capture(plain_job.restored(job), frameworks.is_user_code, turns_to_an_engine)
        ours = procfs.descendants([self._run])
        for reader in self._captures[number].readers:
            reader.reads_stacks = reader.rank.id in ids and reader.pid in ours


def serve(run: int) -> None:
    rights.give_up_ptrace()
    rights.let_nobody_in()
    deputy = _Deputy(run)
    _write(deputies.READY)
    for line in sys.stdin.buffer:
        request = msgspec.json.decode(line, type=deputies.Request)
        servers.learn(request.known_servers)
        result = deputy.answer(request.order, request.arguments)
        _write(b"%s\n%s\n" % (msgspec.json.encode(deputies.Reply(servers.all_known())), msgspec.json.encode(result)))


def _write(data: bytes) -> None:
    with open(1, "wb", closefd=False) as output:
        output.write(data)
