"""Jobs of any size, made of the ranks of a recorded one. They are constructed: no such job has run here."""

import copy
import random
from collections import deque

import msgspec
from msgspec.structs import replace

from hangdoc.collect.remote import framing
from hangdoc.diagnose.pipeline.cluster.likeness import roster_of
from hangdoc.evidence import fileformat
from hangdoc.evidence.hosts import Reach, Roster
from hangdoc.evidence.snapshot import Usage
from hangdoc.supervise.cluster import messages
from hangdoc.supervise.cluster.coordinator import Coordinator
from tests.support.constructed import recorded, report_of

TOKEN = "0" * 16


def host_name(number):
    return f"gpu{number:05}"


class RecordedHosts:
    """Collectors that answer as real ones do, through the same framing. Rank n is a copy of `like(n)`, by index."""

    def __init__(self, snapshot, hosts, each, like):
        self.snapshot, self.each, self.like = snapshot, each, like
        self.numbers = {host_name(number): number for number in range(hosts)}
        self.gaps, self.garbles, self.asked_for_evidence = {}, set(), []
        self.bytes = 0
        self._lines = deque()
        self._stream = framing.Reassembly()
        self._stream.expect(TOKEN)
        self._entries = roster_of(snapshot).entries

    @property
    def answering(self):
        return [host for host in self.numbers if host not in self.gaps]

    def _ranks(self, host):
        return enumerate(range(self.numbers[host] * self.each, (self.numbers[host] + 1) * self.each))

    def part(self, host):
        """Every host has the same PIDs."""
        ranks = [
            replace(self.snapshot.ranks[self.like(rank)], id=str(rank), rank=rank, host=host, pid=100 + local)
            for local, rank in self._ranks(host)
        ]
        return replace(self.snapshot, ranks=ranks, world_size=len(self.numbers) * self.each)

    def whole(self):
        """With the evidence of every rank."""
        parts = list(map(self.part, self.numbers))
        return replace(parts[0], ranks=[rank for part in parts for rank in part.ranks])

    def answer(self, host, order):
        if isinstance(order, messages.Confirm):
            entries = [
                replace(self._entries[self.like(rank)], id=str(rank), rank=rank, pid=100 + local)
                for local, rank in self._ranks(host)
            ]
            return messages.Listing(Roster(entries, len(self.numbers) * self.each))
        if isinstance(order, messages.Send):
            self.asked_for_evidence.append(host)
            data = b'{"format": "hangdoc-snapshot"}' if host in self.garbles else fileformat.encode(self.part(host))
            return messages.Evidence(msgspec.Raw(data.rstrip()))
        return messages.Done()

    def send(self, request, hosts):
        asked = msgspec.json.decode(request(None), type=messages.Request)
        for host in hosts:
            reply = msgspec.json.encode(messages.Reply(asked.number, self.answer(host, asked.order)))
            self._lines += ((host, line) for line in framing.lines(TOKEN, reply))

    def listen(self, seconds):
        while self._lines:
            host, line = self._lines.popleft()
            self.bytes += len(line)
            if message := self._stream.add(line):
                yield host, message[1]

    def look(self):
        reach = Reach("slurm", "--slurm 7", 7)
        return Coordinator(self, reach, messages.Wanted(), 5).look(may_pause=False)


def with_odd_ranks(name, hosts, is_odd, each=8):
    snapshot = recorded(name)
    odd = report_of(snapshot)["findings"][0]["suspect_ranks"]
    usual = next(rank.rank for rank in snapshot.ranks if rank.rank not in odd)
    return RecordedHosts(snapshot, hosts, each, lambda rank: odd[0] if is_odd(rank) else usual)


def as_real_ranks(snapshot):
    """Each copy gets its own times, counts, digests, thread ids, floats and lengths of batch, and acts as before."""
    return replace(snapshot, ranks=[_its_own(rank, snapshot.stacks) for rank in snapshot.ranks])


def _its_own(rank, stacks):
    draw = random.Random(rank.rank)
    clock, cpu, count = random.Random(rank.host).uniform(0, 1e6), draw.uniform(0, 1e4), draw.getrandbits(30)
    tick = draw.randrange(8)  # the sample before which the kernel may count it 10 ms more

    def more(number, by):
        return None if number is None else round(number + by, 3)

    def value(name, old):
        if old.items:
            return replace(old, items={key: value(key, item) for key, item in old.items.items()})
        if old.kind == "float" or (old.kind == "int" and name in ("rank", "this_rank")):
            return replace(old, scalar=draw.random() if old.kind == "float" else rank.rank)
        return (
            replace(old, shape=[old.shape[0], draw.randrange(1, 4096), *old.shape[2:]])
            if (old.shape or [])[2:]
            else old
        )

    def thread(old):
        """An old recording has no counts or digests by thread and frame."""
        usage = old.usage or Usage(0, 0.0, 0, 0)
        counts = more(usage.cpu_seconds, cpu / 2), more(usage.io_bytes, count), more(usage.wakeups, count)
        return replace(
            old,
            usage=Usage(usage.id + count % 100_000, *counts),
            frame_digests=[digest ^ count for digest in old.frame_digests],
            locals={at: {name: value(name, each) for name, each in held.items()} for at, held in old.locals.items()},
        )

    samples = [
        replace(
            old,
            time=more(old.time, clock + draw.uniform(0, 0.02)),
            cpu_seconds=more(old.cpu_seconds, cpu + 0.01 * (at >= tick)),
            io_bytes=more(old.io_bytes, count),
            wakeups=more(old.wakeups, count),
            threads=list(map(thread, old.threads)),
        )
        for at, old in enumerate(rank.samples)
    ]
    return replace(rank, samples=samples, output_age_seconds=more(rank.output_age_seconds, draw.random()))


def apart(snapshot):
    """As if each rank had a host of its own, with its own clock, and had been saved there."""
    parts = {}
    for index, rank in enumerate(copy.deepcopy(snapshot.ranks)):
        rank.host = f"node{index}"
        for timed in filter(None, [*rank.samples, rank.host_waits]):
            timed.time += 4096 * index
        parts[f"{rank.host}.json"] = replace(snapshot, ranks=[rank])
    return parts
