"""Constructed snapshots from a piece of source: where each rank rests in it, and what its variables hold."""

import textwrap
from dataclasses import dataclass, field

from hangdoc.diagnose.source.evaluate import literal
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.evidence.replica import Replica
from hangdoc.evidence.snapshot import SourceFile
from hangdoc.evidence.values import Value
from hangdoc.evidence.zero3 import Method, Model, Module
from tests.support.constructed import SCRIPT, c10d, job, library, own, report_of

BACKWARD = [library("torch/autograd/graph.py", "_engine_run_backward"), library("torch/_tensor.py", "backward")]
REDUCING = [c10d("all_reduce"), *BACKWARD]
MODEL = Value("module", "Net", path="")
DDP = Value("object", "DistributedDataParallel")


@dataclass
class At:
    """`marks` are the comments on the lines of the user's frames, outermost first. All of them get `variables`."""

    marks: str
    beneath: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)  # of the innermost library frame


def at(marks, beneath=(), arguments=None, **variables):
    if isinstance(beneath, str):
        beneath, arguments = [c10d(beneath)], {"async_op": False, **(arguments or {})}
    return At(marks, list(beneath), _values(variables), _values(arguments or {}))


def batches(count):
    return Value("object", "DataLoader", length=count)


def ends(step, last, lengths=(8, 8)):
    """Ranks 0 and 2 are in backward. Rank 1 is past the loop, whose last round there was `last`."""
    stepping = [at("backward", REDUCING, who=n, step=step, loader=batches(lengths[0])) for n in (0, 2)]
    return [stepping[0], at("after", "barrier", who=1, step=last, loader=batches(lengths[1])), stepping[1]]


def _values(given):
    return {name: value if isinstance(value, Value) else literal(value) for name, value in given.items()}


class Script:
    def __init__(self, source):
        self.lines = textwrap.dedent(source).strip("\n").split("\n")
        self.sources = {SCRIPT: SourceFile({1: "\n".join(line.partition("  # ")[0] for line in self.lines)})}

    def line(self, mark):
        return next(number for number, text in enumerate(self.lines, 1) if text.endswith(f"# {mark}"))

    def snapshot(self, *places, gpu=False, kind=None, parts=(), **replica):
        """`parts` are the layers of the model, whose `forward` is in the source."""
        code = CodeIndex(self.sources)
        stacks = []
        for place in places:
            lines = map(self.line, reversed(place.marks.split()))
            stacks.append([*place.beneath, *(own(code.scope(SCRIPT, line).name, line) for line in lines)])
        snapshot = job(*stacks, cuda=gpu)
        snapshot.sources = self.sources
        for rank, place, frames in zip(snapshot.ranks, places, stacks, strict=True):
            by_frame = dict.fromkeys(range(len(place.beneath), len(frames)), place.variables)
            rank.samples[-1].threads[0].locals = {0: place.arguments} | by_frame
            rank.replicas = [Replica(kind, "net", **replica)] if kind else []
        forward = code.function("forward", SCRIPT)
        methods = {"Net": {"forward": Method(SCRIPT, forward.node.lineno)}} if forward else {}
        snapshot.models = {
            "net": Model([Module("", "Net"), *(Module(part, "Linear", 0, 16) for part in parts)], methods)
        }
        return snapshot

    def first(self, *places, **options):
        """The first finding: its id, confidence and suspects, and the comment on its line."""
        return self.found_in(self.snapshot(*places, **options))

    def found_in(self, snapshot):
        report = report_of(snapshot)
        assert report["notes"] == []
        finding = report["findings"][0]
        mark = self.lines[finding["location"]["line"] - 1].partition("  # ")[2] if finding["location"] else None
        return finding["id"], finding["confidence"], finding["suspect_ranks"], mark

    def fixed(self, *places, **options):
        """The source after the first fix, or None if that has nothing to paste."""
        return self.fixed_for(self.snapshot(*places, **options))

    def fixed_for(self, snapshot):
        edits = report_of(snapshot)["findings"][0]["fixes"][0]["edits"]
        lines = self.sources[SCRIPT].blocks[1].split("\n")
        for edit in reversed(edits):
            lines[edit["line"] - 1 : edit["line"] - 1 + edit["replaces"]] = edit["lines"]
        compile("\n".join(lines), SCRIPT, "exec")
        return "\n".join(lines) if edits else None
