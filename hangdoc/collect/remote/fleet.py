"""A collector on each host, and the rule that a bad host costs only itself."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangdoc.collect.remote import failures, framing
from hangdoc.collect.remote.fanout import PARTING_SECONDS, Ended, Fanout, Line
from hangdoc.collect.remote.routes import SUBCOMMAND, Route, own_commands
from hangdoc.evidence.hosts import Gap

_KEPT_LINES = 12


@dataclass(eq=False)
class _Link:
    """One command, to one host or, by srun, to several."""

    hosts: list[str]
    attempt: int
    began: float
    is_proven: bool  # its hosts have all greeted before, so none of them holds it up
    tokens: dict[str, str] = field(default_factory=dict)  # of the hosts that have greeted on it
    noise: deque[str] = field(default_factory=lambda: deque(maxlen=_KEPT_LINES))
    errors: deque[str] = field(default_factory=lambda: deque(maxlen=_KEPT_LINES))
    messages: framing.Reassembly = field(default_factory=framing.Reassembly)


class Fleet:
    def __init__(self, hosts: list[str], route: Route, here: str | None = None) -> None:
        """`here` names this host, if it is to be read too, which needs no route."""
        self.hosts = [*hosts, *filter(None, [here])]
        self.gaps: dict[str, Gap] = {}  # why a host does not answer at present
        self._route, self._here = route, here
        most = 2 * len(route.batches(hosts)) if route.slurm_job is not None else len(self.hosts)
        self._fanout: Fanout[_Link] = Fanout(most)
        self._links: set[_Link] = set()
        self._link_of: dict[str, _Link] = {}
        self._host_of: dict[str, str] = {}  # by token
        self._is_connecting = False
        self._heard_at = 0.0  # the deadline counts from the last greeting: until then, our own side may be the slow one

    @property
    def answering(self) -> list[str]:
        return [host for host in self.hosts if host in self._link_of and host not in self.gaps]

    def connect(self) -> None:
        self._is_connecting = True
        self._open(self.hosts)
        pending, self._heard_at = self.hosts, time.monotonic()
        while pending and time.monotonic() < self._heard_at + self._route.seconds:
            for _ in self.listen(0.1):
                pass
            self._split_slow_links()
            pending = self._unheard(self.hosts)
        self._is_connecting = False
        self.gaps |= {host: failures.silent(host, self._route.seconds) for host in pending}

    def reconnect(self) -> None:
        """Without waiting. Those that answer take part from then on."""
        for link in [link for link in self._links if not link.tokens]:
            self._drop(link)
        self._open([host for host in self.hosts if host not in self._link_of])

    def send(self, request: Callable[[list[str] | None], bytes], hosts: Collection[str]) -> None:
        by_link: dict[_Link, list[str]] = {}
        for host in hosts:
            if link := self._link_of.get(host):
                by_link.setdefault(link, []).append(link.tokens[host])
        for link, tokens in by_link.items():
            self._fanout.send(link, request(None if len(tokens) == len(link.tokens) else tokens) + b"\n")

    def close(self) -> None:
        for link in list(self._links):
            self._fanout.hang_up(link)
            if all(host in self.gaps or host not in link.tokens for host in link.hosts):
                self._drop(link)
        until = time.monotonic() + PARTING_SECONDS
        while self._links and time.monotonic() < until:
            for _ in self.listen(0.05):
                pass
        self._fanout.close()

    def _unheard(self, hosts: list[str]) -> list[str]:
        return [host for host in hosts if host not in self._link_of and host not in self.gaps]

    def _open(self, hosts: list[str], attempt: int = 0) -> None:
        far = [host for host in hosts if host != self._here]
        for batch in self._route.batches(far) + [[host] for host in hosts if host == self._here]:
            self._start(batch, attempt)

    def _start(self, hosts: list[str], attempt: int, is_proven: bool = False) -> None:
        self._links.add(link := _Link(hosts, attempt, time.monotonic(), is_proven))
        is_here = hosts == [self._here]
        command = [*own_commands()[0], SUBCOMMAND] if is_here else self._route.command(hosts, attempt)
        # When an srun is killed, its child cancels the step. Nothing else would end the collectors.
        self._fanout.start(link, command, spares_children=self._route.is_srun and not is_here)

    def _drop(self, link: _Link) -> None:
        self._forget(link)
        self._fanout.abort(link)

    def _forget(self, link: _Link) -> None:
        self._links.discard(link)
        for host, token in link.tokens.items():
            del self._link_of[host], self._host_of[token]

    def _split_slow_links(self) -> None:
        """A frozen node, or one without hangdoc, leaves no trace in an srun but that the others greet without it."""
        long_ago = time.monotonic() - self._route.seconds / 3
        if self._heard_at > long_ago or all(host == self._here for host in self._link_of):
            return
        for link in list(self._links):
            if len(link.hosts) > 1 and not link.is_proven and link.began < long_ago and self._unheard(link.hosts):
                self._split(link)

    def _split(self, link: _Link) -> None:
        """Slurm aborts a step that cannot start on every node, so those that have greeted must move as well."""
        unheard = self._unheard(link.hosts)
        self._drop(link)
        self._open(unheard)
        if link.tokens:
            self._start(list(link.tokens), link.attempt, is_proven=True)
            self._heard_at = time.monotonic()

    def listen(self, seconds: float) -> Iterator[tuple[str, bytes | None]]:
        """What has come, or comes first within that time."""
        until, is_first = time.monotonic() + seconds, True
        while time.monotonic() < until:
            if (event := self._fanout.next_event(until - time.monotonic() if is_first else 0.0)) is None:
                return
            is_first, link = False, event.key
            if link not in self._links:
                continue
            if isinstance(event, Ended):
                self._on_end(link, event.status)
            elif message := self._on_line(link, event):
                yield message

    def _on_line(self, link: _Link, line: Line[_Link]) -> tuple[str, bytes | None] | None:
        if link.messages.is_a_piece(line.text):
            message = link.messages.add(line.text)
            return message and (self._host_of[message[0]], message[1])
        if greeting := framing.greeting_in(line.text):
            self._on_greeting(link, greeting)
        else:
            (link.errors if line.is_error else link.noise).append(line.text[-1000:].decode(errors="replace"))
        return None

    def _on_greeting(self, link: _Link, greeting: framing.Greeting) -> None:
        host = link.hosts[0] if len(link.hosts) == 1 else greeting.node
        if host not in link.hosts or host in self._link_of or greeting.token in self._host_of:
            return
        if not greeting.is_ours:
            self.gaps[host] = failures.other_version(host, greeting.version)
            if len(link.hosts) == 1:
                self._drop(link)
            return
        link.tokens[host], self._link_of[host], self._host_of[greeting.token] = greeting.token, link, host
        link.messages.expect(greeting.token)
        self.gaps.pop(host, None)
        self._heard_at = time.monotonic()

    def _on_end(self, link: _Link, status: int) -> None:
        if self._is_connecting and link.tokens and self._unheard(link.hosts):
            self._split(link)
            return
        self._forget(link)
        hosts = [host for host in link.hosts if host not in self._link_of]
        gap = failures.from_output(link.hosts[0], status, [*link.noise, *link.errors], self._route)
        is_missing = gap.reason == "no-hangdoc" and not link.tokens
        if is_missing and hosts and link.attempt + 1 < len(self._route.tried):
            self._start(hosts, link.attempt + 1)
        elif len(link.hosts) > 1 and self._is_connecting and gap.reason not in ("no-hangdoc", "other-version"):
            half = (len(hosts) + 1) // 2
            for part in filter(None, (hosts[:half], hosts[half:])):
                self._start(part, link.attempt)
        else:
            for host in hosts:
                self.gaps[host] = failures.lost(host, link.noise) if host in link.tokens else replace(gap, host=host)
