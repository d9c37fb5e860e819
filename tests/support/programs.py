"""Random programs of collectives over several groups, a simulation of them, and a snapshot of where they stop."""

from dataclasses import dataclass, replace

from hangdoc.evidence.mesh import Membership, Mesh, ProcessGroup
from hangdoc.evidence.outside import MAX_PENDING, Call
from hangdoc.evidence.snapshot import GpuLoad, SourceFile
from hangdoc.evidence.values import Value
from tests.support.constructed import SCRIPT, SYNCHRONIZE, c10d, job, library, own, tensor

FLAWS = ("skips", "adds", "resizes", "rekinds", "swaps", "sleeps")
_KINDS = ("all_reduce", "broadcast", "reduce_scatter")
_SLEEPS = library("tenacity/nap.py", "sleep")
_LEAVES = [c10d("destroy_process_group"), own("main", 99)]


@dataclass(frozen=True)
class Step:
    line: int
    group: int | None  # None is a sleep
    kind: str = "all_reduce"
    elements: int = 0

    @property
    def frames(self):
        return [c10d(self.kind), own("main", self.line)]


@dataclass
class Program:
    groups: list  # of members. The first is the world.
    steps: list  # for each rank
    culprit: int | None = None


def program(random, flaw=None):
    """Every call has a size of its own, so that no two pair by chance."""
    size = random.randint(3, 7)
    groups = [list(range(size)), *(sorted(random.sample(range(size), random.randint(2, size))) for _ in range(3))]
    script = [Step(line, random.randrange(4), random.choice(_KINDS), 100 + line) for line in range(2, 14)]
    script.append(Step(14, 0, "all_reduce", 114))
    found = Program(groups, [[step for step in script if rank in groups[step.group]] for rank in range(size)])
    candidates = [rank for rank, steps in enumerate(found.steps) if len(steps) > 1]
    if flaw:
        found.culprit = random.choice(candidates)
        steps = found.steps[found.culprit]
        at = random.randrange(len(steps) - 1)
        step, following = steps[at : at + 2]
        steps[at : at + 2] = {
            "skips": [following],
            "adds": [replace(step, line=50, elements=50), step, following],
            "resizes": [replace(step, elements=7), following],
            "rekinds": [replace(step, line=50, kind=_KINDS[_KINDS.index(step.kind) - 1]), following],
            "swaps": [following, step],
            "sleeps": [Step(50, None), step, following],
        }[flaw]
    return found


def simulate(program, random, most_calls=None):
    """How many steps each rank gets through. A call ends when it is the next of every member."""
    done = [0] * len(program.steps)

    def next_of(rank):
        return program.steps[rank][done[rank]] if done[rank] < len(program.steps[rank]) else None

    for _ in range(100 if most_calls is None else most_calls):
        calls = [step for step in map(next_of, range(len(done))) if step and step.group is not None]
        if not (met := [step for step in calls if all(next_of(rank) == step for rank in program.groups[step.group])]):
            break
        for rank in program.groups[random.choice(met).group]:
            done[rank] += 1
    return done


def snapshot_of(program, done, evidence, random):
    """`evidence` is "gloo" for stacks alone. On GPUs it is "recorder", or "status" where that is off."""
    on_gpus, stacks, issued = evidence != "gloo", [], []
    for steps, count in zip(program.steps, done, strict=True):
        sleeps = next((at for at, step in enumerate(steps) if step.group is None), len(steps))
        issued.append(min(count + (random.randint(1, 5) if on_gpus else 1), sleeps))
        if sleeps < len(steps) and (count == sleeps):
            stacks.append([_SLEEPS, own("main", 50)])
        elif count == len(steps) or (on_gpus and issued[-1] == len(steps) and random.random() < 0.5):
            stacks.append(_LEAVES)
        else:
            stacks.append([SYNCHRONIZE, own("main", 60)] if on_gpus else steps[count].frames)
    snapshot = job(*stacks, cuda=on_gpus)
    snapshot.sources = {SCRIPT: SourceFile({1: "\n".join(["def main():", *["    call(data, group)"] * 98])})}
    for rank, steps, count, last, frames in zip(snapshot.ranks, program.steps, done, issued, stacks, strict=True):
        own_groups = [index for index, members in enumerate(program.groups) if rank.rank in members]
        teams = [_team(program, index) for index in own_groups]
        rank.mesh = Mesh(teams=[team for team in teams if not team.is_the_job])
        rank.samples[-1].threads[0].locals = {0: _arguments(program, None if frames == _LEAVES else steps[count])}
        if on_gpus:
            rank.process_groups = [_group(program, index, steps[:last], count, evidence) for index in own_groups]
        for sample in rank.samples:
            sample.calls = {group.key: (group.issued, group.completed) for group in rank.process_groups}
            sample.gpu = GpuLoad(100, 0, 100) if on_gpus else None
            if frames[0] == _SLEEPS:
                sample.state, sample.cpu_seconds, sample.kernel_wait = "S", 0, "hrtimer_nanosleep"
    return snapshot


def _team(program, index):
    members = program.groups[index]
    return Membership.of_the_job(len(members)) if members == program.groups[0] else Membership.of(members)


def _arguments(program, step):
    if step is None or step.group is None:
        return {"group": Value("none")}
    group = Value("object", "ProcessGroup", members=program.groups[step.group], group=str(step.group))
    given = {"tensor": tensor(step.elements), "async_op": Value("bool", scalar=False)}
    return given | ({"group": group} if step.group else {})


def _group(program, index, issued, done, evidence):
    made = [(order, step) for order, step in enumerate(issued) if step.group == index]
    calls = [
        Call(number, step.kind, 9.0, step.elements, step.frames, order=order)
        for number, (order, step) in enumerate(made, 1)
    ]
    completed = sum(order < done for order, _ in made)
    group = ProcessGroup(str(index), _team(program, index), "nccl", 600.0, len(calls), completed)
    if calls:
        group.operation, group.elements = calls[-1].operation.upper(), (calls[-1].elements,) * 2
        group.completed_operation = calls[completed - 1].operation.upper() if completed else None
    if evidence == "recorder":
        group.ended, group.pending, group.collectives = calls[:completed], calls[completed:][:MAX_PENDING], len(calls)
    return group
